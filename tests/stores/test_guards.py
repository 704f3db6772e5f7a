"""Single lines of defence, each of which no other test would miss."""

import asyncio
import contextvars
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from relay import Relay
from support import in_forked_child, in_thread, passes, passes_async, until
from throttle import RateLimiter, RateLimitExceeded, Registry, StoreUnavailable, rate_limited
from throttle.stores import RedisStore


def test_a_decorated_coroutine_never_does_store_io_on_its_loop(shared_store, name):
    readers = []

    def clock():
        readers.append(threading.current_thread())
        return 0

    @rate_limited(9, 60, name=name, store=shared_store, clock=clock)
    async def call():
        return True

    assert all(asyncio.run(call()) for _ in range(3))
    assert len(readers) >= 3  # The limiter's record is timed by it too.
    assert threading.current_thread() not in readers


def test_a_stopped_loop_is_still_watched_after_the_first_behind_it_has_left():
    limiter, stopped = RateLimiter(1, 3600), asyncio.new_event_loop()
    limiter.request()
    head = stopped.create_task(passes_async(limiter))
    stopped.run_until_complete(asyncio.sleep(0))

    async def main():
        first, second = (asyncio.create_task(passes_async(limiter)) for _ in range(2))
        await until(lambda: limiter.status().waiting == 3)
        first.cancel()
        await asyncio.wait([first])
        limiter.reset(None)
        return await asyncio.wait_for(second, 5)

    try:
        assert asyncio.run(main())
    finally:
        limiter.reset(None)
        stopped.run_until_complete(head)
        stopped.close()


def test_a_thread_that_has_the_callers_context_is_not_nested_in_it():
    limiter = RateLimiter(max_in_flight=1)
    with limiter.permit():
        other = in_thread(contextvars.copy_context().run, passes, limiter, mode="raise")
        assert isinstance(other.exception(), RateLimitExceeded)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_that_leaves_its_parents_block_frees_nothing(shared_store, name):
    limiter = RateLimiter(max_in_flight=1, name=name, store=shared_store)
    with limiter.permit() as permit:
        assert in_forked_child(lambda: permit.__exit__(None, None, None) is None)()
        assert limiter.status().in_flight == 1


def test_a_tasks_ending_does_not_overtake_its_own_refund(shared_store, name):
    lags = []

    def clock():
        if lags and threading.current_thread() is not threading.main_thread():
            time.sleep(lags.pop())
        return 0

    limiter = RateLimiter(10, 60, name=name, store=shared_store, clock=clock)

    async def main():
        async with limiter.permit(cost=8, hold=5) as permit:
            lags.append(0.1)
            permit.settle(2)
            await until(lambda: not lags)

    asyncio.run(main())
    assert limiter.remaining_requests() == 8


def test_one_caller_tries_a_store_that_was_down_for_all(own_redis):
    registry, kinds = Registry(), []
    store = RedisStore(own_redis.url, timeout=0.2)
    limiter = registry.add(RateLimiter(5, 60, name="api", store=store, on_store_error="allow"))
    registry.subscribe(lambda event: kinds.append(event.kind))
    assert limiter.status()
    with own_redis.hung(), ThreadPoolExecutor(10) as pool:
        assert limiter.status()
        time.sleep(1.1)
        assert all(pool.map(limiter.status, range(10)))
    assert kinds.count("store_error") == 2


def test_a_request_that_arrives_after_later_ones_is_ignored(redis_server, name):
    with (
        Relay(redis_server.port) as relay,
        redis.Redis("127.0.0.1", relay.port, retry=Retry(NoBackoff(), 0)) as client,
    ):
        limiter = RateLimiter(100, 3600, name=name, store=RedisStore(client))
        assert limiter.request()
        relay.withholds = 1
        with pytest.raises(StoreUnavailable):
            limiter.request(cost=50)
        assert all(limiter.request() for _ in range(19))
        relay.release()
        assert limiter.remaining_requests() == 80
