"""Throttling all that a requests or httpx session sends, with a quota for each host."""

from urllib.parse import urlsplit

import httpx
import requests

from local_vendor import Vendor
from throttle import rate_limited
from throttle.http import retry_after


def host_of(request):
    return urlsplit(str(request.url)).netloc


per_host = rate_limited(
    5, 0.5, key=host_of, name="hosts", mode="block", hold=2, pause_on=retry_after
)


class ThrottledAdapter(requests.adapters.HTTPAdapter):
    # This runs for each redirect, but not for urllib3's retries: leave max_retries at 0.
    @per_host
    def send(self, request, *args, **kwargs):
        return super().send(request, *args, **kwargs)


class ThrottledTransport(httpx.HTTPTransport):
    # With transport=, httpx ignores proxy variables: pass proxy= to the transport if you need one.
    @per_host
    def handle_request(self, request):
        return super().handle_request(request)


if __name__ == "__main__":
    with (
        Vendor(5, 0.5) as first,
        Vendor(5, 0.5) as second,
        requests.Session() as session,
        httpx.Client(transport=ThrottledTransport()) as client,
    ):
        session.mount("http://", ThrottledAdapter())
        session.mount("https://", ThrottledAdapter())
        for _ in range(4):
            for vendor in (first, second):
                session.get(vendor.url)
                client.get(vendor.url)
    for vendor in (first, second):
        print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
