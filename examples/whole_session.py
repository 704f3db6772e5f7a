"""Limiting all that a requests or httpx session sends, with a learned quota for each host."""

import httpx
import requests

from local_vendor import Vendor
from throttle import RateLimiter
from throttle.clients.httpx import attach as attach_httpx
from throttle.clients.requests import attach as attach_requests

# Each would make a limiter of its own. These two call the same hosts, so they share one.
hosts = RateLimiter(learn=True)

if __name__ == "__main__":
    with (
        Vendor(5, 0.5) as first,
        Vendor(5, 0.5) as second,
        attach_requests(requests.Session(), hosts) as session,
        attach_httpx(httpx.Client(), hosts) as client,
    ):
        for _ in range(4):
            for vendor in (first, second):
                session.get(vendor.url)
                client.get(vendor.url)
    for vendor in (first, second):
        print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
