"""Hosts with untidy traits drawn at random, and how much slower than no limiter a job is there."""

import asyncio
import dataclasses
import itertools
import math
import random
from statistics import geometric_mean, mean
from types import SimpleNamespace

import httpx

from hosts import Host
from simulation import Aligned, Leaky, Rolling, ietf

TRIES = 6  # of a page that is always refused, as with a client's default retries
GRACE = 2  # seconds of a job, that nobody would notice


@dataclasses.dataclass(frozen=True)
class Traits:
    """A refusal is a status, and the seconds of its Retry-After or else 0."""

    seed: int = 0
    callers: int = 10
    pages: int = 500
    limits: tuple = ()  # of (kind, size, window)
    is_shown: bool = False
    stray_share: float = 0
    stray: tuple = (503, 0)
    dead_share: float = 0
    incident: float = 0  # seconds of refusing everything, a third of the way through
    has_spent_tenant: bool = False  # another, which a header names, and which keeps trying

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        limit = (pick([Aligned, Rolling, Leaky]), *pick([(10, 1), (50, 10), (60, 60)]))
        return cls(
            seed,
            callers=pick([1, 5, 30]),
            limits=pick([(), (limit,), (limit,), (limit, (Aligned, 300, 900))]),
            is_shown=pick([False, False, True]),
            stray_share=pick([0, 0, 0, 0.01, 0.05, 0.1]),
            stray=(pick([429, 503]), pick([0, 0, 1, 10])),
            dead_share=pick([0, 0, 0, 0.02]),
            incident=pick([0, 0, 0, 30, 120]),
            has_spent_tenant=pick([False, False, True]),
        )


class UntidyHost(Host):
    def __init__(self, traits):
        super().__init__(self._answer, traits.seed)
        self.traits, self.limits = traits, [kind(*numbers) for kind, *numbers in traits.limits]
        self.dead = self.dice.sample(range(traits.pages), int(traits.dead_share * traits.pages))
        self.accepted = self.over_limit = self.down_until = 0

    def _answer(self, request):
        traits, now = self.traits, self.now()
        if request.headers["X-Tenant"] == "spent":
            return 429, {"Retry-After": 3000}
        if now < self.down_until or int(request.url.path.rpartition("/")[2]) in self.dead:
            return (429,)
        if self.dice.random() < traits.stray_share:
            status, wait = traits.stray
            return status, {"Retry-After": wait} if wait else {}
        full = [each for each in self.limits if each.standing(now)[0] + 1 > each.size + 1e-9]
        answers = [self.counted(each, ietf) for each in full or self.limits]
        self.accepted, self.over_limit = self.accepted + (not full), self.over_limit + bool(full)
        if not full and self.accepted == traits.pages // 3:
            self.down_until = now + traits.incident
        return answers[0] if answers and traits.is_shown else (429 if full else 200,)


def crawl(traits, is_limited=True):
    """Return the `seconds` of the job, the share `refused` for a limit, and what was `learned`."""
    host, pages = UntidyHost(traits), iter(range(traits.pages))
    bare_client = httpx.AsyncClient(base_url="http://host.test", transport=host)
    client = host.client if is_limited else bare_client

    async def fetch(page, tenant):
        for tries in itertools.count(1):
            reply = await client.get(f"/pages/{page}", headers={"X-Tenant": tenant})
            if reply.is_success or (page in host.dead and (is_limited or tries == TRIES)):
                return
            guess = min(30, 2 ** min(tries, 9) / 4) * host.dice.uniform(0.5, 1)
            await asyncio.sleep(float(reply.headers.get("Retry-After", 0)) or guess)

    async def caller():
        for page in pages:
            await fetch(page, "ours")

    async def job():
        others = range(3 * traits.has_spent_tenant)
        tasks = [asyncio.ensure_future(fetch(page, "spent")) for page in others]
        await asyncio.gather(*(caller() for _ in range(traits.callers)))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    host.run([job()])
    refused = host.over_limit / (host.over_limit + host.accepted)
    return SimpleNamespace(seconds=host.now() + GRACE, refused=refused, learned=host.learned)


def compare(traits):
    """Return the slowdown, and the share refused with the limiter and without it."""
    ours, plain = crawl(traits), crawl(traits, is_limited=False)
    return ours.seconds / plain.seconds, ours.refused, plain.refused


def summary(rows):
    slowdowns, refused, unlimited = zip(*rows, strict=True)
    return SimpleNamespace(
        typical=geometric_mean(slowdowns),
        nearly_worst=sorted(slowdowns)[math.ceil(0.95 * len(rows)) - 1],
        worst=max(slowdowns),
        refused=mean(refused),
        refused_with_no_limiter=mean(unlimited),
    )
