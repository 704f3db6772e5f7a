"""An override or a pause holds for every later call, whatever other threads are doing."""

import sys
import time
from concurrent.futures import wait
from itertools import count

import pytest

from support import PACKAGE, in_thread, stumbling_threads
from throttle import RateLimiter
from throttle.testing import FixedClock


def overtake(first, second, step):
    """Run `second` in another thread at the `step`th function of `first`. Return both results.

    Return None if `first` has no such step.
    """
    steps, started = count(), []

    def stop(frame, event, _):
        if event == "call" and PACKAGE in frame.f_code.co_filename and next(steps) == step:
            started.append(in_thread(second))
            wait(started, timeout=0.005)  # It may need what `first` holds.

    sys.setprofile(stop)
    try:
        result = first()
    finally:
        sys.setprofile(None)
    return (result, started[0].result(timeout=10)) if started else None


def paused_elsewhere(store, name):
    """Return a limiter that has yet to read a pause. One with another clock has its own copy."""
    RateLimiter(99, 60, name=name, store=store, clock=FixedClock()).pause_all(3600)
    return RateLimiter(99, 60, name=name, store=store, clock=FixedClock())


def test_a_second_thread_waits_for_the_settings_that_the_first_sends_for(shared_store, name):
    for step in range(40):
        limiter = paused_elsewhere(shared_store, f"{name}-{step}")

        def call(limiter=limiter):
            return limiter.allow("k")

        assert overtake(call, call, step) == (False, False), step


def test_no_thread_passes_while_the_settings_are_being_taken_up(shared_store, name):
    def call(limiter, delay):
        time.sleep(delay)
        return limiter.allow("k"), limiter.retry_after("k")

    with stumbling_threads(share=0.2):
        for number in range(3):
            limiter = paused_elsewhere(shared_store, f"{name}-{number}")
            calls = [in_thread(call, limiter, each * 0.002) for each in range(40)]
            assert {each.result(timeout=30) for each in calls} == {(False, 3600)}


@pytest.mark.parametrize("other", ["a first call", "an override", "an override that ends"])
def test_a_pause_is_never_lost_to_another_change(other):
    for step in count():
        limiter = RateLimiter(99, 60, clock=(clock := FixedClock()))
        if other == "an override that ends":
            limiter.override("9/min", duration=1)
            clock.advance(1)

        def change(limiter=limiter):
            return limiter.override("9/min") if other == "an override" else limiter.allow("k")

        if not overtake(change, lambda limiter=limiter: limiter.pause_all(3600), step):
            break
        assert (limiter.allow("k"), limiter.retry_after("k")) == (False, 3600), step
    assert step > 10


@pytest.mark.parametrize("kin", ["its parent", "one of its name"])
def test_a_limiter_that_is_being_made_takes_up_a_pause(kin, tmp_path):
    store = f"sqlite:///{tmp_path / 'limits.db'}"
    for step in count():
        shared = {} if kin == "its parent" else {"name": f"vendor-{step}", "store": store}
        first = RateLimiter(99, 60, **shared)

        def make(options=shared or {"within": first}):
            return RateLimiter(99, 60, **options)

        if not (results := overtake(make, lambda first=first: first.pause_all(3600), step)):
            break
        assert not results[0].allow("k"), step
    assert step > 10
