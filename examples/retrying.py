"""Retrying a 429 with tenacity under a configured limit. A learning one has `retries=`."""

import httpx
from tenacity import retry, retry_if_exception, stop_after_attempt

from local_vendor import Vendor
from throttle import rate_limited
from throttle.http import retry_after


# The retry goes outside, so that each attempt is counted. It needs no wait of its own, because
# the next attempt blocks until the server's Retry-After has passed.
@retry(
    retry=retry_if_exception(lambda error: retry_after(error) is not None),
    stop=stop_after_attempt(3),
)
@rate_limited(5, 1, mode="block", hold=2, pause_on=retry_after)
def fetch(url):
    return httpx.get(url).raise_for_status().json()


if __name__ == "__main__":
    with Vendor(5, 1) as vendor:
        for _ in range(5):
            vendor.admit(api_key=None, tokens=0)  # the other user of the quota
        print(fetch(f"{vendor.url}/report"))
