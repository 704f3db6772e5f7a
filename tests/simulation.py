"""Vendors with secret limits, and busy callers, on a clock that skips every wait."""

import asyncio
import dataclasses
import math
import random
import selectors
from bisect import bisect_right
from email.utils import formatdate
from functools import lru_cache
from types import SimpleNamespace

from throttle import rate_limited

START = 1_799_000_003.6  # the vendor's Unix time when a run begins


class SkippingLoop(asyncio.SelectorEventLoop):
    seconds = 0.0

    def __init__(self):
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, timeout):
        self.seconds += timeout
        return []

    def time(self):
        return self.seconds


class Limit:
    """`size` of `unit` per `window`. `standing` gives what counts, and the time to the reset."""

    def __init__(self, size, window, unit="requests"):
        self.size, self.window, self.unit = size, window, unit
        self.times, self.totals = [], [0]

    def spend(self, now, cost):
        self.times.append(now)
        self.totals.append(self.totals[-1] + cost)

    def since(self, moment):
        return self.totals[-1] - self.totals[bisect_right(self.times, moment)]

    def until_room(self, now, cost):
        return self.standing(now)[1]


class Aligned(Limit):
    """Resets on the vendor's clock."""

    def standing(self, now):
        into = (START + now) % self.window
        return self.since(now - into - 1e-6), self.window - into


class FromFirstCall(Limit):
    """Resets one window after the call that opened it."""

    opened = -math.inf

    def spend(self, now, cost):
        self.opened = now if now >= self.opened + self.window else self.opened
        super().spend(now, cost)

    def standing(self, now):
        left = self.opened + self.window - now
        return (self.since(self.opened - 1e-9), left) if left > 0 else (0, self.window)


class Rolling(Limit):
    """Counts exactly the last window. Its reset is when the oldest call expires."""

    def standing(self, now):
        oldest = bisect_right(self.times, now - self.window)
        reset = self.times[oldest] + self.window - now if oldest < len(self.times) else 0
        return self.since(now - self.window), reset


class Weighted(Aligned):
    """Adds a shrinking share of the window before."""

    def standing(self, now):
        current, reset = super().standing(now)
        previous = self.since(now + reset - 2 * self.window - 1e-6) - current
        return current + previous * reset / self.window, reset


class Leaky(Limit):
    """Drains steadily. Its reset is when it is empty."""

    level = poured_at = 0

    def spend(self, now, cost):
        self.level, self.poured_at = self.standing(now)[0] + cost, now

    def standing(self, now):
        level = max(
            0, min(self.size, self.level) - (now - self.poured_at) * self.size / self.window
        )
        return level, level * self.window / self.size

    def until_room(self, now, cost):
        return (self.standing(now)[0] + cost - self.size) * self.window / self.size


def bare(limit, left, reset, now):
    return {}


def epoch(limit, left, reset, now):
    values = {"Limit": limit.size, "Remaining": left, "Reset": math.ceil(START + now + reset)}
    return {f"X-RateLimit-{role}": value for role, value in values.items()}


def exact(limit, left, reset, now):
    return epoch(limit, left, reset, now) | {"X-RateLimit-Reset-After": f"{reset + 5e-4:.3f}"}


def ietf(limit, left, reset, now):
    return {
        "RateLimit": f'"main";r={left};t={math.ceil(reset)}',
        "RateLimit-Policy": f'"main";q={limit.size};w={limit.window}',
    }


def per_unit(limit, left, reset, now):
    values = {"limit": limit.size, "remaining": left, "reset": f"{reset * 1000:.0f}ms"}
    return {f"x-ratelimit-{role}-{limit.unit}": value for role, value in values.items()}


@dataclasses.dataclass(frozen=True)
class Scenario:
    """The last of `limits` is the one that binds. `shown` says whether callers can see that."""

    name: str
    limits: tuple  # of (kind, size, window[, unit])
    dialect: object = bare
    asks_to_wait: bool = False  # with Retry-After
    declares_tokens: bool = False
    hides_last: bool = False
    change: float = 1  # what the sizes are multiplied by, a third of the way through
    change_back: bool = False  # after another third
    rival: float = 0  # the share of the quota that another program tries to take
    strays: float = 0  # the share of calls that get a bare 503, whatever the rate
    trip: float = 0.025  # seconds each way, on average
    work: float = 0.05  # seconds at the server, on average
    callers: int = 40
    seconds: float = 900

    def __str__(self):
        return self.name

    def factor_at(self, now):
        third = 3 * now // self.seconds
        return self.change if third == 1 or (third > 1 and not self.change_back) else 1

    @property
    def is_alone(self):
        """Whether headers are enough to avoid every refusal."""
        return self.change >= 1 and not self.rival

    @property
    def shown(self):
        counts_tokens = self.limits[-1][-1] == "tokens"
        return (
            self.dialect is not bare
            and not self.hides_last
            and self.declares_tokens == counts_tokens
        )


@lru_cache(maxsize=4)
def _date(second):
    return formatdate(second, usegmt=True)


class Vendor:
    def __init__(self, scenario):
        self.scenario = scenario
        self.limits = [kind(*numbers) for kind, *numbers in scenario.limits]
        self.factor, self.spent = 1, 0

    def admit(self, now, tokens):
        """Count a call and return None, or return the seconds until it would fit."""
        if self.factor != self.scenario.factor_at(now):
            self.factor = self.scenario.factor_at(now)
            for limit, (_, size, *_) in zip(self.limits, self.scenario.limits, strict=True):
                limit.size = max(1, round(size * self.factor))
        costs = [tokens if limit.unit == "tokens" else 1 for limit in self.limits]
        waits = [
            limit.until_room(now, cost)
            for limit, cost in zip(self.limits, costs, strict=True)
            if limit.standing(now)[0] + cost > limit.size + 1e-9
        ]
        if not waits:
            self.spent += sum(costs[-1:])
            for limit, cost in zip(self.limits, costs, strict=True):
                limit.spend(now, cost)
        return max(waits, default=None)

    def reply(self, now, tokens):
        wait, headers = self.admit(now, tokens), {"Date": _date(int(START + now))}
        for limit in self.limits[: -1 if self.scenario.hides_last else None]:
            used, reset = limit.standing(now)
            headers |= self.scenario.dialect(
                limit, max(0, int(limit.size - used + 1e-9)), reset, now
            )
        if wait is not None and self.scenario.asks_to_wait:
            headers["Retry-After"] = math.ceil(wait)
        return SimpleNamespace(status_code=200 if wait is None else 429, headers=headers)


def most_possible(scenario):
    """Return what a client that knew everything could have spent."""
    vendor, steps = Vendor(scenario), 40_000
    for step in range(steps):
        while vendor.admit(step * scenario.seconds / steps, 500) is None:
            pass
    return vendor.spent


def learning(scenario, clock, **options):
    if scenario.declares_tokens:
        options["cost"] = lambda tokens: {"tokens": tokens}
    return rate_limited(learn=True, mode="block", clock=clock, **options)


def simulate(scenario, limited=learning, seed=0):
    """Return the share of the quota `used`, the share of calls `refused`, and the `replies`."""
    loop, vendor, dice, replies = SkippingLoop(), Vendor(scenario), random.Random(seed), []

    def trip():
        is_delayed = dice.random() < 0.02
        return scenario.trip * dice.uniform(0.4, 1.6 + 16 * is_delayed)

    @limited(scenario, loop.time)
    async def call(tokens):
        await asyncio.sleep(trip())
        if scenario.strays and dice.random() < scenario.strays:
            reply = SimpleNamespace(status_code=503, headers={})
        else:
            reply = vendor.reply(loop.time(), tokens)
        replies.append((loop.time(), reply.status_code))
        work = dice.uniform(0, 2 * scenario.work) if reply.status_code == 200 else 0
        await asyncio.sleep(work + scenario.trip * dice.uniform(0.4, 1.6))
        return reply

    async def caller():
        while True:
            await call(dice.randint(100, 900))

    async def rival():
        _, size, window, *_ = scenario.limits[-1]
        while scenario.rival:
            await asyncio.sleep(dice.expovariate(scenario.rival * size / window))
            vendor.admit(loop.time(), 500)

    async def everyone():
        tasks = [asyncio.create_task(job()) for job in [rival, *[caller] * scenario.callers]]
        await asyncio.wait(tasks, timeout=scenario.seconds, return_when="FIRST_EXCEPTION")
        for task in tasks:
            if not task.cancel():
                task.result()
        await asyncio.wait(tasks)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(everyone())
    refused = sum(status != 200 for _, status in replies) / len(replies)
    return SimpleNamespace(
        used=vendor.spent / most_possible(scenario), refused=refused, replies=replies
    )


TOKENS = ((Leaky, 3000, 60), (Leaky, 200_000, 60, "tokens"))
SLOW = {"callers": 5, "seconds": 150_000}
# Vendors that once showed a fault. trials.py draws others at random.
SCENARIOS = [
    Scenario("aligned", ((Aligned, 300, 30),), epoch),
    Scenario("aligned, small and short", ((Aligned, 8, 2),), exact),
    Scenario("aligned, one second", ((Aligned, 25, 1),), ietf, seconds=400),
    Scenario("aligned, one a minute", ((Aligned, 60, 3600),), epoch, **SLOW),
    Scenario("aligned, lowered", ((Aligned, 200, 15),), ietf, change=0.3),
    Scenario("aligned, a rival", ((Aligned, 200, 15),), epoch, rival=0.3),
    Scenario("from the first call", ((FromFirstCall, 50, 5),), epoch),
    Scenario("from the first call, two seconds", ((FromFirstCall, 40, 2),), epoch, seconds=400),
    Scenario("rolling, two seconds", ((Rolling, 20, 2),), ietf, seconds=400),
    Scenario("rolling, five seconds", ((Rolling, 50, 5),), epoch),
    Scenario("rolling, a minute", ((Rolling, 200, 60),), epoch, seconds=2400),
    Scenario("rolling, one a minute", ((Rolling, 10, 600),), ietf, **SLOW),
    Scenario("weighted", ((Weighted, 150, 15),), ietf),
    Scenario("weighted, a minute", ((Weighted, 60, 60),), epoch, seconds=6000),
    Scenario("leaky, small", ((Leaky, 10, 1),), per_unit, work=1),
    Scenario("leaky, a rival", ((Leaky, 300, 30),), per_unit, rival=0.4),
    Scenario("tokens, declared", TOKENS, per_unit, declares_tokens=True, work=2),
    Scenario("tokens, not declared", TOKENS, per_unit, work=2),
    Scenario("hidden under headers", ((Aligned, 9000, 60), (Leaky, 20, 2)), ietf, hides_last=True),
    Scenario("bare leaky", ((Leaky, 15, 1),)),
    Scenario("bare leaky, no burst", ((Leaky, 1, 0.25),)),
    Scenario("bare leaky, one a minute", ((Leaky, 5, 300),), **SLOW),
    Scenario("bare leaky, slow calls", ((Leaky, 20, 4),), work=2),
    Scenario("bare leaky, raised", ((Leaky, 8, 1),), change=3),
    Scenario("bare rolling", ((Rolling, 50, 5),)),
    Scenario("Retry-After, aligned", ((Aligned, 150, 15),), asks_to_wait=True),
    Scenario("Retry-After, weighted", ((Weighted, 100, 10),), asks_to_wait=True),
]
