"""A host behind httpx, on a clock that skips every wait."""

import asyncio
import json
import math
import random
from collections import Counter, defaultdict

import httpx

from simulation import SkippingLoop
from throttle import RateLimiter
from throttle.clients.httpx import attach


class Host(httpx.AsyncBaseTransport):
    """`answer(request)` gives a status, and perhaps headers and a JSON body."""

    def __init__(self, answer, seed=0, store=None, name=None, **options):
        self.answer, self.dice, self.loop = answer, random.Random(seed), SkippingLoop()
        self.now = self.loop.time
        self.log, self.done, self.slowest = [], Counter(), defaultdict(float)
        self.limiter = RateLimiter(learn=True, clock=self.now, store=store, name=name)
        client = httpx.AsyncClient(base_url="http://host.test", transport=self)
        self.client = attach(client, self.limiter, **options)

    async def handle_async_request(self, request):
        await asyncio.sleep(self.dice.uniform(0.008, 0.035))
        status, headers, body = (*self.answer(request), None, None)[:3]
        self.log.append((self.now(), status))
        await asyncio.sleep(self.dice.uniform(0.008, 0.035) + 0.04 * (status == 200))
        headers = {name: str(value) for name, value in (headers or {}).items()}
        stream = httpx.ByteStream(json.dumps(body or {}).encode())
        return httpx.Response(
            status, headers=headers | {"content-type": "application/json"}, stream=stream
        )

    def counted(self, limit, dialect=None, cost=1, **more_headers):
        """Return the answer of a host that counts a request against `limit`."""
        now = self.now()
        fits = limit.standing(now)[0] + cost <= limit.size + 1e-9
        if fits:
            limit.spend(now, cost)
        used, reset = limit.standing(now)
        headers = dialect(limit, int(limit.size - used + 1e-9), reset, now) if dialect else {}
        if not fits:
            headers["Retry-After"] = math.ceil(limit.until_room(now, cost))
        return 200 if fits else 429, headers | more_headers

    async def call(self, label, path, body=None, token="one"):
        began, headers = self.now(), {"Authorization": token}
        reply = await self.client.request(
            "POST" if body else "GET", path, json=body, headers=headers
        )
        self.done[label if reply.is_success and "errors" not in reply.json() else "failed"] += 1
        self.slowest[label] = max(self.slowest[label], self.now() - began)

    def callers(self, count, call, pause=0.0):
        async def again_and_again():
            while True:
                await call()
                await asyncio.sleep(pause)

        return [again_and_again() for _ in range(count)]

    def run(self, jobs, seconds=None):
        async def main():
            tasks = [*map(asyncio.ensure_future, jobs)]
            await asyncio.wait(tasks, timeout=seconds, return_when="FIRST_EXCEPTION")
            for task in tasks:
                if not task.cancel():
                    task.result()
            await asyncio.wait(tasks)

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(main())

    def refused(self):
        return sum(status != 200 for _, status in self.log) / len(self.log)

    def rate(self, since, until):
        return sum(since <= at < until for at, _ in self.log) / (until - since)

    def learned(self):
        return self.limiter.status(("host.test", 80)).learned
