"""`on_store_error`, against a server that really goes away."""

import asyncio
import contextlib
import uuid

import pytest

from support import in_thread, passes, passes_async, wait_until
from throttle import RateLimiter, Registry, StoreUnavailable, rate_limited


def limiter_on(server, mode, *rule, **options):
    where = {"name": uuid.uuid4().hex, "store": server.store(timeout=0.4), "on_store_error": mode}
    return RateLimiter(*rule or (3, 3600), **where | options)


def test_raise_fails_every_call_and_recovers_at_once(own_server):
    limiter = limiter_on(own_server, "raise")
    own_server.kill()
    for call in (limiter.request, limiter.status, limiter.reset_all, lambda: passes(limiter)):
        with pytest.raises(StoreUnavailable, match=r"127\.0\.0\.1") as error:
            call()
        assert isinstance(error.value.__cause__, own_server.refusal)
    own_server.start()
    assert limiter.request()


@pytest.mark.parametrize(("mode", "admitted"), [("allow", 200), ("local", 3)])
def test_an_outage_costs_one_timeout_and_is_logged_once(own_server, caplog, mode, admitted):
    registry, kinds = Registry(), []
    limiter = registry.add(limiter_on(own_server, mode))
    registry.subscribe(lambda event: kinds.append(event.kind))
    assert limiter.request("spent", cost=3)
    with own_server.hung():
        assert sum(limiter.allow("k") for _ in range(200)) == admitted
    assert kinds.count("store_error") == 1
    wait_until(lambda: limiter.remaining_requests("spent") == 0)
    outage, recovery = caplog.messages
    assert f"on_store_error={mode!r}" in outage
    assert "back" in recovery


def test_local_keeps_every_feature(own_server):
    limiter = limiter_on(own_server, "local", 10, 3600, max_in_flight=1)
    own_server.kill()
    with limiter.permit(cost=8, hold=1) as permit:
        assert limiter.status().in_flight == 1
        permit.settle(2)
    limiter.pause("other", 60)
    assert (limiter.remaining_requests(), limiter.status().in_flight) == (8, 0)
    assert not limiter.allow("other")


def test_a_slot_taken_before_an_outage_is_freed_after_it(own_server):
    limiter = limiter_on(own_server, "allow", max_in_flight=1)
    with contextlib.ExitStack() as outage, limiter.permit():
        outage.enter_context(own_server.hung())
        assert limiter.request()
    wait_until(lambda: limiter.remaining_requests() < 3)
    assert limiter.status().in_flight == 0


def test_a_whole_line_shares_one_timeout(own_server):
    limiter = limiter_on(own_server, "raise")

    async def main():
        callers = [passes_async(limiter) for _ in range(2000)]
        return await asyncio.wait_for(asyncio.gather(*callers, return_exceptions=True), 30)

    with own_server.hung():
        assert {type(error) for error in asyncio.run(main())} == {StoreUnavailable}


def test_a_waiter_follows_the_policy_when_the_store_goes(own_server):
    limiter = limiter_on(own_server, "allow")
    limiter.request(cost=3)
    waiter = in_thread(passes, limiter)
    wait_until(lambda: limiter.status().waiting)
    own_server.kill()
    assert waiter.result(timeout=5)


def test_a_result_survives_an_outage_at_its_end_and_its_slot_is_freed_later(own_server, caplog):
    limiter = limiter_on(own_server, "raise", max_in_flight=1)

    @rate_limited(limiter=limiter, actual_cost=len, pause_on=len)
    def call():
        own_server.crash()
        return "ok"

    assert call() == "ok"
    assert "settling a call failed" in caplog.text
    own_server.start()
    assert (limiter.status().in_flight, limiter.remaining_requests()) == (0, 1)
    assert limiter.status().paused_for > 0
