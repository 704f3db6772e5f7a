import contextlib
import functools
import gc
import threading
import tracemalloc
import weakref

import pytest

from support import ALGORITHMS, in_forked_child, passes, wait_until
from throttle import RateLimiter, limiter_of, rate_limited


def alone(test):
    """Run a test in a fork, since tracemalloc also counts the threads that earlier tests left."""

    @functools.wraps(test)
    def forked(**fixtures):
        assert in_forked_child(lambda: test(**fixtures) is None)()

    return forked


@contextlib.contextmanager
def measuring():
    """Yield a function that gives the bytes allocated since, and still alive."""

    def alive():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield alive
    finally:
        tracemalloc.stop()


def test_a_live_key_is_never_evicted(clock):
    limiter = RateLimiter(1, 3600, clock=clock)
    passed = 0
    for key in [*range(5000)] * 2:
        clock.advance(0.3)
        passed += limiter.allow(key)
    assert passed == 5000


@pytest.mark.slow
def test_a_crowd_of_keys_keeps_its_usage(clock):
    limiter, keys = RateLimiter(1, 3600, clock=clock), range(200_000)
    assert all(map(limiter.allow, keys))
    assert not any(map(limiter.allow, keys))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@alone
def test_expired_keys_give_their_memory_back(algorithm, clock):
    limiter, keys = RateLimiter(10, 60, algorithm=algorithm, clock=clock), range(1000, 21_000)
    keys = list(keys)
    with measuring() as alive:
        for key in keys:
            clock.advance(0.001)
            limiter.allow(key)
        full = alive()
        for _ in range(1000):
            clock.advance(0.5)
            limiter.allow("busy")
        assert full / len(keys) <= 300
        assert alive() <= 0.05 * full


@alone
def test_timestamped_keys_are_forgotten_once_behind_and_idle(clock):
    limiter = RateLimiter(1, 10, clock=clock)
    with measuring() as alive:
        for key in range(5000):
            limiter.allow(key, 0)
        full = alive()
        for step in range(200):
            clock.advance(1)
            limiter.allow("busy", step)
        assert alive() <= 0.05 * full


@alone
def test_a_busy_key_under_a_generous_limit_stays_small(clock):
    limiter = RateLimiter(10**9, 1, clock=clock)
    with measuring() as alive:
        for _ in range(30_000):
            clock.advance(0.01)
            limiter.allow("k")
        assert alive() < 50_000


@pytest.mark.slow
@alone
def test_finished_calls_leave_nothing(clock):
    limiter = RateLimiter(1, 1, max_in_flight=1, clock=clock)
    with measuring() as alive:
        for key in range(2000):
            assert all(passes(limiter, key, hold=1, cost={}, max_wait=5) for _ in range(2))
        assert alive() < 50_000


@alone
def test_dropped_limiters_leave_no_thread_and_no_memory():
    threads = set(threading.enumerate())
    with measuring() as alive:
        functions = [rate_limited(1, 60)(lambda: True) for _ in range(1000)]
        assert all(function() for function in functions)
        in_use, limiters = alive(), weakref.WeakSet(map(limiter_of, functions))
        del functions
        gc.collect()
        assert not limiters
        del limiters
        # What stays is the spare room in the tables that referred to them weakly.
        assert alive() < 0.1 * in_use
    assert set(threading.enumerate()) <= threads


def test_a_slot_that_the_collector_frees_in_mid_decision_is_freed():
    def clock():
        gc.collect()
        return 0

    @rate_limited(9, 60, max_in_flight=1, clock=clock)
    def stream():
        yield

    limiter, cycle = limiter_of(stream), [stream()]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    assert limiter.request()
    wait_until(lambda: limiter.status().in_flight == 0)
    assert limiter.remaining_requests() == 7
