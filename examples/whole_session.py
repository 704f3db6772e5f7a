"""Limiting all that a requests or httpx session sends, with a learned quota for each host."""

import httpx
import requests

from local_vendor import Vendor
from throttle import RateLimiter
from throttle.clients.httpx import Transport
from throttle.clients.requests import Adapter

# Each would make a limiter of its own. These two call the same hosts, so they share one.
hosts = RateLimiter(learn=True)

if __name__ == "__main__":
    with (
        Vendor(5, 0.5) as first,
        Vendor(5, 0.5) as second,
        requests.Session() as session,
        httpx.Client(transport=Transport(hosts)) as client,
    ):
        session.mount("http://", Adapter(hosts))
        session.mount("https://", Adapter(hosts))
        for _ in range(4):
            for vendor in (first, second):
                session.get(vendor.url)
                client.get(vendor.url)
    for vendor in (first, second):
        print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
