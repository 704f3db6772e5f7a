"""The same callers against the same strict server: with no limiter, with one, and with a hold."""

import asyncio
import http.client
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from local_vendor import Vendor
from throttle import RateLimiter, rate_limited

LIMIT, WINDOW = 20, 1
CALLERS, CALLS_EACH = 20, 4
COLUMNS, COLUMN_SECONDS = 20, 0.25


def get(connection):
    connection.request("GET", "/")
    response = connection.getresponse()
    response.read()
    return response.status


async def get_async(reader, writer):
    writer.write(b"GET / HTTP/1.1\r\nHost: vendor\r\n\r\n")
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))
    return int(head.split()[1])


def run_callers(vendor, decorate, callers, calls_each, on_reply=lambda status: None):
    """Call from threads and from tasks at once, half each, with `decorate` on both functions."""
    call, call_async = decorate(get), decorate(get_async)

    def thread():
        with closing(http.client.HTTPConnection(*vendor.server_address)) as connection:
            for _ in range(calls_each):
                on_reply(call(connection))

    async def task():
        reader, writer = await asyncio.open_connection(*vendor.server_address)
        for _ in range(calls_each):
            on_reply(await call_async(reader, writer))
        writer.close()
        await writer.wait_closed()

    async def everyone():
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(callers // 2) as pool:
            threads = [loop.run_in_executor(pool, thread) for _ in range(callers // 2)]
            await asyncio.gather(*threads, *(task() for _ in range(callers // 2)))

    asyncio.run(everyone())


def timeline(times, start):
    counts = [0] * COLUMNS
    for moment in times:
        counts[min(int((moment - start) / COLUMN_SECONDS), COLUMNS - 1)] += 1
    return "".join(f"{count or '.':>3}" for count in counts)


def show_progress(status):
    sys.stdout.write("." if status == 200 else "x")
    sys.stdout.flush()


def main():
    print(f"A local server allows {LIMIT} requests a second, behind 0-30 ms of jitter and a 150 ms")
    print(
        f"cold start. {CALLERS} callers, half threads and half tasks, make {CALLS_EACH} calls each."
    )
    print("Each . is a 200 and each x a 429. Timelines count arrivals in quarters of a second.")
    clients = {
        "no limiter": lambda function: function,
        "@rate_limited(20, 1, mode='block')": rate_limited(
            limiter=RateLimiter(LIMIT, WINDOW), mode="block"
        ),
        "@rate_limited(20, 1, mode='block', hold=2)": rate_limited(
            limiter=RateLimiter(LIMIT, WINDOW), mode="block", hold=2
        ),
    }
    for title, decorate in clients.items():
        print(f"\n{title}")
        with Vendor(LIMIT, WINDOW, cold_start=0.15) as vendor:
            start = time.monotonic()
            run_callers(vendor, decorate, CALLERS, CALLS_EACH, show_progress)
        print(f"\nserved  {len(vendor.served):>3} |{timeline(vendor.served, start)}")
        print(f"refused {len(vendor.refused):>3} |{timeline(vendor.refused, start)}")


if __name__ == "__main__":
    main()
