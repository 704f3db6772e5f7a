"""Waiting: order, wake-ups, and callers that leave."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import time
from collections import Counter

import pytest

from support import (
    ManualClock,
    fullest_window,
    in_forked_child,
    in_thread,
    passes,
    passes_async,
    stumbling_threads,
    until,
    wait_until,
)
from throttle import RateLimiter, RateLimitExceeded, Rule, limiter_of, rate_limited


def spent(*rule, **options):
    limiter = RateLimiter(*rule, **options)
    assert limiter.request(cost=limiter.max_requests)
    return limiter


def queue_up(limiter, function, *args, **kwargs):
    """Start a thread, and return its future once it is in line."""
    ahead = limiter.status().waiting
    future = in_thread(function, *args, **kwargs)
    wait_until(lambda: limiter.status().waiting > ahead)
    return future


def test_blocked_tasks_start_on_time(clock):
    @rate_limited(2, 10, mode="block", clock=clock)
    async def call():
        return clock.now()

    async def main():
        return await asyncio.gather(*(call() for _ in range(5)))

    assert asyncio.run(main()) == [0, 0, 10, 10, 20]
    assert asyncio.run(main()) == [20, 30, 30, 40, 40]


def order_of_admission(limiter, count):
    """Queue threads and tasks by turns behind a running call, and say in what order they ran."""
    order = []

    def by_thread(number):
        with limiter.permit():
            order.append(number)

    async def by_task(number):
        async with limiter.permit():
            order.append(number)

    with limiter.permit():
        callers = [by_thread, lambda number: asyncio.run(by_task(number))]
        futures = [queue_up(limiter, callers[number % 2], number) for number in range(count)]
    for future in futures:
        future.result()
    assert limiter.status().waiting == 0
    return order


def test_threads_and_tasks_of_several_loops_share_one_order(make):
    assert order_of_admission(make(max_in_flight=1, clock=None), 12) == list(range(12))


@pytest.mark.parametrize("is_nested", [False, True])
def test_callers_who_ask_together_keep_their_order_however_threads_are_scheduled(
    shared_store, name, is_nested
):
    limiter = RateLimiter(max_in_flight=1, name=name, store=shared_store)
    if is_nested:
        limiter = RateLimiter(within=limiter, name=f"{name}-child", store=shared_store)
    with stumbling_threads():
        assert order_of_admission(limiter, 60) == list(range(60))


def test_nobody_overtakes_a_costly_waiter():
    clock = ManualClock()
    limiter = spent(10, 10, algorithm="token_bucket", clock=clock)
    costly = queue_up(limiter, passes, limiter, cost=10)
    clock.seconds = 9
    cheap = queue_up(limiter, passes, limiter)
    assert not limiter.allow(None)
    assert limiter.request().retry_after == limiter.retry_after() >= 0.05
    assert limiter.request(cost=0)
    assert passes(limiter, cost=0)
    assert passes(limiter, "another key")
    clock.seconds = 10
    assert costly.result()
    assert not cheap.done()
    clock.seconds = 11
    assert cheap.result()


@pytest.mark.parametrize("change", ["reset", "reset_all", "set_rules", "refund"])
def test_a_change_wakes_the_head(make, change):
    limiter = make(2, 3600, clock=None)
    with limiter.permit(cost=2) as permit:
        waiter = queue_up(limiter, asyncio.run, passes_async(limiter))
        {
            "reset": lambda: limiter.reset(None),
            "reset_all": limiter.reset_all,
            "set_rules": lambda: limiter.set_rules([Rule(3, 3600)]),
            "refund": lambda: permit.settle(1),
        }[change]()
        assert waiter.result(timeout=2)


def test_a_waiter_whose_cost_no_longer_fits_is_told():
    limiter = spent(5, 3600)
    waiter = queue_up(limiter, passes, limiter, cost=5)
    limiter.set_rules([Rule(4, 3600)])
    with pytest.raises(ValueError, match="can never fit"):
        waiter.result()


@pytest.mark.parametrize("cancelled", [0, 1])
def test_a_cancelled_waiter_spends_nothing_and_the_next_moves_up(cancelled):
    clock = ManualClock()
    limiter = spent(2, 10, clock=clock)

    async def main():
        tasks = [asyncio.create_task(passes_async(limiter)) for _ in range(2)]
        await until(lambda: limiter.status().waiting == 2)
        clock.seconds = 10
        tasks.pop(cancelled).cancel()
        return await tasks[0]

    assert asyncio.run(main())
    assert (limiter.remaining_requests(), limiter.status().waiting) == (1, 0)


def test_max_wait_includes_the_time_in_line(clock):
    @rate_limited(1, 10, mode="block", max_wait=20, clock=clock)
    async def call():
        return clock.now()

    async def main():
        return await asyncio.gather(*(call() for _ in range(5)), return_exceptions=True)

    outcomes = asyncio.run(main())
    assert outcomes[:3] == [0, 10, 20]
    assert [refused.retry_after for refused in outcomes[3:]] == [10, 10]
    assert clock.now() == 20


def test_a_newcomer_behind_a_long_wait_raises_at_once():
    limiter = spent(1, 3600)
    head = queue_up(limiter, passes, limiter)
    with pytest.raises(RateLimitExceeded) as refused:
        passes(limiter, max_wait=600)
    assert refused.value.retry_after == pytest.approx(3600, abs=60)
    patient = queue_up(limiter, passes, limiter, max_wait=5000)
    limiter.pause(None, 6000)
    with pytest.raises(RateLimitExceeded):
        patient.result()
    limiter.reset(None)
    assert head.result()


def test_max_wait_gives_a_likely_refund_its_chance():
    limiter = RateLimiter(10, 3600)
    with limiter.permit(cost=10) as permit:
        waiter = queue_up(limiter, passes, limiter, cost=5, max_wait=30)
        with pytest.raises(RateLimitExceeded):
            passes(limiter, max_wait=0.02)
        permit.settle(5)
    assert waiter.result()


def test_ctrl_c_leaves_the_line():
    limiter = spent(1, 3600)

    def interrupt_then_wait():
        wait_until(lambda: limiter.status().waiting == 1)
        follower = queue_up(limiter, passes, limiter)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return follower

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    helper = in_thread(interrupt_then_wait)
    with pytest.raises(KeyboardInterrupt):
        passes(limiter)
    signal.signal(signal.SIGINT, previous)
    assert limiter.status().waiting == 1
    limiter.reset(None)
    assert helper.result().result()


def test_a_sync_call_on_a_loops_thread_gets_its_turn():
    limiter = spent(1, 0.03)

    async def main():
        task = asyncio.create_task(passes_async(limiter))
        await asyncio.sleep(0)
        return passes(limiter), await task

    assert asyncio.run(main()) == (True, True)


@pytest.mark.parametrize("fate", ["stopped", "closed"])
def test_a_head_whose_loop_is_not_running_is_passed_over(fate):
    limiter, loop = spent(1, 3600), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(passes_async(limiter))
    loop.run_until_complete(asyncio.sleep(0))
    follower = queue_up(limiter, passes, limiter)
    if fate == "closed":
        loop.close()
    limiter.reset(None)
    assert follower.result(timeout=5)
    if fate == "stopped":
        limiter.reset(None)
        assert loop.run_until_complete(task)
        loop.close()
    del task
    gc.collect()
    assert limiter.status().waiting == 0


def test_a_stalled_loop_releases_no_more_than_the_limit():
    clock, starts = ManualClock(), []

    @rate_limited(1000, 1, mode="block", clock=clock)
    async def call():
        starts.append(clock.now())

    async def main():
        tasks = [asyncio.create_task(call()) for _ in range(4000)]
        for count, stall in [(1000, 1.5), (2000, 2.5), (3000, 1)]:
            await until(lambda count=count: len(starts) >= count)
            time.sleep(0.03)
            clock.seconds += stall
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert (len(starts), fullest_window(starts, 1)) == (4000, 1000)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_callers():
    limited = rate_limited(2, 3600, max_in_flight=1, mode="block")(lambda: True)
    limiter = limiter_of(limited)
    with limiter.permit():
        waiter = queue_up(limiter, limited)
        child_succeeded = in_forked_child(lambda: limited() and not limiter.allow(None))
        assert child_succeeded()
    assert waiter.result()


def test_waking_a_stopped_loops_head_does_not_keep_it_in_the_way():
    limiter, loop = spent(1, 3600), asyncio.new_event_loop()
    task = loop.create_task(passes_async(limiter))
    loop.run_until_complete(asyncio.sleep(0))
    follower = queue_up(limiter, passes, limiter)
    wait_until(lambda: limiter.reset(None) or follower.done(), timeout=5)
    limiter.reset(None)
    assert follower.result()
    assert loop.run_until_complete(task)
    loop.close()


def test_a_new_task_does_not_overtake_after_its_loop_has_stalled():
    limiter = spent(1, 3600)

    async def main():
        waiter = asyncio.create_task(passes_async(limiter))
        await asyncio.sleep(0)
        limiter.reset(None)
        time.sleep(0.55)
        return bool(await limiter.request_async()), await waiter

    assert asyncio.run(main()) == (False, True)


@pytest.mark.parametrize("with_max_wait", [False, True])
def test_one_refusal_does_not_poison_a_busy_line(make, with_max_wait):
    limiter, stop, rounds = make(10**9, 60, clock=None), threading.Event(), Counter()

    def loop(number):
        while not stop.is_set():
            with contextlib.suppress(RateLimitExceeded):
                passes(limiter, max_wait=0.02 if with_max_wait and number % 2 else None)
            rounds[number] += 1

    callers = [in_thread(loop, number) for number in range(8)]
    try:
        wait_until(lambda: len(rounds) == 8)
        limiter.pause(None, 0.05)
        wait_until(lambda: not limiter.status().paused_for)
        before = rounds.copy()
        wait_until(lambda: all(rounds[number] > before[number] + 2 for number in range(8)))
        assert all(limiter.request() for _ in range(100))
    finally:
        stop.set()
    assert [caller.result(timeout=5) for caller in callers] == [None] * 8


def test_a_newcomer_leaves_room_for_a_line_that_is_flowing(make):
    limiter = make(3, 3600, clock=None)

    async def main():
        limiter.request(cost=3)
        waiters = [asyncio.create_task(passes_async(limiter)) for _ in range(3)]
        await until(lambda: limiter.status().waiting == 3)
        limiter.reset(None)
        await waiters[0]
        return bool(await limiter.request_async()), await asyncio.gather(*waiters)

    assert asyncio.run(main()) == (False, [True] * 3)


def test_cancel_waiting_sends_threads_and_tasks_home_and_no_later_caller(make):
    parent = make(1, 3600, clock=None)
    child = RateLimiter(1, 3600, within=parent)
    assert child.request("spent")
    waiters = [in_thread(passes, parent), in_thread(asyncio.run, passes_async(parent))]
    wait_until(lambda: parent.status().waiting == 2)  # before the child's callers count there too
    waiters += [in_thread(passes, child, key) for key in ("spent", "spent", "fresh", "fresh")]
    wait_until(lambda: child.status("spent").waiting + child.status("fresh").waiting == 4)
    wait_until(lambda: parent.status().waiting >= 3)
    parent.cancel_waiting()
    assert {type(each.exception(timeout=5)) for each in waiters} == {RateLimitExceeded}
    later = queue_up(parent, passes, parent)
    parent.reset(None)
    assert later.result(timeout=5)


def test_a_stopped_loop_is_still_watched_after_the_first_behind_it_has_left():
    limiter, stopped = RateLimiter(1, 3600), asyncio.new_event_loop()
    limiter.request()
    head = stopped.create_task(passes_async(limiter))
    stopped.run_until_complete(asyncio.sleep(0))

    async def main():
        first, second = (asyncio.create_task(passes_async(limiter)) for _ in range(2))
        await until(lambda: limiter.status().waiting == 3)
        first.cancel()
        await asyncio.wait([first])
        limiter.reset(None)
        return await asyncio.wait_for(second, 5)

    try:
        assert asyncio.run(main())
    finally:
        limiter.reset(None)
        stopped.run_until_complete(head)
        stopped.close()
