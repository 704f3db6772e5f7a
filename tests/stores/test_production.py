"""Distant servers, failovers, rights and wrong addresses."""

import asyncio
import time

import psycopg_pool
import pytest

from distant import round_trips_of_a_batch
from relay import Relay
from servers import RedisServer, redis_cluster
from support import (
    in_forked_child,
    remaining,
    until,
    wait_until,
)
from throttle import RateLimiter, StoreUnavailable, ThrottleError
from throttle.stores import PostgresStore, RedisStore, letters


@pytest.mark.slow
def test_a_batch_takes_few_round_trips_however_many_keys_and_timers(postgres_server):
    with Relay(postgres_server.port, 0.015) as relay:
        assert 2 <= round_trips_of_a_batch(postgres_server, relay) <= 6


@pytest.mark.slow
def test_a_busy_limiter_does_not_make_a_distant_store_look_down(postgres_server, name):
    async def main(busy, spent):
        release, started = asyncio.Event(), []

        async def call(key):
            async with busy.permit(key, hold=60):
                started.append(key)
                await release.wait()

        calls = asyncio.gather(*map(call, [*range(100)] * 10))
        asyncio.ensure_future(until(lambda: len(started) == 1000, 60)).add_done_callback(
            lambda _: release.set()
        )
        passed = 0
        while not calls.done():
            passed += bool(await spent.request_async())
        return passed

    with Relay(postgres_server.port, 0.015) as relay, postgres_server.store(relay.port) as store:
        busy = RateLimiter(100, 60, max_in_flight=10, name=name, store=store)
        spent = RateLimiter(1, 3600, name=f"{name}-spent", store=store, on_store_error="allow")
        assert spent.request()
        assert asyncio.run(main(busy, spent)) == 0


def test_after_a_failover_it_leaves_the_old_primary(own_redis, tmp_path, name):
    with RedisServer(tmp_path) as new, Relay(own_redis.port) as address:
        limiter = RateLimiter(99, 3600, name=name, store=own_redis.store(address.port))
        assert limiter.request()
        own_redis.client.replicaof("127.0.0.1", new.port)
        address.target = new.port
        assert all(limiter.request() for _ in range(5))
        assert len(new.accounts()) == 1


def test_a_pools_settings_hold_after_a_fork(postgres_server, name):
    schema = name.replace("-", "_")
    postgres_server.query(f"CREATE SCHEMA {schema}")

    def configure(connection):
        connection.execute(f"SET search_path = {schema}")
        connection.commit()

    options = {"configure": configure, "kwargs": dict, "min_size": 1, "open": True}
    with psycopg_pool.ConnectionPool(lambda: postgres_server.url, **options) as pool:
        limiter = RateLimiter(2, 3600, name=name, store=PostgresStore(pool))
        assert limiter.request()
        assert in_forked_child(lambda: [limiter.allow(None) for _ in range(2)] == [True, False])()
        assert not limiter.request()


def test_a_commit_whose_answer_is_lost_is_not_made_again(postgres_server, name):
    with Relay(postgres_server.port, mark=b"COMMIT\0") as relay:
        limiter = RateLimiter(10, 3600, name=name, store=postgres_server.store(relay.port))
        assert limiter.request()
        time.sleep(0.2)  # for the limiter's record to be written
        relay.drops = 1
        with pytest.raises(StoreUnavailable):
            limiter.request(cost=3)
        assert remaining(limiter) == [6]


def test_a_refund_that_the_store_may_have_forgotten_is_not_sent_again(own_redis, name, monkeypatch):
    with Relay(own_redis.port) as relay:
        limiter = RateLimiter(100, 3600, name=name, store=own_redis.store(relay.port, timeout=0.3))
        monkeypatch.setattr(letters, "MEMORY", 0)
        with limiter.permit(cost=50) as permit:
            relay.swallows = 10**6
            permit.settle(10)
            relay.swallows = 0
        time.sleep(1.5)  # for the outbox to try again
        assert remaining(limiter) == [50]


def test_an_order_whose_caller_is_cancelled_is_still_delivered(own_redis, name):
    async def main(limiter):
        ahead = [asyncio.ensure_future(limiter.request_async(n)) for n in range(5000)]
        pausing = asyncio.ensure_future(limiter.pause_async("key", 600))
        await asyncio.sleep(0)
        pausing.cancel()
        await asyncio.gather(*ahead)

    with Relay(own_redis.port, 0.05) as relay:
        limiter = RateLimiter(1, 60, name=name, store=own_redis.store(relay.port, timeout=10))
        asyncio.run(main(limiter))
        wait_until(lambda: limiter.status("key").paused_for > 500)


def test_a_cluster_behind_a_plain_url_is_named(tmp_path):
    with redis_cluster(tmp_path) as nodes:
        parent = RateLimiter(9, 1, name="parent", store=nodes[0].url)
        child = RateLimiter(9, 1, name="child", store=nodes[0].url, within=parent)
        with pytest.raises(ThrottleError, match=r"\+cluster"):
            child.request("key")


def test_fakeredis_is_named_and_so_is_what_to_use():
    fakeredis = pytest.importorskip("fakeredis")
    with pytest.raises(ThrottleError, match=r"fakeredis.*frozen_time.*memory://"):
        RateLimiter(1, 1, name="api", store=RedisStore(fakeredis.FakeRedis())).request()


@pytest.fixture
def least_store(shared_store, request):
    """The store, for a user who has only the rights that the manual lists."""
    if shared_store.startswith("redis"):
        server = request.getfixturevalue("own_redis")
        rights = "+evalsha +eval +time +hget +hset +hdel +pexpire +unlink +sadd +spop +scan"
        server.client.execute_command(f"ACL SETUSER least on >secret ~throttle:* {rights}")
        return server.url.replace("//", "//least:secret@")
    if shared_store.startswith("postgres"):
        server = request.getfixturevalue("postgres_server")
        assert RateLimiter(1, 1, name="makes the tables", store=server.url).status()
        server.query("CREATE ROLE least LOGIN")
        server.query("GRANT SELECT, INSERT, UPDATE, DELETE ON throttle, throttle_parts TO least")
        return server.url_at(server.port, "least")
    return shared_store


def test_no_more_rights_are_needed(least_store, name):
    limiter = RateLimiter(
        10, 3600, max_in_flight=2, learn=True, name=name, store=least_store, label=str
    )
    with limiter.permit("k", cost=3, hold=600) as permit:
        permit.settle(2)
        assert limiter.status("k").in_flight == 1
    limiter.pause("paused", 600)
    limiter.override("5/hour")
    assert (remaining(limiter, "k"), limiter.status("paused").paused_for > 500) == ([3, 8], True)
    limiter.reset_all()
    assert remaining(limiter, "k") == [5, 10]
