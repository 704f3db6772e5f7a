"""Long queues, and a real server."""

import asyncio
import gc
import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

from openai import AsyncOpenAI

from llm_batch import MAX_REPLY_TOKENS
from local_vendor import Vendor
from throttle import RateLimiter, rate_limited
from timing import target


def run_tasks(count, per_second):
    """Return the order of starts, the seconds taken, and the CPU seconds: all, and the GC's."""
    order, collector = [], []

    def time_collector(phase, info):
        collector.append(time.process_time() * (1 if phase == "stop" else -1))

    @rate_limited(per_second, 1, mode="block")
    async def call(number):
        order.append(number)

    async def main():
        await asyncio.gather(*map(call, range(count)))

    began, cpu = time.perf_counter(), time.process_time()
    gc.callbacks.append(time_collector)
    asyncio.run(main())
    gc.callbacks.remove(time_collector)
    return order, time.perf_counter() - began, time.process_time() - cpu, sum(collector)


def out_of_order(order):
    return sum(number != place for place, number in enumerate(order))


def tasks():
    print("\n10,000 tasks at 2,500 a second (the last may start at 3 s)")
    # Whatever else the machine does only adds time, so the best of three is the truest.
    runs = [(run_tasks(10_000, 2500), run_tasks(100_000, 25_000)) for _ in range(3)]
    small, large = (min(each, key=lambda run: run[2]) for each in zip(*runs, strict=True))
    order, took, cpu, in_gc = small
    target("the count of tasks out of order", out_of_order(order), at_most=0)
    target("the tasks' time over the ideal", took / 3, at_most=1.05)
    target("the tasks' % of a core", 100 * cpu / took, at_most=20)
    order, _, large_cpu, large_in_gc = large
    print(f"  CPU per task: {cpu * 100:.0f} us, and {large_cpu * 10:.0f} us with 100,000 tasks")
    target("the count of 100,000 tasks out of order", out_of_order(order), at_most=0)
    # Full collections walk every live task, whatever it waits for, and begin only with many.
    print(f"  of which the garbage collector: {in_gc * 100:.0f} us and {large_in_gc * 10:.0f} us")
    target("CPU per task, 100,000 over 10,000,", large_cpu / 10 / cpu, at_most=1.5)


def threads():
    print("\n200 threads at 50 a second, behind a spent quota (the last may start at 4 s)")
    limiter, order = RateLimiter(50, 1), []
    call = rate_limited(limiter=limiter, mode="block")(order.append)
    callers = [threading.Thread(target=call, args=[number]) for number in range(200)]
    began, cpu = time.perf_counter(), time.process_time()
    limiter.request(cost=50)
    for number, caller in enumerate(callers):
        caller.start()
        while limiter.status().waiting + len(order) <= number:
            time.sleep(0.0001)
    for caller in callers:
        caller.join()
    took, cpu = time.perf_counter() - began, time.process_time() - cpu
    target("the count of threads out of order", out_of_order(order), at_most=0)
    target("the threads' time over the ideal", took / 4, at_most=1.05)
    target("the threads' % of a core", 100 * cpu / took, at_most=20)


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


def run_callers(vendor, decorate, callers, calls_each):
    """Call from threads and from tasks at once, half each, with `decorate` on both functions."""
    call, call_async = decorate(get), decorate(get_async)

    def thread():
        with closing(http.client.HTTPConnection(*vendor.server_address)) as connection:
            for _ in range(calls_each):
                call(connection)

    async def task():
        reader, writer = await asyncio.open_connection(*vendor.server_address)
        for _ in range(calls_each):
            await call_async(reader, writer)
        writer.close()
        await writer.wait_closed()

    async def everyone():
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(callers // 2) as pool:
            threads = [loop.run_in_executor(pool, thread) for _ in range(callers // 2)]
            await asyncio.gather(*threads, *(task() for _ in range(callers // 2)))

    asyncio.run(everyone())


def vendor():
    print("\n50 callers against 20 a second: 0-30 ms of jitter, 150 ms cold start, 5% up to 400 ms")
    for hold in (0, 2):
        limited = rate_limited(limiter=RateLimiter(20, 1), mode="block", hold=hold)
        with Vendor(20, 1, cold_start=0.15, straggle=0.4) as server:
            run_callers(server, limited, callers=50, calls_each=12)
        print(f"  hold={hold}: {len(server.served)} served, {len(server.refused)} refused")
    # The first 20 need no time, so the quota for the rest is what passed between first and last.
    used = (len(server.served) - 20) / (20 * (server.served[-1] - server.served[19]))
    target("the count of 429s with a hold", len(server.refused), at_most=0)
    target("the % of the quota used", 100 * used, at_least=92)


def settling():
    print("\n120 completions that reserve 400 tokens and use 150, against 4,000 a second")

    async def batch(url, actual_cost):
        options = {"mode": "block", "hold": 5, "cost": 400, "actual_cost": actual_cost}
        async with AsyncOpenAI(base_url=url, api_key="stand-in", max_retries=0) as client:
            create = rate_limited(4000, 1, **options)(client.chat.completions.create)
            request = {"messages": [], "model": "m", "max_completion_tokens": MAX_REPLY_TOKENS}
            await asyncio.gather(*(create(**request) for _ in range(120)), return_exceptions=True)

    took, refused = [], 0
    for actual_cost in (None, lambda reply: reply.usage.total_tokens):
        with Vendor(1000, 1, tokens=4000) as server:
            began = time.perf_counter()
            asyncio.run(batch(server.url, actual_cost))
            took.append(time.perf_counter() - began)
        assert len(server.served) + len(server.refused) == 120
        refused += len(server.refused)
    target("throughput with settling over without", took[0] / took[1], at_least=2)
    target("the count of 429s in the batches", refused, at_most=0)


def queues():
    print("\njoining a queue and leaving it")

    async def seconds_among(waiters, kinds, by_tenant):
        parent = RateLimiter(1, 3600)
        limiter = RateLimiter(within=parent) if by_tenant else parent
        parent.request()

        async def wait(number):
            key, priority = (number % kinds, 0) if by_tenant else (None, number % kinds)
            async with limiter.permit(key, priority=priority):
                pass

        async def join(numbers):
            tasks = [asyncio.create_task(wait(number)) for number in numbers]
            await asyncio.sleep(0)
            return tasks

        async def leave(tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

        staying, samples = await join(range(waiters)), []
        gc.collect()
        gc.disable()  # A full collection walks every live task, whatever it waits for.
        for first in range(0, 10_000, 50):
            began = time.perf_counter()
            visitors = await join(range(7 * first, 7 * (first + 50), 7))
            joined = time.perf_counter()
            await leave(visitors)
            samples.append((joined - began, time.perf_counter() - joined))
        gc.enable()
        await leave(staying)
        return [median(each) / 50 for each in zip(*samples, strict=True)]

    for kind in ("tenants", "priorities"):
        sizes = ((100, 10), (100_000, 10_000))
        rounds = [
            [asyncio.run(seconds_among(*size, kind == "tenants")) for size in sizes]
            for _ in range(3)
        ]
        for at, step in enumerate(("joining", "leaving")):
            ratio = median(many[at] / few[at] for few, many in rounds)
            target(f"{step} among 100,000 over 10,000 {kind}, over among 100,", ratio, at_most=2)
