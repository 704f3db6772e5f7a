"""What follows a decorated call to its end: slots, settling and pauses."""

import asyncio
import contextvars
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import Boom, ManualClock, in_thread, passes, passes_async, until
from throttle import RateLimiter, RateLimitExceeded, Rule, limiter_of, rate_limited


def test_no_more_than_max_in_flight_run_at_once(make):
    running, peaks = set(), []

    @rate_limited(limiter=make(max_in_flight=3), mode="block")
    async def call(number):
        running.add(number)
        await until(lambda: len(running) == 3 or len(peaks) >= 9)
        await asyncio.sleep(0.002)
        peaks.append(len(running))
        running.remove(number)

    async def main():
        await asyncio.gather(*map(call, range(12)))

    asyncio.run(main())
    assert (len(peaks), max(peaks)) == (12, 3)


def test_a_refusal_for_want_of_a_slot_has_a_hint_and_spends_nothing(make):
    limiter = make(5, 60, max_in_flight=1)
    with limiter.permit():
        for options in ({"mode": "raise"}, {"max_wait": 0.02}, {"mode": "raise", "cost": 0}):
            error = in_thread(passes, limiter, **options).exception()
            assert (error.retry_after, error.rule) == (0.05, None)
        assert limiter.request()
    assert limiter.remaining_requests() == 3


def test_a_nested_call_reuses_the_slot_and_skips_the_line_but_pays(make):
    limiter = make(10, 60, max_in_flight=1)

    @rate_limited(limiter=limiter, mode="block")
    async def outer():
        waiter = asyncio.create_task(passes_async(limiter))
        await until(lambda: limiter.status().waiting)
        assert await passes_async(limiter)
        assert passes(limiter, mode="raise")
        assert (limiter.status().in_flight, waiter.done()) == (1, False)
        return waiter

    async def main():
        return await (await outer())

    assert asyncio.run(main())
    assert (limiter.remaining_requests(), limiter.status().in_flight) == (6, 0)


def test_a_nested_call_that_outlives_its_parent_keeps_the_slot(make):
    limiter = make(max_in_flight=1)
    with limiter.permit():
        inner = limiter.permit().__enter__()
    assert limiter.status().in_flight == 1
    inner.__exit__(None, None, None)
    assert limiter.status().in_flight == 0


def test_a_pools_next_job_is_not_nested_in_the_last():
    limiter = RateLimiter(max_in_flight=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.Context().run, limiter.permit().__enter__).result()
        later = pool.submit(contextvars.Context().run, passes, limiter, mode="raise")
    assert isinstance(later.exception(), RateLimitExceeded)


def test_a_sync_call_lends_its_slot_to_the_loop_that_it_runs():
    limiter = RateLimiter(max_in_flight=1)
    with limiter.permit():
        assert asyncio.run(passes_async(limiter))


def test_a_wait_that_only_the_callers_blocked_loop_could_end_raises_at_once():
    limiter = RateLimiter(max_in_flight=1)

    async def occupy():
        async with limiter.permit():
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(occupy())
        await asyncio.sleep(0)
        with pytest.raises(RateLimitExceeded):
            passes(limiter)
        task.cancel()

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(3))
def test_exceptions_and_cancellations_leave_nothing_behind(make, clock, seed):
    limiter, dice = make(1000, 10, max_in_flight=3), random.Random(seed)

    @rate_limited(limiter=limiter, mode="block", hold=2, actual_cost=lambda _: 2)
    async def call():
        await asyncio.sleep(dice.random() / 500)
        if dice.random() < 0.3:
            raise Boom

    async def main():
        tasks = [asyncio.create_task(call()) for _ in range(60)]
        for task in tasks:
            await asyncio.sleep(dice.choice([0, 0, 0.001]))
            if dice.random() < 0.5:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await until(lambda: limiter.status().in_flight == 0)

    asyncio.run(main())
    assert limiter.remaining_requests() < 1000
    clock.advance(12)
    assert (limiter.remaining_requests(), limiter.status().waiting) == (1000, 0)


def test_actual_cost_settles_each_unit_and_a_failure_pays_its_estimate(make):
    limiter = make(rules=[Rule(9, 60), Rule(1000, 60, unit="tokens")])

    @rate_limited(limiter=limiter, cost={"tokens": 400}, actual_cost=lambda used: {"tokens": used})
    async def complete(used):
        return int(used)

    assert asyncio.run(complete(150)) == 150
    with pytest.raises(ValueError, match="junk"):
        asyncio.run(complete("junk"))
    assert [rule.remaining for rule in limiter.status().rules] == [7, 450]


@pytest.mark.parametrize("option", ["actual_cost", "pause_on"])
@pytest.mark.parametrize("callback", [lambda _: 1 / 0, lambda _: -5, lambda _: "soon"])
def test_a_broken_callback_is_logged_and_the_outcome_stands(caplog, option, callback):
    limited = rate_limited(5, 60, max_in_flight=1, **{option: callback})(lambda: "result")
    assert limited() == "result"
    assert f"{option} failed" in caplog.text
    status = limiter_of(limited).status()
    assert (status.rules[0].remaining, status.in_flight, status.paused_for) == (4, 0, 0)


def test_pause_on_sees_results_and_exceptions_but_not_ours(make):
    seen = []

    @rate_limited(limiter=make(9, 60), key="key", pause_on=lambda each: seen.append(each) or 3)
    def call(key, error=None):
        if error:
            raise error
        return "result"

    boom = Boom()
    assert call("a") == "result"
    for key, error in [("b", boom), ("c", RateLimitExceeded(1)), ("a", None)]:
        with pytest.raises((Boom, RateLimitExceeded)):
            call(key, error)
    assert seen == ["result", boom]
    assert [limiter_of(call).status(key).paused_for for key in "abc"] == [3, 3, 0]


def test_a_pause_stops_waiters_too_and_other_keys_go_on(make):
    clock, starts = ManualClock(), []
    limiter = make(100, 1, max_in_flight=1, clock=clock)

    @rate_limited(limiter=limiter, key="key", mode="block", pause_on=lambda seconds: seconds)
    async def call(key, pause=None):
        starts.append((key, clock.now()))
        await until(lambda: not pause or limiter.status(key).waiting == 2)
        return pause

    async def main():
        first, *waiters = [asyncio.create_task(call("a", pause)) for pause in (3, None, None)]
        await first
        clock.seconds = 2.999999
        await call("b")
        await asyncio.sleep(0.06)
        clock.seconds = 3
        await asyncio.gather(*waiters)

    asyncio.run(main())
    assert starts == [("a", 0), ("b", 2.999999), ("a", 3), ("a", 3)]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_step_of_a_call_leaves_nothing_behind(clock):
    """Python delivers a signal as a function begins, so this interrupts each function in turn."""
    for step in itertools.count():
        limiter = RateLimiter(2, 10, max_in_flight=1, clock=clock)
        limiter.request(cost=2)
        call = rate_limited(limiter=limiter, mode="block", hold=2, actual_cost=len)(lambda: "ok")
        steps = itertools.count()

        def interrupt(*frame, at=step, steps=steps):
            if next(steps) == at:
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            call()
        except KeyboardInterrupt:
            pass
        sys.settrace(tracer)
        if next(steps) <= step:
            break
        clock.advance(30)
        assert passes(limiter, mode="raise", cost=2), step
        assert (limiter.status().in_flight, limiter.status().waiting) == (0, 0), step
    assert step > 50


def test_a_thread_that_has_the_callers_context_is_not_nested_in_it():
    limiter = RateLimiter(max_in_flight=1)
    with limiter.permit():
        other = in_thread(contextvars.copy_context().run, passes, limiter, mode="raise")
        assert isinstance(other.exception(), RateLimitExceeded)
