"""What a decision costs on SQLite and on Redis."""

import shutil
import tempfile
import uuid
from functools import partial

import limits
import redis
from pyrate_limiter import limiter_factory

from calls import HOUR, scaling_of
from servers import RedisServer
from throttle import RateLimiter
from throttle.stores import RedisStore
from timing import race, repeating, show, target

COUNT = 1000


def maker(store):
    return lambda *rule, **options: RateLimiter(
        *rule, name=uuid.uuid4().hex, store=store, **options
    )


def round_of(decide, calls=500):
    key = uuid.uuid4().hex
    decide(key)
    return repeating(decide, [key] * calls)


def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        make = maker(f"sqlite:///{folder}/ours.db")
        ours = make(COUNT, HOUR)

        def pyrate():
            path = f"{folder}/{uuid.uuid4().hex}.db"
            limiter = limiter_factory.create_sqlite_limiter(
                COUNT, HOUR * 1000, path, use_file_lock=True
            )
            return round_of(limiter.try_acquire, 200)

        peer = "pyrate-limiter with its file lock"
        times = race({"throttle": lambda: round_of(ours.allow, 200), peer: pyrate}, rounds=15)
        show("SQLite, admitted", times, "throttle")
        target("SQLite's speed over pyrate-limiter", times[peer] / times["throttle"], at_least=3)
        scaling_of(make, 100_000, calls=500, rounds=21, at_most=2)


def redis_():
    if not (shutil.which("redis-server") or shutil.which("valkey-server")):
        print("\nRedis was not measured: put redis-server or valkey-server on PATH")
        return
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        client, make = redis.Redis.from_url(server.url), maker(server.url)
        trivial = partial(client.evalsha, client.script_load("return 1"), 1)
        moving = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(server.url))
        deciders = {
            "throttle": make(COUNT, HOUR).allow,
            "a trivial EVALSHA": trivial,
            "limits, moving window": partial(moving.hit, limits.RateLimitItemPerHour(COUNT)),
            "throttle, through a client of your own": maker(RedisStore(client))(COUNT, HOUR).allow,
        }
        times = race({name: partial(round_of, each) for name, each in deciders.items()}, rounds=41)
        show("Redis on loopback, admitted", times, "throttle")
        ours, trivial_time, limits_time, _ = times.values()
        target("Redis's speed over a trivial EVALSHA", trivial_time / ours, at_least=0.8)
        target("Redis's speed over limits", limits_time / ours, at_least=1)
        scaling_of(make, 100_000, calls=500, rounds=21, at_most=2)
