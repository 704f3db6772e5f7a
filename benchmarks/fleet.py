"""Shared stores behind a slow link, and under many callers, keys and processes."""

import asyncio
import contextlib
import tempfile
import threading
import time
import uuid
from functools import partial
from statistics import median

import limits
import limits.aio.storage
import limits.aio.strategies

from calls import HOUR
from distant import round_trips_of_a_batch
from relay import Relay
from servers import PostgresServer, RedisServer
from stores import maker
from support import ROOT, processes, until
from throttle import rate_limited
from timing import target

PLENTY = 10**6  # a second
MODES = ("raise", "block")
ROUNDS = 3
TASKS_BY_DELAY = {0: (100, 1000), 2: (100, 200, 1000), 10: (100, 200), 20: (100, 1000)}  # ms

RELAY = """
import sys
sys.path.append(sys.argv[1])
from relay import Relay

input("ready\\n")
with Relay(int(sys.argv[2]), float(sys.argv[3])) as relay:
    input(f"{relay.port}\\n")
"""
HAMMER = """
import sys, time
from throttle import RateLimiter, StoreUnavailable

limiter, calls, errors = RateLimiter(10**9, 3600, name="all", store=sys.argv[1]), 0, 0
input("ready\\n")
deadline = time.monotonic() + 3
while time.monotonic() < deadline:
    try:
        calls += limiter.allow("key")
    except StoreUnavailable:
        errors += 1
print(calls, errors)
"""


@contextlib.contextmanager
def delayed(server, milliseconds):
    """Yield a URL that is a round trip away. The relay has a process of its own."""
    with processes(RELAY, (ROOT / "tests", server.port, milliseconds / 1000)) as (relay,):
        yield f"redis://127.0.0.1:{int(relay.stdout.readline())}/0"


async def calls_a_second(call, tasks):
    """Have `tasks` call over and over, and count once they are all under way."""
    count, is_over = 0, False

    async def caller():
        nonlocal count
        while not is_over:
            await call()
            count += 1

    callers = asyncio.gather(*(caller() for _ in range(tasks)))
    while count < 3 * tasks and not callers.done():
        await asyncio.sleep(0.05)
    before, began = count, time.perf_counter()
    await asyncio.sleep(0.8)
    rate, is_over = (count - before) / (time.perf_counter() - began), True
    await callers
    return rate


async def ours(url, tasks, mode):
    @rate_limited(limiter=maker(url)(PLENTY, 1), mode=mode)
    async def call():
        pass

    return await calls_a_second(call, tasks)


async def theirs(url, tasks):
    options = {"implementation": "redispy", "max_connections": 2 * tasks}
    storage = limits.aio.storage.RedisStorage(f"async+{url}", **options)
    window = limits.aio.strategies.MovingWindowRateLimiter(storage)
    hit = partial(window.hit, limits.RateLimitItemPerSecond(PLENTY), uuid.uuid4().hex)
    await hit()
    return await calls_a_second(hit, tasks)


def compare(url, tasks):
    peer = asyncio.run(theirs(url, tasks))
    rates = [asyncio.run(ours(url, tasks, mode)) for mode in MODES]
    return [*(rate / peer for rate in rates), min(rates)]


def blocking_threads(url, count):
    calls, deadline = [], time.monotonic() + 2
    call = rate_limited(limiter=maker(url)(PLENTY, 1), mode="block")(calls.append)

    def caller():
        while time.monotonic() < deadline:
            call(None)

    threads = [threading.Thread(target=caller) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(calls) / 2


def network():
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        for milliseconds, counts in TASKS_BY_DELAY.items():
            print(f"\nRedis behind a relay that adds {milliseconds} ms")
            with delayed(server, milliseconds) as url:
                for tasks in counts:
                    rounds = [compare(url, tasks) for _ in range(ROUNDS)]
                    *ratios, rate = map(median, zip(*rounds, strict=True))
                    title = f"{tasks} tasks, {milliseconds} ms,"
                    # There, both are held to one call for each task and round trip.
                    is_at_ceiling = (tasks, milliseconds) == (100, 20)
                    for mode, ratio in zip(MODES, ratios, strict=True):
                        bound = 1 if is_at_ceiling else 1.5
                        target(f"{title} mode={mode!r}, over limits,", ratio, at_least=bound)
                    if is_at_ceiling:
                        share = rate / (tasks / (milliseconds / 1000))
                        target(f"{title} % of the ceiling", 100 * share, at_least=85)
                if milliseconds == 20:
                    ratio = blocking_threads(url, 50) / blocking_threads(url, 1)
                    target("calls in a round trip from 50 blocking threads", ratio, at_least=30)


def distant_postgres():
    print("\nPostgreSQL behind a relay that adds 15 ms, with calls running on each of 250 keys")

    async def measure(url, running):
        limiter, keys = maker(url)(100, 60, max_in_flight=running), range(250)
        started, release = [], asyncio.Event()

        async def call(key):
            async with limiter.permit(key):
                started.append(key)
                await release.wait()

        began = time.perf_counter()
        calls = asyncio.gather(*(call(key) for key in [*keys] * running))
        await until(lambda: len(started) == len(keys) * running, timeout=120)
        release.set()
        await calls
        return (time.perf_counter() - began) / len(started)

    with PostgresServer() as server, Relay(server.port, 0.015) as relay:
        url = server.url_at(relay.port)
        rounds = [[asyncio.run(measure(url, count)) for count in (10, 6)] for _ in range(ROUNDS)]
        ratio = median(ten / six for ten, six in rounds)
        target("the time for each call with ten running, over six,", ratio, at_most=2)
        trips = round_trips_of_a_batch(server, relay)
        target("the count of round trips for a batch", trips, at_most=6)


def waiting_keys():
    print("\nan unrelated call while 3,000 keys each wait an hour")

    async def measure(store):
        limiter = maker(store)(1, HOUR)

        async def wait(key):
            for _ in range(2):
                async with limiter.permit(key):
                    pass

        async def unrelated():
            times = []
            for _ in range(200):
                began = time.perf_counter()
                await limiter.request_async(uuid.uuid4().hex)
                times.append(time.perf_counter() - began)
                await asyncio.sleep(0.005)
            return median(times)

        idle = await unrelated()
        waiters = [asyncio.create_task(wait(key)) for key in range(3000)]
        await asyncio.sleep(5)
        cpu = time.process_time()
        await asyncio.sleep(10)
        share, busy = (time.process_time() - cpu) / 10, await unrelated()
        assert not any(waiter.done() for waiter in waiters)
        return busy / idle, share

    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        for name, store in {"SQLite": f"sqlite:///{folder}/keys.db", "Redis": server.url}.items():
            ratio, share = asyncio.run(measure(store))
            target(f"{name}: its time over the idle time", ratio, at_most=2)
            target(f"{name}: the waiters' % of a core", 100 * share, at_most=5)


def hammer(count):
    """Return the calls that `count` processes made, and their errors."""
    with (
        tempfile.TemporaryDirectory() as folder,
        processes(HAMMER, *[[f"sqlite:///{folder}/busy.db"]] * count) as fleet,
    ):
        counts = [map(int, each.stdout.readline().split()) for each in fleet]
    return [*map(sum, zip(*counts, strict=True))]


def sqlite_processes():
    print("\nprocesses that call without a break, on one SQLite file")
    rounds = [(*hammer(4), *hammer(32)) for _ in range(ROUNDS)]
    ratio = median(many / few for few, _, many, _ in rounds)
    target("the calls of 32 processes over those of 4", ratio, at_least=0.5)
    target("the count of errors with 32 processes", sum(each[3] for each in rounds), at_most=0)
