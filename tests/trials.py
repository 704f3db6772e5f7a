"""Vendors, demand and trouble drawn at random, and how long a job takes through a limiter."""

import asyncio
import dataclasses
import itertools
import math
import random
from statistics import mean
from types import SimpleNamespace

from simulation import (
    Aligned,
    FromFirstCall,
    Leaky,
    Rolling,
    Scenario,
    SkippingLoop,
    Vendor,
    Weighted,
    bare,
    epoch,
    exact,
    ietf,
    learning,
    per_unit,
)
from throttle import limiter_of

KINDS = ("headers", "no headers", "slots", "no limit")
DEMANDS = ("crowd", "one caller", "one batch", "bursts")
GRACE = 2  # seconds of a job, that nobody would notice
OUTAGE = 20  # seconds


@dataclasses.dataclass(frozen=True)
class Trial:
    seed: int
    kind: str
    scenario: Scenario
    slots: float
    demand: str
    trouble: str | None

    @classmethod
    def draw(cls, seed, **fixed):
        dice = random.Random(seed)
        kind = fixed.get("kind") or dice.choices(KINDS, (4, 4, 1, 1))[0]
        counter = fixed.get("counter") or dice.choice(
            [Aligned, FromFirstCall, Rolling, Weighted, Leaky, Leaky]
        )
        window = dice.choice([1, 1, 2, 5, 10, 30, 60, 60, 600])
        limits = ((counter, dice.choice([10, 15, 30, 50, 80, 120]), window),)
        dialect = per_unit if counter is Leaky else dice.choice([epoch, exact, ietf])
        scenario = Scenario(
            "",
            limits if kind in KINDS[:2] else (),
            dialect if kind == "headers" else bare,
            asks_to_wait=dice.random() < 0.5,
            work=dice.choice([0.5, 2] if kind == "slots" else [0.03, 0.1, 1]),
        )
        slots = dice.choice([3, 8, 16]) if kind == "slots" else math.inf
        trouble = dice.choice([None, None, None, "outage", "flaky", "halved", "doubled"])
        demand = fixed.get("demand") or dice.choice(DEMANDS)
        return cls(seed, kind, scenario, slots, demand, fixed.get("trouble", trouble))

    def jobs(self):
        """Return the calls, the callers and the rest afterwards, of each job in turn."""
        _, size, window = (*self.scenario.limits, (None, min(self.slots, 40), 1))[0]
        return {
            "crowd": [(1000, 40, 0)],
            "one caller": [(600, 1, 0)],
            "one batch": [(200, 200, 0)],
            "bursts": [(size // 2, size // 2, 2 * window)] * 20,
        }[self.demand]


class Server:
    """The vendor of a trial. One that `queues` makes a request wait, and never refuses it."""

    def __init__(self, trial, clock, queues):
        self.trial, self.clock, self.queues = trial, clock, queues
        self.vendor, self.dice = Vendor(trial.scenario), random.Random(trial.seed)
        self.until_trouble = sum(calls for calls, _, _ in trial.jobs()) // 3
        self.running, self.down_until, self.statuses = 0, 0, []
        self.turn = asyncio.Lock()

    async def request(self):
        await asyncio.sleep(self.dice.uniform(0.01, 0.04 if self.dice.random() > 0.02 else 0.3))
        async with self.turn:
            while (reply := self._answer()).status_code != 200 and self.queues:
                await asyncio.sleep(
                    max([0.01, *(each.window / 300 for each in self.vendor.limits)])
                )
        self.statuses.append(reply.status_code)
        if reply.status_code == 200:
            self._count_down_to_trouble()
            self.running += 1
            await asyncio.sleep(self.dice.uniform(0.3, 1.7) * self.trial.scenario.work)
            self.running -= 1
        await asyncio.sleep(self.dice.uniform(0.01, 0.04))
        return reply

    def _answer(self):
        is_unlucky = self.trial.trouble == "flaky" and self.dice.random() < 0.03
        if is_unlucky or self.clock() < self.down_until:
            return SimpleNamespace(status_code=503, headers={})
        if self.running >= self.trial.slots:
            return SimpleNamespace(status_code=429, headers={})
        return self.vendor.reply(self.clock(), 1)

    def _count_down_to_trouble(self):
        self.until_trouble -= 1
        if self.until_trouble == 0:
            self.down_until = self.clock() + OUTAGE * (self.trial.trouble == "outage")
            for limit in self.vendor.limits:
                limit.size = int(
                    limit.size * {"halved": 0.5, "doubled": 2}.get(self.trial.trouble, 1)
                )


def backing_off(_, clock):
    """No limiter. Each caller waits as long as it is asked to, or else ever longer."""
    dice = random.Random(0)

    def decorate(request):
        async def call():
            for attempt in itertools.count():
                if (reply := await request()).status_code == 200:
                    return reply
                guess = min(30, 2 ** min(attempt, 9) / 2) * dice.uniform(0.5, 1)
                await asyncio.sleep(reply.headers.get("Retry-After") or guess)

        return call

    return decorate


def play(trial, limited=learning):
    """Return the `seconds` that the jobs took, the share `refused`, and what was `learned`."""
    loop = SkippingLoop()
    server = Server(trial, loop.time, queues=limited is None)

    async def request():
        return await server.request()

    call = limited(trial.scenario, loop.time)(request) if limited else request

    async def caller(left):
        for _ in left:
            while (await call()).status_code != 200:
                pass

    async def run_jobs():
        seconds = GRACE
        for calls, callers, rest in trial.jobs():
            began, left = loop.time(), iter(range(calls))
            await asyncio.gather(*(caller(left) for _ in range(callers)))
            seconds += loop.time() - began
            await asyncio.sleep(rest)
        return seconds

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        seconds = runner.run(run_jobs())
    refused, accepted = map(server.statuses.count, (429, 200))
    learned = limiter_of(call).status().learned if limited is learning else None
    return SimpleNamespace(seconds=seconds, refused=refused / (refused + accepted), learned=learned)


def judge(trial, contenders=(learning,)):
    """Return for each contender its speed, the share refused, and whether it did harm.

    Speed is against a vendor that queues. Harm is to take twice as long as plain backing off.
    """
    ideal, plain = play(trial, None), play(trial, backing_off)
    results = [plain if each is backing_off else play(trial, each) for each in contenders]
    return [
        (min(1, ideal.seconds / each.seconds), each.refused, each.seconds > 2 * plain.seconds)
        for each in results
    ]


def summary(rows):
    speeds, refused, harmed = zip(*rows, strict=True)
    tenth = sorted(speeds)[len(speeds) // 10]
    return SimpleNamespace(
        speed=mean(speeds), tenth=tenth, refused=mean(refused), harmed=mean(harmed)
    )
