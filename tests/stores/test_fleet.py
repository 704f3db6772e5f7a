"""Who goes next, among real processes."""

import asyncio
import contextlib
import signal
import time
from collections import Counter

import pytest

from support import in_thread, passes, passes_async, processes, real_time, store_at, wait_until
from throttle import RateLimiter, Rule

WORKER = """
    import asyncio, sys, time
    from throttle import RateLimiter, Rule
    name, store, limiter, key, cost, callers, calls = sys.argv[1:]
    where = {"name": name, "store": store}
    limiter = eval(limiter)

    async def call():
        for _ in range(int(calls)):
            async with limiter.permit(key, cost=int(cost)):
                print(time.monotonic(), flush=True)
                await asyncio.sleep(0.02)

    async def main():
        await asyncio.gather(*(call() for _ in range(int(callers))))

    limiter.status(key)
    print("ready", flush=True)
    input()
    asyncio.run(main())
"""
PACED = "RateLimiter(20, 1, algorithm='token_bucket', capacity={}, **where)"


def starts_in(workers):
    """End the workers, and return the times at which each one's calls started."""
    for each in workers:
        each.kill()
    return [[float(line) for line in each.stdout] for each in workers]


def shares_of(workers, turns):
    """Count each worker's calls among `turns`, from when all have had one."""
    firsts = [float(each.stdout.readline()) for each in workers]
    time.sleep(turns / 15)
    starts = sorted((at, n) for n, times in enumerate(starts_in(workers)) for at in times)
    counts = Counter(n for at, n in starts if at > max(firsts))
    return [counts[n] for n in range(len(workers))]


@pytest.mark.slow
def test_a_costly_process_is_not_starved_by_a_cheap_one(shared_store, name):
    jobs = [(name, shared_store, PACED.format(3), "k", cost, 1, 999) for cost in (1, 2)]
    with processes(WORKER, *jobs) as workers:
        shares = shares_of(workers, 25)
    assert 5 <= max(shares) <= 1.5 * min(shares)


@pytest.mark.slow
def test_four_processes_take_turns_at_one_slot(shared_store, name):
    job = (name, shared_store, "RateLimiter(max_in_flight=1, **where)", "k", 1, 1, 999)
    with processes(WORKER, *[job] * 4) as workers:
        shares = shares_of(workers, 25)
    assert 3 <= max(shares) <= 1.5 * min(shares)


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stalled_waiter_delays_others_by_two_seconds_at_most(shared_store, name, fate):
    limiter = RateLimiter(10, 3600, name=name, store=shared_store)
    assert limiter.request("k", cost=5)
    with processes(
        WORKER, (name, shared_store, "RateLimiter(10, 3600, **where)", "k", 9, 1, 1)
    ) as (worker,):
        wait_until(lambda: limiter.retry_after("k"))
        # One that is stopped in the midst of a write would keep SQLite's lock: that is an outage.
        time.sleep(1.7 if fate == signal.SIGKILL else 0.4)
        assert not limiter.request("k")
        worker.send_signal(fate)
        assert in_thread(passes, limiter, "k").result(timeout=2.5)


def test_a_higher_priority_is_next_or_next_but_one_behind_a_thousand_calls(shared_store, name):
    limiter = eval(
        PACED.format(1),
        {"RateLimiter": RateLimiter, "where": {"name": name, "store": shared_store}},
    )
    with processes(WORKER, *[(name, shared_store, PACED.format(1), "k", 1, 334, 1)] * 3) as workers:
        assert all(each.stdout.readline() for each in workers[:1])
        time.sleep(0.5)
        spans = []
        for _ in range(5):
            began = real_time()
            with limiter.permit("k", priority=1):
                spans.append((began, real_time()))
            time.sleep(0.12)
        others = [at for times in starts_in(workers) for at in times]
    passed_by = sorted(sum(began < at < admitted for at in others) for began, admitted in spans)
    assert len(others) > 10
    assert passed_by[-2] <= 1  # One may be spoilt by a process that was slow to note its start.


def test_a_tenants_three_calls_are_in_within_ten_turns_of_anothers_thousand(shared_store, name):
    nested = f"RateLimiter(within={PACED.format(1)})"
    limiter = eval(
        nested, {"RateLimiter": RateLimiter, "where": {"name": name, "store": shared_store}}
    )

    async def three():
        await asyncio.gather(*(passes_async(limiter, "small") for _ in range(3)))

    with processes(WORKER, (name, shared_store, nested, "large", 1, 1000, 1)) as workers:
        assert all(workers[0].stdout.readline() for _ in range(5))
        began = real_time()
        asyncio.run(three())
        ended = real_time()
        assert sum(began < at < ended for at in starts_in(workers)[0]) + 3 <= 10


@pytest.mark.slow
def test_eight_processes_keep_three_levels_and_use_all_of_the_top_one(shared_store, name):
    levels = """
from throttle import RateLimiter
top = RateLimiter(100, 3600, name=name, store=store)
team = RateLimiter(40, 3600, name=name + "-team", store=store, within=top)
user = RateLimiter(15, 3600, name=name + "-user", store=store, within=(team, lambda n: n % 3))
"""
    racer = f"""import random, sys
name, store = sys.argv[1:]
{levels}
print("ready", flush=True)
input()
print(*[key for key in random.Random(0).choices(range(12), k=80) if user.allow(key)])
"""
    with processes(racer, *[(name, shared_store)] * 8) as racers:
        admitted = [int(key) for each in racers for key in each.stdout.read().split()]
    exec(levels, found := {"name": name, "store": shared_store})
    assert len(admitted) == 100
    for level, limit, keys in [("user", 15, admitted), ("team", 40, [n % 3 for n in admitted])]:
        for key in range(12):
            assert 0 <= found[level].status(key).rules[0].remaining == limit - keys.count(key)


def test_levels_on_different_stores_give_back_what_a_later_one_refuses(
    shared_store, name, tmp_path
):
    top = RateLimiter(2, 3600, max_in_flight=5)
    middle = RateLimiter(9, 3600, max_in_flight=5, name=name, store=shared_store, within=top)
    low = RateLimiter(Rule(9, 3600), name=name, store=f"sqlite:///{tmp_path}/low.db", within=middle)
    for _ in range(5):
        with contextlib.suppress(Exception):
            passes(low, mode="raise", hold=5)
    assert [each.status().rules[0].remaining for each in (low, middle, top)] == [7, 7, 0]
    assert middle.status().in_flight == 0


def test_keys_that_wait_an_hour_ask_nothing_meanwhile(own_redis):
    limiter = RateLimiter(1, 3600, name="api", store=own_redis.url)
    elsewhere = RateLimiter(1, 3600, name="api", store=store_at(own_redis.url, timeout=2))

    async def main():
        await asyncio.gather(*map(limiter.request_async, range(300)))
        waiters = [asyncio.create_task(passes_async(limiter, key)) for key in range(300)]
        while (await limiter.status_async(299)).waiting == 0:
            pass
        await asyncio.sleep(0.5)
        own_redis.client.config_resetstat()
        await asyncio.sleep(1)
        assert own_redis.client.info("stats")["total_commands_processed"] < 20
        elsewhere.reset_all()
        return await asyncio.wait_for(asyncio.gather(*waiters), 5)

    assert all(asyncio.run(main()))
