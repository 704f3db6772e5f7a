import asyncio
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
from freezegun import freeze_time
from redis.backoff import NoBackoff
from redis.retry import Retry

from relay import Relay
from servers import RedisServer, redis_cluster
from support import Boom, passes, passes_async, wait_until
from throttle import RateLimiter, Rule, StoreUnavailable
from throttle.stores import RedisStore

DAY = 86_400


def test_one_script_call_for_each_decision(own_redis):
    limiter = RateLimiter(rules=[Rule(2, 60), Rule(9, 600)], name="api", store=own_redis.url)
    limiter.allow("k")
    own_redis.client.config_resetstat()
    assert [limiter.allow("k") for _ in range(3)] == [True, False, False]
    assert own_redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 3


def test_the_servers_clock_decides(redis_server, name):
    admitted = 0
    for host_time in ("2030-01-01 12:00", "2030-01-01 13:00"):
        with freeze_time(host_time):
            limiter = RateLimiter(5, 60, name=name, store=redis_server.url)
            admitted += sum(limiter.allow("k") for _ in range(10))
    assert admitted == 5


def test_a_wait_takes_real_time_even_when_frozen(redis_server, name):
    limiter = RateLimiter(1, 0.05, name=name, store=redis_server.url.replace("redis", "valkey"))
    with freeze_time("2030-01-01"):
        assert passes(limiter)
        assert passes(limiter, max_wait=1)


def test_a_keys_ttl_covers_all_that_counts(own_redis, clock):
    def ttl_after(action, **options):
        own_redis.client.flushall()
        store = RedisStore(own_redis.url, prefix="app:limits")
        action(RateLimiter(10, 60, algorithm="token_bucket", name="a b", store=store, **options))
        (key,) = own_redis.client.keys()
        assert key.startswith(b"app:limits:v1:a%20b:{")
        assert b"hunter2" not in key + own_redis.client.dump(key)
        return own_redis.client.pttl(key) / 1000

    def overrun(limiter):
        with limiter.permit("hunter2") as permit:
            permit.settle(100)

    def fail(limiter):
        with pytest.raises(Boom), limiter.permit("hunter2", hold=500):
            raise Boom

    def spend(limiter):
        limiter.request("hunter2", cost=10)

    assert 55 < ttl_after(spend) < 61
    assert 595 < ttl_after(overrun) < 601
    assert 505 < ttl_after(fail) < 561
    assert 895 < ttl_after(lambda limiter: limiter.pause("hunter2", 900)) < 901
    assert DAY + 55 < ttl_after(spend, clock=clock) < DAY + 61


def test_queries_store_nothing_and_old_pages_are_deleted(own_redis, clock):
    limiter = RateLimiter(200, 1, name="api", store=own_redis.url, clock=clock)
    assert (limiter.remaining_requests(), own_redis.client.keys()) == (200, [])
    for _ in range(1000):
        clock.advance(0.01)
        assert limiter.request()
    (key,) = own_redis.client.keys()
    assert 2 < own_redis.client.hlen(key) < 10
    clock.advance(1)
    assert limiter.request()
    assert own_redis.client.hlen(key) == 1


@pytest.mark.parametrize("through", ["url", "client"])
def test_a_script_flush_or_a_restart_between_two_calls(own_redis, through):
    target = own_redis.url if through == "url" else own_redis.client
    limiter = RateLimiter(5, 3600, name="api", store=RedisStore(target))
    assert limiter.request()
    own_redis.client.script_flush()
    assert limiter.request()
    own_redis.client.save()
    own_redis.kill()
    own_redis.start()
    assert limiter.request()
    assert limiter.remaining_requests() == 2


def test_a_lost_reply_is_an_error_charged_once_whose_slot_is_freed(redis_server, name):
    with Relay(redis_server.port) as proxy:
        url = f"redis://127.0.0.1:{proxy.port}"
        limiter = RateLimiter(5, 3600, max_in_flight=1, name=name, store=url)
        assert passes(limiter)
        proxy.drops = 1
        with pytest.raises(StoreUnavailable):
            passes(limiter)
        assert passes(limiter, mode="raise")
        assert limiter.remaining_requests() == 2


@pytest.mark.parametrize("decode_responses", [False, True])
def test_a_client_that_retries_charges_once(redis_server, name, decode_responses):
    options = {"retry": Retry(NoBackoff(), 5), "decode_responses": decode_responses}
    with (
        Relay(redis_server.port) as proxy,
        redis.Redis("127.0.0.1", proxy.port, **options) as client,
    ):
        limiter = RateLimiter(10, 3600, name=name, store=RedisStore(client))
        assert limiter.request()
        proxy.drops = 3
        with limiter.permit(cost=9) as permit:
            assert (proxy.drops, limiter.remaining_requests()) == (0, 0)
            proxy.drops = 3
            permit.settle(7)
        assert (proxy.drops, limiter.remaining_requests()) == (0, 2)
        assert all(client.ttl(key) > 0 for key in client.keys(f"*{name}*"))
        limiter.reset_all()
        assert limiter.remaining_requests() == 10


def test_a_users_small_pool_is_waited_for(redis_server, name):
    with redis.Redis("127.0.0.1", redis_server.port, max_connections=2) as client:
        store = RedisStore(client, timeout=5)
        limiter = RateLimiter(50, 3600, name=name, store=store, on_store_error="allow")
        with ThreadPoolExecutor(30) as pool:
            assert sum(pool.map(limiter.allow, ["k"] * 300)) == 50


def test_connections_close_with_their_limiter(own_redis):
    limiter = RateLimiter(50, 3600, name="api", store=own_redis.url)

    async def burst(limiter):
        await asyncio.gather(*(limiter.request_async() for _ in range(99)))

    for _ in range(2):
        asyncio.run(burst(limiter))
    assert 1 < len(own_redis.client.client_list()) <= 17
    del limiter
    wait_until(lambda: (gc.collect(), len(own_redis.client.client_list()))[1] == 1)


@pytest.mark.parametrize("through", ["url", "client"])
def test_a_hung_server_times_out(own_redis, through):
    target = own_redis.url if through == "url" else own_redis.client
    limiter = RateLimiter(5, 3600, name="api", store=RedisStore(target, timeout=0.3))
    assert limiter.request("before")
    with own_redis.hung(), pytest.raises(StoreUnavailable) as error:
        limiter.request("during")
    assert isinstance(error.value.__cause__, redis.TimeoutError)
    assert limiter.remaining_requests("before") == 4


def test_a_full_server_or_a_foreign_value(own_redis):
    limiter = RateLimiter(5, 3600, name="api", store=own_redis.url)
    assert limiter.request()
    own_redis.client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        limiter.request()
    own_redis.client.config_set("maxmemory", 0)
    assert limiter.remaining_requests() == 4
    own_redis.client.set(*own_redis.client.keys(), "junk")
    with pytest.raises(StoreUnavailable, match="WRONGTYPE"):
        limiter.request()


def test_passwords_work_and_are_never_shown(tmp_path, caplog):
    with RedisServer(tmp_path, password="hunter2") as server:
        right, wrong = (
            RateLimiter(1, 60, name="api", store=f"redis://:{password}@127.0.0.1:{server.port}")
            for password in ("hunter2", "hunter22")
        )
        assert right.request()
        with pytest.raises(StoreUnavailable, match="Authentication") as error:
            wrong.request()
    assert "hunter2" not in f"{right!r} {error.value} {caplog.text}"


def test_clients_that_cannot_serve(redis_server):
    with pytest.raises(TypeError, match=r"use a URL or a sync redis\.Redis"):
        RedisStore(redis.asyncio.Redis(host="127.0.0.1", port=redis_server.port))
    with pytest.raises(TypeError, match="give the RedisStore a URL"):
        pickle.dumps(RedisStore(redis_server.client))


def test_a_three_node_cluster(tmp_path):
    with redis_cluster(tmp_path) as nodes:
        url = f"redis+cluster://127.0.0.1:{nodes[0].port}"
        limiter = RateLimiter(2, 3600, max_in_flight=1, name="{api}", store=url)
        keys = ["", "}", "{}", *range(40)]
        assert all(passes(limiter, key, hold=1) for key in keys)
        for node in nodes:
            assert node.client.dbsize() > 0
            node.client.script_flush()
        assert all(asyncio.run(passes_async(limiter, key)) for key in keys)
        assert not any(map(limiter.allow, keys))
        limiter.reset_all()
        assert all(map(limiter.allow, keys))


def test_one_spoilt_key_leaves_the_others_working(own_redis):
    limiter = RateLimiter(5, 3600, max_in_flight=1, name="api", store=own_redis.url)
    assert passes(limiter, "spoilt")
    own_redis.client.set(*own_redis.client.keys(), "junk")
    with pytest.raises(StoreUnavailable):
        passes(limiter, "spoilt")
    assert passes(limiter, "sound")
