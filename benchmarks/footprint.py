"""What keys cost in memory, and what their expiry costs in time."""

import gc
import time
import tracemalloc

from calls import HOUR, moving_window
from throttle import RateLimiter
from timing import target


class SkippingClock:
    """The real clock, plus what has been skipped."""

    skipped = 0

    def now(self):
        return time.monotonic() + self.skipped


def traced_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def memory():
    print("\nmemory, by tracemalloc, not counting the keys themselves")
    for count in (100_000, 1_000_000):
        keys, clock = [f"user-{n}" for n in range(count)], SkippingClock()
        limiter = RateLimiter(10, HOUR, clock=clock)
        tracemalloc.start()
        for key in keys:
            limiter.allow(key)
        full = traced_bytes()
        clock.skipped += HOUR
        for _ in range(count // 10):
            limiter.allow("busy")
        left = traced_bytes()
        tracemalloc.stop()
        target(f"bytes per key with {count:,} keys", full / count, at_most=300)
        target("the % returned after expiry", 100 * (1 - left / full), at_least=95)

    hit = moving_window(10)
    tracemalloc.start()
    for key in keys[:20_000]:
        hit(key)
    print(f"  limits, moving window: {traced_bytes() / 20_000:.0f} bytes per key with 20,000 keys")
    tracemalloc.stop()


def sweeping():
    print("\nsweeping 1,000,000 keys")
    clock = SkippingClock()
    limiter = RateLimiter(10, HOUR, clock=clock)
    for state, skip in (("expiring", HOUR), ("alive", 60), ("expiring after a sweep", HOUR)):
        if "after" not in state:
            for n in range(1_000_000):
                limiter.allow(f"user-{n}")
            gc.collect()
        clock.skipped += skip
        slowest = 0
        for _ in range(50_000):
            began = time.perf_counter()
            limiter.allow("busy")
            slowest = max(slowest, time.perf_counter() - began)
        target(f"the slowest call in ms, with the keys {state},", slowest * 1000, at_most=5)
