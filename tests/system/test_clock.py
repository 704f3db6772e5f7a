"""Limits are exact by the finest clock there is. On Windows, the monotonic one is coarse."""

import sys
import time

import pytest

from support import run_python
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


@pytest.mark.skipif(sys.platform != "linux", reason="the sleep is simulated as Linux has it")
def test_time_asleep_counts(tmp_path):
    script = """
        import sys, threading, time

        asleep, read, read_wall = [0], time.clock_gettime_ns, time.time_ns
        time.clock_gettime_ns = lambda of: read(of) + asleep[0] * (of == time.CLOCK_BOOTTIME)
        time.time_ns = lambda: read_wall() + asleep[0]

        from throttle import RateLimiter, Rule

        limiters = [
            RateLimiter("1/hour"),
            RateLimiter(Rule(1, "day", zone="UTC")),
            RateLimiter("1/hour", name="api", store=sys.argv[1]),
        ]
        assert all(each.allow(None) for each in limiters)
        threading.Timer(0.1, asleep.insert, [0, 25 * 3600 * 10**9]).start()
        with limiters.pop().permit():
            print([each.allow(None) for each in limiters])
    """
    printed = run_python(script, f"sqlite:///{tmp_path}/a.db", timeout=60)
    assert printed == "[True, True]\n"
