"""Three keys of different sizes, through the openai SDK."""

import asyncio
from itertools import cycle

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from local_vendor import Vendor
from throttle import RateLimiter, Rule
from throttle.clients.httpx2 import attach
from timing import target

WINDOW = 3  # seconds
SIZES = {"sk-a": 10, "sk-b": 10, "sk-c": 40}
PROMPTS, CALLERS = 600, 50


def sdk_for(vendor, api_key, limiter):
    client = attach(DefaultAsyncHttpxClient(), limiter)
    return AsyncOpenAI(base_url=vendor.url, api_key=api_key, http_client=client, max_retries=0)


async def complete_all(sdks):
    jobs = zip(range(PROMPTS), cycle(sdks))

    async def caller():
        for _, sdk in jobs:
            await sdk.chat.completions.create(model="m", messages=[])

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    for sdk in sdks:
        await sdk.close()


def pool():
    print(f"\n{PROMPTS} completions over keys that allow 10, 10 and 40 in {WINDOW} s")
    configured = RateLimiter(rules_of=lambda key: Rule(SIZES[key], WINDOW), pool=SIZES)
    contenders = {
        "a pool that learns": {"pooled": RateLimiter(learn=True, pool=SIZES)},
        "a configured pool": {"pooled": configured},
        "the keys in turn": {key: RateLimiter(learn=True) for key in SIZES},
    }
    quota = sum(SIZES.values())
    for name, limiters in contenders.items():
        with Vendor(0, WINDOW) as vendor:
            vendor.limits_by_key = {f"Bearer {key}": size for key, size in SIZES.items()}
            asyncio.run(complete_all([sdk_for(vendor, *each) for each in limiters.items()]))
        # The first window's calls need no time, so the rest had from its end to the last.
        took = vendor.served[-1] - vendor.served[quota - 1]
        used = 100 * (PROMPTS - quota) / (quota * took / WINDOW)
        print(f"  {name}: {used:.0f}% of the quota used, {len(vendor.refused)} refused")
        if "pool" in name:
            target(f"the % of the quota that {name} uses", used, at_least=95)
