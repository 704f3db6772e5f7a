"""Learning against simulated vendors, beside botocore's adaptive mode."""

import asyncio
import contextlib
from concurrent.futures import ProcessPoolExecutor
from statistics import mean
from types import SimpleNamespace

from botocore.exceptions import CapacityNotAvailableError
from botocore.retries import adaptive, bucket, throttling

import pictures
from simulation import SCENARIOS, Leaky, Scenario, learning, simulate
from timing import target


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
        async def limited(cost):
            await acquire()
            limiter.on_receiving_response(reply=(reply := await call(cost)))
            return reply

        return limited

    return decorate


CONTENDERS = {"throttle": learning, "botocore's adaptive mode": botocore_adaptive}
CHANGING = Scenario("changing", ((Leaky, 20, 1),), change=0.4, change_back=True)


def percentages(scenario):
    results = [simulate(scenario, limited) for limited in CONTENDERS.values()]
    return [100 * share for result in results for share in (result.used, result.refused)]


def simulation():
    print(f"\n{'simulated vendors: % used and % refused':<44}{'throttle':>14}{'botocore':>17}")
    rows = {}
    with ProcessPoolExecutor() as pool:
        for scenario, row in zip(SCENARIOS, pool.map(percentages, SCENARIOS), strict=True):
            rows[scenario] = row
            print("  {:<42}{:>7.1f}{:>7.2f}{:>10.1f}{:>7.2f}".format(scenario.name, *row))
    shown, bare = ([each for each in rows if each.shown == kind] for kind in (True, False))
    for title, group in (("headers", shown), ("no headers", bare)):
        means = [mean(column) for column in zip(*map(rows.get, group), strict=True)]
        print(
            "  {:<42}{:>7.1f}{:>7.2f}{:>10.1f}{:>7.2f}".format(
                f"mean of {len(group)}, {title}", *means
            )
        )
    target("the mean % used with no headers", means[0], at_least=90)
    target("the mean % refused with no headers", means[1], at_most=0.5)
    target("the most % refused with no headers", max(rows[each][1] for each in bare), at_most=1)
    target("the least % used with headers", min(rows[each][0] for each in shown), at_least=93)
    for title, is_alone, bound in (("alone", True, 0.05), ("with a rival or a cut", False, 0.2)):
        most = max(rows[each][1] for each in shown if each.is_alone == is_alone)
        target(f"the most % refused with headers, {title},", most, at_most=bound)

    runs = {name: simulate(CHANGING, limited).replies for name, limited in CONTENDERS.items()}
    pictures.draw_learning(lambda at: 20 * CHANGING.factor_at(at), CHANGING.seconds, runs)
