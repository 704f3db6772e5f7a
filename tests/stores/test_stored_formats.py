"""Data that earlier releases stored must open, whole. The samples are never regenerated.

Format 1's were written by `fill`, at a clock of 1,000 s that it leaves at 1,100 s.
"""

import contextvars
import enum
import json
import shutil
import uuid

import pytest

from support import ROOT, Boom
from throttle import RateLimiter, Rule
from throttle.testing import FixedClock

SAMPLES = ROOT / "tests" / "samples"


class Plan(enum.Enum):
    PRO = "pro"


KEYS = ["alice", b"bytes", -7, None, uuid.UUID(int=1), Plan.PRO, ("é", (1, None))]
RULES = [
    Rule(100, 1000, burst=Rule(5, 2000, algorithm="fixed_window")),
    Rule(7, 300, algorithm="token_bucket", capacity=5000, unit="tokens"),
]


def limiter_on(store, clock):
    return RateLimiter(rules=RULES, max_in_flight=5, name="sample", store=store, clock=clock)


def fill(limiter, clock):
    for _ in range(100):
        assert limiter.request("long", cost={"tokens": 10})
        clock.advance(1)
    assert limiter.request("long", cost={"requests": 2, "tokens": 1})
    for count, key in enumerate(KEYS, 1):
        assert limiter.request(key, cost={"requests": count, "tokens": 0})
    limiter.pause("paused", 77)
    for hold, error in [(0, None), (20, None), (30, Boom)]:
        permit = limiter.permit("running", cost={"tokens": 400}, hold=hold)
        contextvars.Context().run(permit.__enter__)
        if error:
            permit.__exit__(error, None, None)


def answers(limiter, clock):
    seen = []
    for step in (0, 25, 10, 600, 300, 2000):
        clock.advance(step)
        for key in [*KEYS, "long", "paused", "running"]:
            seen.append(limiter.status(key))
            seen.append(limiter.retry_after(key, cost={"requests": 50, "tokens": 4500}))
            seen.append(limiter.request(key, cost={"tokens": 3}))
    return seen


@pytest.fixture
def sqlite_1(tmp_path):
    return f"sqlite:///{shutil.copy(SAMPLES / 'sqlite-1.db', tmp_path)}"


@pytest.fixture
def redis_1(own_redis):
    for key, fields in json.loads((SAMPLES / "redis-1.json").read_text()).items():
        own_redis.client.hset(key, mapping={name: bytes.fromhex(v) for name, v in fields.items()})
    return own_redis.url


@pytest.mark.parametrize("sample", ["sqlite_1", "redis_1"])
def test_a_sample_answers_like_data_written_today(sample, request, tmp_path):
    old_clock, new_clock = FixedClock(1100), FixedClock(1000)
    old = limiter_on(request.getfixturevalue(sample), old_clock)
    new = limiter_on(f"sqlite:///{tmp_path}/today.db", new_clock)
    fill(new, new_clock)
    assert [old.remaining_requests(key) for key in KEYS] == [104, 103, 102, 101, 100, 99, 98]
    assert (old.remaining_requests("long"), old.retry_after("long", cost=50)) == (3, 949)
    assert (old.status("running").in_flight, old.status("paused").paused_for) == (2, 77)
    assert answers(old, old_clock) == answers(new, new_clock)
