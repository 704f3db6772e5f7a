"""Several processes' worth of random calls, through a link that loses and delays at random."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from relay import Relay
from support import Boom, store_at, until
from throttle import RateLimiter, RateLimitExceeded, StoreUnavailable

KEYS, SLOTS, LIMIT = ("a", "b"), 3, 150


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
def test_no_limit_is_exceeded_and_nothing_is_left_behind(kind, seed, request, name, tmp_path):
    dice, running, spent, peaks = random.Random(seed), Counter(), Counter(), []
    server = None if kind == "sqlite" else request.getfixturevalue(f"own_{kind}")

    def limiter_at(url, timeout):
        store = store_at(url, timeout=timeout)  # Unequal stores are as separate as processes.
        parent = RateLimiter(max_in_flight=SLOTS + 1, name=f"{name}-all", store=store)
        return RateLimiter(LIMIT, 3600, max_in_flight=SLOTS, name=name, store=store, within=parent)

    async def call(limiter):
        key, cost = dice.choice(KEYS), dice.randint(1, 3)
        options = {"hold": dice.choice([0, 0.05]), "priority": dice.randint(0, 1), "max_wait": 0.3}
        with contextlib.suppress(RateLimitExceeded, StoreUnavailable, Boom, TimeoutError):
            async with (
                asyncio.timeout(dice.choice([None, None, 0.001, 0.01])),
                limiter.permit(key, cost=cost, **options) as permit,
            ):
                actual = dice.randint(1, cost)
                spent[key] += actual
                running[key] += 1
                peaks.append((running[key], running.total()))
                try:
                    permit.settle(actual)
                    await asyncio.sleep(dice.random() / 200)
                    if dice.random() < 0.2:
                        raise Boom
                finally:
                    running[key] -= 1

    async def caller(limiter):
        for _ in range(20):
            await call(limiter)

    async def meddle(relay):
        for step in range(10 if relay else 0):
            await asyncio.sleep(0.08)
            fault = dice.choice(["drops", "swallows", *["withholds"] * (kind == "redis")])
            setattr(relay, fault, 1)
            if step == 5:
                with server.hung():
                    await asyncio.sleep(0.5)
            if step % 3 == 2:
                await asyncio.to_thread(relay.release)

    async def main(url, relay):
        limiters = [limiter_at(url, 0.3 + number / 100) for number in range(4)]
        await asyncio.gather(meddle(relay), *(caller(each) for each in limiters * 4))
        if relay:
            relay.drops = relay.swallows = relay.withholds = 0
            await asyncio.sleep(0.3)
            relay.release()
        fresh = limiter_at(server.url if server else url, 5)
        await until(lambda: not any(fresh.status(key).in_flight for key in KEYS))
        await asyncio.sleep(0.06)
        for key in KEYS:
            assert fresh.status(key).rules[0].remaining <= LIMIT - spent[key]
        fresh.reset_all()
        # Every slot and the whole quota can be had at once, so no slot or ticket is left.
        async with contextlib.AsyncExitStack() as stack:
            for key, cost in [("a", LIMIT), ("b", LIMIT), ("a", 0), ("a", 0)]:
                permit = fresh.permit(key, cost=cost, mode="raise", priority=-1)
                await asyncio.create_task(stack.enter_async_context(permit))

    if server is None:
        asyncio.run(main(f"sqlite:///{tmp_path}/limits.db", None))
    else:
        mark = b"EVALSHA" if kind == "redis" else b"COMMIT"
        with Relay(server.port, round_trip=0.002, mark=mark) as relay:
            asyncio.run(main(server.url.replace(str(server.port), str(relay.port)), relay))
    assert len(peaks) > 30
    assert max(own for own, _ in peaks) <= SLOTS
    assert max(total for _, total in peaks) <= SLOTS + 1
    assert max(spent.values()) <= LIMIT
