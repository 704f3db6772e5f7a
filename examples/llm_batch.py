"""A batch through the openai SDK, within a budget of requests and one of tokens."""

import asyncio

from openai import AsyncOpenAI

from local_vendor import Vendor
from throttle import rate_limited
from throttle.http import retry_after

MAX_REPLY_TOKENS = 390


# A real vendor's limits are by the minute. These are by the second, to keep the example short.
@rate_limited(
    rules="50/second; 3,000 tokens/second",
    cost=lambda prompt: {"tokens": len(prompt) // 4 + MAX_REPLY_TOKENS},
    actual_cost=lambda reply: {"tokens": reply.usage.total_tokens},
    max_in_flight=8,
    mode="block",
    hold=30,
    pause_on=retry_after,
)
async def complete(client, prompt):
    return await client.chat.completions.create(
        model="stand-in",
        messages=[{"role": "user", "content": prompt}],
        max_completion_tokens=MAX_REPLY_TOKENS,
    )


async def main(url):
    # The SDK's own retries would be requests that the limiter never sees.
    async with AsyncOpenAI(base_url=url, api_key="stand-in", max_retries=0) as client:
        prompts = [f"Summarise chapter {number} in one line." for number in range(30)]
        return await asyncio.gather(*(complete(client, prompt) for prompt in prompts))


if __name__ == "__main__":
    with Vendor(50, 1, tokens=3000) as vendor:
        asyncio.run(main(vendor.url))
    print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
