"""What calls cost beside earlier releases, each in a process of its own."""

import tempfile
import uuid
from operator import truediv
from statistics import median

import pytest

from servers import RedisServer
from support import ROOT, released_source, run_python
from timing import target

ROUNDS = 5

ONE_CALLER = """
import sys, timeit
from throttle import rate_limited

for hold in (0, 5):
    limited = rate_limited(10**6, 3600, hold=hold, name=f"{sys.argv[1]}{hold}", store=sys.argv[2])
    calls = 2000 if sys.argv[2] == "memory://" else 100
    print(min(timeit.repeat(limited(lambda: None), number=calls, repeat=9)))
"""
WAITING_TASKS = """
import asyncio, time
from throttle import rate_limited

@rate_limited(2500, 1, mode="block")
async def call():
    pass

async def main():
    await asyncio.gather(*(call() for _ in range(10_000)))

began = time.process_time()
asyncio.run(main())
print(time.process_time() - began)
"""


def ratios(version, script, arguments=tuple, rounds=ROUNDS):
    """Return each figure that `script` prints, over what it prints under an earlier release."""
    with tempfile.TemporaryDirectory() as folder:
        if not released_source(folder, version):
            pytest.skip("the git history is missing")

        def figures(cwd):
            return map(float, run_python(script, *arguments(), cwd=cwd).split())

        rows = [[*map(truediv, figures(ROOT), figures(folder))] for _ in range(rounds)]
    return [*map(median, zip(*rows, strict=True))]


def releases():
    print("\none sync caller, and 10,000 tasks that wait")
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        stores = {
            "memory": lambda: ("calls", "memory://"),
            "SQLite": lambda: ("calls", f"sqlite:///{folder}/{uuid.uuid4().hex}.db"),
            "Redis": lambda: (uuid.uuid4().hex, server.url),
        }
        for name, arguments in stores.items():
            bounds = {"0.2": 1} if name == "memory" else {"0.1": 1, "0.2": 1.03}
            for version, bound in bounds.items():
                plain, held = ratios(version, ONE_CALLER, arguments)
                target(f"{name}: a plain call over {version}'s", plain, at_most=bound)
                target(f"{name}: a call with a hold over {version}'s", held, at_most=bound)
    (cpu,) = ratios("0.1", WAITING_TASKS, rounds=3)
    target("the CPU of a waiting task over 0.1's", cpu, at_most=1.2)
