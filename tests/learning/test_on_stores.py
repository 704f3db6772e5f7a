"""What is learned, as the stores keep and share it."""

import random

import pytest

from support import run_python
from throttle import Feedback, Quota, RateLimiter


def learner(store, name, *rule, **options):
    return RateLimiter(*rule, learn=lambda said: said, name=name, store=store, **options)


def hear(limiter, said):
    with limiter.permit() as permit:
        permit.observe(said)


@pytest.mark.parametrize("junk", ["", "junk", "[1,{}]", '[0,{"0":[]}]'])
def test_a_state_that_cannot_be_read_is_dropped_and_all_else_holds(own_redis, clock, junk):
    limiter = learner(own_redis.url, "api", 5, 3600, clock=clock)
    hear(limiter, Feedback(quotas=[Quota(3, 60, limit=100)]))
    limiter.status()  # It follows the publishing.
    (key,) = own_redis.accounts()
    spoil = """
        local values = {cmsgpack.unpack(redis.call('HGET', KEYS[1], KEYS[2]))}
        local function walk(t)
            local found = 0
            for k, v in pairs(t) do
                if type(v) == 'table' then found = found + walk(v)
                elseif type(v) == 'string' and v:find('^%[%d+,{') then
                    t[k], found = ARGV[1], found + 1
                end
            end
            return found
        end
        local found = walk(values)
        if found > 0 then redis.call('HSET', KEYS[1], KEYS[2], cmsgpack.pack(unpack(values))) end
        return found
    """
    fields = [each for each in own_redis.client.hkeys(key) if each.startswith((b"scope", b"acc"))]
    assert sum(own_redis.client.eval(spoil, 2, key, field, junk) for field in fields) == 1
    assert [limiter.allow(None) for _ in range(4)] == [True, True, True, False]
    clock.advance(60)
    hear(limiter, Feedback(quotas=[Quota(99, 60, limit=100)]))
    assert limiter.request().rule.max_requests == 5


@pytest.mark.slow
def test_a_learned_key_stays_small_however_long_it_is_used(tmp_path, clock):
    limiter, dice = learner(f"sqlite:///{tmp_path}/a.db", "api", clock=clock), random.Random(0)
    for _ in range(1500):
        clock.advance(dice.expovariate(5))
        quotas = [Quota(dice.randrange(50, 99), 10, limit=100, unit=unit) for unit in ("a", "b")]
        hear(limiter, Feedback(dice.random() < 0.01, quotas=quotas))
    size = """
        import sqlite3, sys
        query = "SELECT sum(length(state)) FROM throttle "
        query += "UNION SELECT sum(length(data)) FROM throttle_parts"
        print(sum(size or 0 for (size,) in sqlite3.connect(sys.argv[1]).execute(query).fetchall()))
    """
    assert 500 < int(run_python(size, tmp_path / "a.db")) < 8192


def test_a_process_that_dies_before_it_publishes_stalls_nobody(redis_server, name):
    script = """
        import os, sys
        from throttle import Feedback, Quota, RateLimiter
        from throttle._learning import replay
        limiter = RateLimiter(learn=lambda said: said, name=sys.argv[1], store=sys.argv[2])
        with limiter.permit() as permit:
            replay.Learn = lambda *_, **__: os._exit(0)
            permit.observe(Feedback(quotas=[Quota(5, 600, limit=6)]))
        sys.exit(1)
    """
    run_python(script, name, redis_server.url)
    limiter = learner(redis_server.url, name)
    with limiter.permit(max_wait=2) as permit:
        permit.observe(Feedback())
    assert limiter.status().learned.quotas[0].remaining == 4
