"""Passing over callers whose event loop has stalled or closed, which cannot say so themselves."""

from __future__ import annotations

from .._system.clock import real_seconds
from .._system.threads import Worker
from .line import scheduler
from .places import WaitQueue

# Real seconds.
_PATIENCE = 0.5  # that a caller at the front may be late
_ROUND = 0.25


def patrol(queue: WaitQueue, running: object = None) -> None:
    """Deal with those at the front of `queue` who will not act. The `running` loop's will."""
    with scheduler.lock:
        while stalled := [
            waiter
            for waiter in queue.through
            if waiter.sleeper.is_gone()
            or (
                waiter.sleeper.loop not in (None, running)
                and real_seconds() > waiter.expected + _PATIENCE
            )
        ]:
            waiter = stalled[0]
            if waiter.sleeper.is_gone():
                scheduler.hear_from(waiter.sleeper.loop)
                scheduler.leave(waiter)
            else:
                scheduler.away.setdefault(waiter.sleeper.loop, [])
                scheduler.advance(queue)


def watch_mixed_queues() -> None:
    """Have a thread patrol for as long as one loop's callers can hold up others."""
    if scheduler.mixed and not _watchdog.is_busy:
        _watchdog.wake()


def _go_round() -> float | None:
    with scheduler.lock:
        for queue in list(scheduler.mixed):
            patrol(queue)
        return _ROUND if scheduler.mixed else None


_watchdog = Worker(_go_round, "throttle-watchdog")
