"""Counting the round trips to a distant PostgreSQL."""

import asyncio
import contextlib
import uuid

from throttle import RateLimiter

KEYS = range(250)
WORDS = (b"BEGIN", b"COMMIT\0")


def round_trips_of_a_batch(server, relay):
    """Return the most in one transaction, over keys that each have a paged log and ten holds."""
    name = uuid.uuid4().hex
    near, far = (
        RateLimiter(1000, 3600, name=name, store=server.store(port, timeout=30))
        for port in (server.port, relay.port)
    )

    async def hold(stack, key):
        await stack.enter_async_context(near.permit(key, hold=600))

    async def measure():
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(10):
                await asyncio.gather(*(hold(stack, key) for key in KEYS))
            for _ in range(10):
                assert all(await asyncio.gather(*map(near.request_async, KEYS)))
            assert await far.request_async("to connect")
            relay.records = True
            assert all(await asyncio.gather(*map(far.request_async, KEYS)))

    asyncio.run(measure())
    counts = []
    for turns in relay.turns:
        begins, commits = ([n for n, each in enumerate(turns) if word in each] for word in WORDS)
        counts += [last - first + 1 for first, last in zip(begins, commits, strict=False)]
    return max(counts)
