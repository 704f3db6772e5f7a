"""A client class whose sync and async methods learn one quota for each API key."""

import asyncio

import httpx

from local_vendor import Vendor
from throttle import rate_limited

vendor_limit = rate_limited(learn=True, name="vendor", key="self.api_key", mode="block", retries=5)


class Client:
    def __init__(self, url, api_key):
        self.api_key = api_key
        options = {"base_url": url, "headers": {"Authorization": f"Bearer {api_key}"}}
        self.http, self.async_http = httpx.Client(**options), httpx.AsyncClient(**options)

    @vendor_limit
    def get(self, path):
        return self.http.get(path)  # The limiter learns from the response, so return it whole.

    @vendor_limit
    async def aget(self, path):
        return await self.async_http.get(path)

    async def close(self):
        self.http.close()
        await self.async_http.aclose()


async def main(url):
    client = Client(url, "key-1")
    await asyncio.gather(
        *(asyncio.to_thread(client.get, f"/users/{n}") for n in range(15)),
        *(client.aget(f"/orders/{n}") for n in range(15)),
    )
    await client.close()


if __name__ == "__main__":
    with Vendor(20, 1, cold_start=0.15) as vendor:
        asyncio.run(main(vendor.url))
    print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
