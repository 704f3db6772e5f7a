"""Tenants with plans in a database, who share one vendor between interactive and batch work."""

import asyncio
import sqlite3

import httpx

from local_vendor import Vendor
from throttle import RateLimiter, RateLimitExceeded, Rule, rate_limited

BATCH, INTERACTIVE = 0, 1

database = sqlite3.connect(":memory:")
database.executescript("""
    CREATE TABLE plans (tenant TEXT PRIMARY KEY, pace TEXT, daily INTEGER, zone TEXT);
    INSERT INTO plans VALUES
        ('large', '50/second', 10000, 'America/New_York'),
        ('small', '10/second', 1000, 'Europe/Berlin'),
        ('free', '1/second', 1, 'UTC');
""")


def plan_of(tenant):
    query = "SELECT pace, daily, zone FROM plans WHERE tenant = ?"
    pace, daily, zone = database.execute(query, [tenant]).fetchone()
    return [pace, Rule(daily, "day", zone=zone)]


# A call pays its tenant and the vendor, or neither. Give both a store= to share them in a fleet.
vendor_quota = RateLimiter(learn=True, max_in_flight=4, name="vendor")
tenants = RateLimiter(rules_of=plan_of, within=vendor_quota, name="tenants")
sent = []


@rate_limited(
    limiter=tenants, key="tenant", priority="urgency", mode="block", max_wait=30, retries=5
)
async def translate(client, tenant, urgency):
    sent.append(tenant)
    return await client.get("/translate")


async def main(url):
    async with httpx.AsyncClient(base_url=url) as client:
        batches = [translate(client, tenant, BATCH) for tenant in ["large"] * 40 + ["small"] * 3]
        vendor_quota.pause(20)  # so that all of them are waiting before any goes
        calls = asyncio.gather(*batches, translate(client, "free", INTERACTIVE))
        await asyncio.sleep(0)
        vendor_quota.resume()
        await calls
        print("the interactive call went ahead of the batches:", "free" in sent[:5])
        print("the small batch was not held up by the large one:", sent[:12].count("small") == 3)
        try:
            await translate(client, "free", INTERACTIVE)
        except RateLimitExceeded as refused:
            print(f"the free plan is out of calls for today, by the limiter {refused.name!r}")


if __name__ == "__main__":
    with Vendor(30, 1) as vendor:
        asyncio.run(main(vendor.url))
    print(f"served {len(vendor.served)}, refused {len(vendor.refused)}")
    database.close()
