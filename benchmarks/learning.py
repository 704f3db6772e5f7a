"""Learning against simulated vendors, beside plain backing off and botocore's adaptive mode."""

import asyncio
import contextlib
import logging
import random
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

from botocore.exceptions import CapacityNotAvailableError
from botocore.retries import adaptive, bucket, throttling

import pictures
import untidy
from simulation import Leaky, Scenario, learning, simulate
from throttle import Feedback, Quota, RateLimiter
from throttle.testing import FixedClock
from timing import target
from trials import KINDS, Trial, backing_off, judge, summary


def botocore_adaptive(scenario, clock):
    """Botocore's own limiter, with its wait on a condition turned into an asyncio sleep."""
    clock = SimpleNamespace(current_time=clock)
    tokens, turn = bucket.TokenBucket(1, clock), asyncio.Lock()
    limiter = adaptive.ClientRateLimiter(
        throttling.CubicCalculator(0, clock.current_time()),
        adaptive.RateClocker(clock),
        tokens,
        SimpleNamespace(is_throttling_error=lambda reply: reply.status_code == 429),
        clock,
    )

    async def acquire():
        async with turn:
            while limiter._enabled:
                with contextlib.suppress(CapacityNotAvailableError):
                    return tokens.acquire(block=False)
                await asyncio.sleep(tokens._sleep_amount(1) + 1e-6)

    def decorate(call):
        async def limited(*args):
            await acquire()
            limiter.on_receiving_response(reply=(reply := await call(*args)))
            return reply

        return limited

    return decorate


CONTENDERS = {"throttle": learning, "botocore's adaptive mode": botocore_adaptive}
JUDGED = CONTENDERS | {"no limiter, backing off": backing_off}
CHANGING = Scenario("changing", ((Leaky, 20, 1),), change=0.4, change_back=True)
SEEDS = range(1000, 1100)
TRIALS = [*map(Trial.draw, SEEDS)]


def judged(trial):
    return judge(trial, JUDGED.values())


def simulation():
    with quiet_pool() as pool:
        rows = dict(zip(TRIALS, pool.map(judged, TRIALS), strict=True))
    for kind in (*KINDS, "all"):
        group = [row for trial, row in rows.items() if kind in (trial.kind, "all")]
        print(f"\n{f'{len(group)} random vendors, {kind}':<34}speed  worst tenth  refused  harmed")
        results = [*map(summary, zip(*group, strict=True))]
        for name, each in zip(JUDGED, results, strict=True):
            print(
                "  {:<30}{speed:7.1%}{tenth:13.1%}{refused:9.2%}{harmed:8.1%}".format(
                    name, **vars(each)
                )
            )
    ours = results[0]
    target("the mean % of the best speed", 100 * ours.speed, at_least=88)
    target("the worst tenth's % of the best speed", 100 * ours.tenth, at_least=60)
    target("the mean % refused", 100 * ours.refused, at_most=3)
    target("the % of cases harmed", 100 * ours.harmed, at_most=1.5)

    runs = {name: simulate(CHANGING, limited).replies for name, limited in CONTENDERS.items()}
    pictures.draw_learning(lambda at: 20 * CHANGING.factor_at(at), CHANGING.seconds, runs)


def quiet_pool():
    return ProcessPoolExecutor(initializer=logging.disable)  # Simulated waits are long, and logged.


def untidy_hosts():
    with quiet_pool() as pool:
        ours = untidy.summary([*pool.map(untidy.compare, map(untidy.Traits.draw, SEEDS))])
    print(
        f"\n{len(SEEDS)} untidy hosts, {ours.refused_with_no_limiter:.1%} refused with no limiter"
    )
    target("the typical slowdown", ours.typical, at_most=1.1)
    target("the 95th percentile of the slowdown", ours.nearly_worst, at_most=1.5)
    target("the worst slowdown", ours.worst, at_most=3)
    target("the mean % refused", 100 * ours.refused, at_most=4)


def slowest_reply():
    print("\n50,000 replies to one key, with four quotas and one in a hundred refused")
    clock, dice, slowest = FixedClock(), random.Random(0), 0
    limiter = RateLimiter(learn=lambda said: said, clock=clock)
    for _ in range(50_000):
        clock.advance(dice.expovariate(50))
        quotas = [Quota(dice.randrange(50, 99), 10, limit=100, name=name) for name in "abcd"]
        with limiter.permit() as permit:
            began = time.thread_time()
            permit.observe(Feedback(dice.random() < 0.01, quotas=quotas))
            slowest = max(slowest, time.thread_time() - began)
    target("the ms of CPU for the slowest", 1000 * slowest, at_most=5)
