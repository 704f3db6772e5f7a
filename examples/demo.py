"""Callers against a server whose limit is secret and changes: without throttle, and with it."""

import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from local_vendor import Vendor
from throttle import RateLimitExceeded, limiter_of, rate_limited

LIMITS = [40] * 4 + [15] * 4  # for each second. Only the server is told.
CALLERS = 10


def get(connection):
    connection.request("GET", "/")
    response = connection.getresponse()
    response.read()
    return response


def run(call, send_waiters_home=lambda: None):
    """Have the callers call without a break, and print what the server made of each second."""
    statuses, is_over = [], threading.Event()

    def caller():
        with closing(http.client.HTTPConnection(*vendor.server_address)) as connection:
            while not is_over.is_set():
                try:
                    status = call(connection).status
                except RateLimitExceeded:  # It was sent home.
                    return
                statuses.extend([] if is_over.is_set() else [status])

    with Vendor(LIMITS[0], 1) as vendor, ThreadPoolExecutor(CALLERS) as pool:
        start, callers = time.monotonic(), [pool.submit(caller) for _ in range(CALLERS)]
        print("limit/s      |", end="", flush=True)
        for second, vendor.limit in enumerate(LIMITS, 1):
            time.sleep(start + second - time.monotonic())
            print(f"{vendor.limit:>5}", end="", flush=True)
        is_over.set()
        send_waiters_home()
    for each in callers:
        each.result()
    for title, times in (("served", vendor.served), ("refused", vendor.refused)):
        counts = [sum(int(at - start) == second for at in times) for second in range(len(LIMITS))]
        print(f"\n{title:<7} {sum(counts):>4} |", *(f"{n or '.':>4}" for n in counts), end="")
    print(f"\n{statuses.count(429)} of them reached a caller.")


if __name__ == "__main__":
    print(f"{CALLERS} threads call a local server. They do not know its limit, which drops midway.")
    print("\nWithout throttle")
    run(get)
    print('\n@rate_limited(learn=True, mode="block", retries=5)')
    limited = rate_limited(learn=True, mode="block", retries=5)(get)
    run(limited, limiter_of(limited).cancel_waiting)
