"""Limits are exact by the finest clock there is. On Windows, the monotonic one is coarse."""

import time

import pytest

from throttle import RateLimiter


@pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
def test_no_real_window_has_more_than_the_limit(store, name):
    limiter, passes = RateLimiter(5, 0.1, name=name, store=store), []
    while len(passes) < 50:
        before = time.perf_counter()
        if limiter.allow("key"):
            passes.append((before, time.perf_counter()))
    spans = [after - before for (before, _), (_, after) in zip(passes, passes[5:], strict=False)]
    assert min(spans) >= 0.1 - 1e-4
