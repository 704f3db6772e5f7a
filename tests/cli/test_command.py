"""The `throttle` command, beside processes that it steers."""

import json
import subprocess
import sys
import uuid

import pytest

from servers import free_port, redis_cluster
from support import passes, processes, real_time, start_python, wait_until
from throttle import Feedback, Quota, RateLimiter
from throttle.cli import main


@pytest.fixture
def throttle(capsys):
    """Run the command, which must give `status`. Return its output, or its one line of error."""

    def run(store, *arguments, status=0):
        capsys.readouterr()
        assert main([*map(str, arguments), "--store", store]) == status
        out, error = capsys.readouterr()
        assert (out + error).replace("\n", "").isprintable()
        if status:
            assert (out, error.count("\n")) == ("", 1)
        return error if status else json.loads(out) if "--json" in arguments else out

    return run


WORKER = """
import asyncio, sys
from throttle import RateLimiter

limiter, done = RateLimiter("1/hour", name=sys.argv[1], store=sys.argv[2]), []

async def call(key):
    async with limiter.permit(key):
        done.append(key)

async def main():
    tasks = [asyncio.create_task(call("secret")) for _ in range(170)]
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(await limiter.request_async(line) if line.strip() else len(done), flush=True)

input("ready\\n")
asyncio.run(main())
"""


def steer_a_fleet(throttle, store, name):
    def ask(line=""):
        for worker in workers:
            print(line, file=worker.stdin, flush=True)
        return [worker.stdout.readline().strip() for worker in workers]

    def within_two_seconds(command, condition):
        throttle(store, command[0], name, *command[1:])
        wait_until(condition, timeout=2.5)  # with half a second for asking

    def new_key():
        return {each.partition("(")[0] for each in ask(uuid.uuid4().hex)}

    def status():
        return throttle(store, "status", name, "--json")

    assert RateLimiter("1/hour", name=name, store=store).allow("secret")
    with processes(WORKER, *[(name, store)] * 3) as workers:
        wait_until(lambda: status()["waiting"] == 510)
        (key,) = status()["keys"]
        assert (key["waiting"], key["reason"]) == (510, "the rule 1 requests per 3600 s")
        assert key["done_in"] == pytest.approx(510 * 3600, rel=0.01)
        assert RateLimiter("1/h", name=name, store=store).status("secret").waiting_everywhere == 510
        assert "secret" not in throttle(store, "status", name)

        within_two_seconds(["set", "21 per hour"], lambda: sum(map(int, ask())) == 20)
        within_two_seconds(
            ["pause", "10m", "--reason", "hold on"], lambda: new_key() == {"Rejected"}
        )
        wait_until(lambda: status()["keys"][0]["reason"] == "a pause: hold on")
        throttle(store, "set", name, "41/h")
        within_two_seconds(["resume"], lambda: sum(map(int, ask())) == 40)
        within_two_seconds(["unset"], lambda: new_key() == {"Allowed", "Rejected"})


@pytest.mark.slow
def test_orders_reach_three_processes_and_their_waiters(throttle, shared_store, name):
    steer_a_fleet(throttle, shared_store, name)


@pytest.mark.slow
def test_so_they_do_on_a_cluster(throttle, tmp_path, name):
    with redis_cluster(tmp_path) as nodes:
        steer_a_fleet(throttle, nodes[0].url.replace("redis:", "redis+cluster:"), name)


def test_a_later_process_obeys_from_its_first_call(throttle, shared_store, name):
    assert RateLimiter("9/h", name=name, store=shared_store).allow("first")
    throttle(
        shared_store, "set", name, "2", "per", "hour", "--for", "1 h 30 min", "--reason", "why"
    )
    (listed,) = [each for each in throttle(shared_store, "list", "--json") if each["name"] == name]
    assert listed["override"]["seconds_left"] == pytest.approx(5400, abs=30)
    code = """
        import sys, throttle
        limiter = throttle.RateLimiter("9/h", name=sys.argv[1], store=sys.argv[2])
        print(bool(limiter.request("first")), bool(limiter.request("first")))
    """
    with start_python(code, name, shared_store) as later:
        assert later.stdout.read() == "True False\n"


def test_in_an_outage_a_process_keeps_the_last_that_it_read(throttle, own_redis):
    limiter = RateLimiter("9/h", name="api", store=own_redis.url, on_store_error="local")
    assert limiter.allow("k")
    throttle(own_redis.url, "set", "api", "2/h")
    wait_until(lambda: limiter.remaining_requests("new") == 2)
    own_redis.kill()
    assert [limiter.allow("new") for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(("key", "text"), [("me", "me"), (7, "7"), (("a.test", 443), "A.test:443")])
def test_one_key_by_its_text_or_its_digest(throttle, shared_store, name, key, text):
    limiter = RateLimiter(
        rules_of=lambda _: "5/h", learn=lambda said: said, name=name, store=shared_store
    )
    with limiter.permit(key) as permit:
        permit.observe(Feedback(quotas=[Quota(7, 60, limit=8, name="\x1b[31m")]))
    (shown,) = throttle(shared_store, "status", name, "--key", text, "--json")["keys"]
    assert (shown["rules"][0]["remaining"], shown["learned"]["quotas"][0]["remaining"]) == (4, 7)
    throttle(shared_store, "pause", name, "90", "--key", shown["key"], "--reason", "audit")
    assert (limiter.request(key).reason, bool(limiter.request("other"))) == ("a pause: audit", True)
    assert "a pause: audit" in throttle(shared_store, "status", name)
    throttle(shared_store, "resume", name, "--key", text)
    assert "--yes" in throttle(shared_store, "reset", name, "--key", text, status=1)
    assert limiter.remaining_requests(key) == 4
    throttle(shared_store, "reset", name, "--key", text, "--yes")
    assert (limiter.remaining_requests(key), limiter.remaining_requests("other")) == (5, 4)
    assert "no key" in throttle(shared_store, "resume", name, "--key", "0123456789", status=1)


def test_a_dead_workers_slots_are_freed_by_hand(throttle, shared_store, name):
    code = """
        import os, sys, throttle
        limiter = throttle.RateLimiter(max_in_flight=1, name=sys.argv[1], store=sys.argv[2])
        limiter.permit().__enter__()
        os._exit(0)
    """
    start_python(code, name, shared_store).communicate()
    limiter = RateLimiter(max_in_flight=1, name=name, store=shared_store)
    throttle(shared_store, "reset", name, "--yes")
    assert limiter.status().in_flight == 1
    throttle(shared_store, "reset", name, "--slots", "--yes")
    assert passes(limiter, mode="raise")


@pytest.mark.slow
def test_among_many_keys_it_says_that_it_looked_at_some(throttle, shared_store, name):
    limiter = RateLimiter("9/h", name=name, store=shared_store)
    assert all(map(limiter.allow, range(520)))
    assert "Looked at only 500 keys" in throttle(shared_store, "status", name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pause", "\x1b]0;x", "1m"], "This store has: 'api'"),
        (["set", "nobody", "1/s"], "This store has: 'api'"),
        (["set", "api", "5/m"], "minutes or months"),
        (["set", "api", "5 tokens/s"], "would limit nothing"),
        (["set", "api", "1/s", "--for", "soon"], "not a duration"),
        (["pause", "api", "0s"], "the pause is 0"),
        (["pause", "api", "1m", "--reason", "\x1b[2J"], "plain text"),
        (["pause", "api"], "DURATION"),
        (["list", "--table", "other"], "PostgreSQL"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(throttle, tmp_path, arguments, message):
    store = f"sqlite:///{tmp_path}/limits.db"
    assert RateLimiter("9/h", name="api", store=store).allow("k")
    assert message in throttle(store, *arguments, status=1)
    (listed,) = throttle(store, "list", "--json")
    assert (listed["override"], listed["pause"]) == (None, None)


def test_a_store_that_is_not_there_is_not_made_and_shows_no_password(throttle, tmp_path):
    assert "no such file" in throttle(f"sqlite:///{tmp_path}/a/limits.db", "list", status=1)
    assert list(tmp_path.iterdir()) == []
    for scheme in ("redis", "postgresql", "ftp"):
        began, url = real_time(), f"{scheme}://me:hunter2@127.0.0.1:{free_port()}"
        assert "hunter2" not in throttle(url, "status", "api", status=1)
        assert real_time() - began < 10
    assert "one process" in throttle("memory://", "list", status=1)


def test_nor_are_tables(throttle, postgres_server):
    assert "no table" in throttle(postgres_server.url, "list", "--table", "absent", status=1)
    assert postgres_server.query("SELECT to_regclass('absent')") == [(None,)]


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setenv("THROTTLE_STORE", "redis://127.0.0.1:1")
    code = "import runpy, sys; sys.modules['redis'] = None; runpy.run_module('throttle')"
    done = subprocess.run([sys.executable, "-c", code, "list"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "'redis' extra" in done.stderr) == (
        1,
        1,
        True,
    )
