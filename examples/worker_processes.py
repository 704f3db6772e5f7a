"""Worker processes on one quota.

It uses a SQLite file, or the store whose URL is its argument, such as redis://localhost:6379/0
or postgresql://localhost/app.
"""

import multiprocessing
import os
import sys
import tempfile
from urllib.request import urlopen

from local_vendor import Vendor
from throttle import rate_limited


def work(store, url):
    @rate_limited(20, 1, mode="block", hold=2, name="example-workers", store=store)
    def fetch():
        with urlopen(url) as response:
            return response.read()

    for _ in range(10):
        fetch()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Vendor(20, 1) as vendor:
        store = sys.argv[1] if sys.argv[1:] else "sqlite:///" + os.path.join(folder, "limits.db")
        with multiprocessing.get_context("spawn").Pool(4) as pool:
            pool.starmap(work, [(store, vendor.url)] * 4)
    print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
