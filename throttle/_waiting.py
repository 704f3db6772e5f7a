"""One caller's wait in line, for threads and tasks alike."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import partial
from typing import Protocol

from ._checks import SECOND
from ._clock import is_frozen, real_seconds
from ._errors import StoreUnavailable, ThrottleError
from ._events import log
from ._gate import Gate
from ._line import Lane, Line, Place
from ._locks import run_unlocked
from ._operations import Blocker, Refusal
from ._runtimes import new_waiter, running_loop

# Real seconds.
_LONG_WAIT = 3.0  # is worth a line in the log, and is the longest that a head sleeps
_STANDSTILL = 2.0  # without the clock moving means that nobody is going to move it
_WATCH = 0.25  # between looks at a head in another loop, or at a shared store
_WATCH_CALLS = 0.05  # between looks at calls that run in other processes
_WATCH_CLOCK = 0.02  # between looks at a clock that may jump
_SHORTEST = 0.002  # so that a wait with no exact end does not spin


class Caller(Protocol):
    """What a wait needs of a `Call`."""

    gate: Gate
    key: Hashable
    lane: Lane
    is_async: bool

    async def ask(self, renew: bool = False) -> Refusal | None: ...
    async def refusal_behind(self, line: Line) -> Refusal: ...
    def is_stuck(self) -> bool: ...


class Wait:
    """Only the head asks the store, and it reserves nothing: it sleeps and asks again."""

    __slots__ = ("call", "gate", "place", "began", "real_deadline", "followed")

    def __init__(self, call: Caller, max_wait: int | None) -> None:
        self.call = call
        self.gate = call.gate
        self.began = self.gate.now()
        deadline, self.real_deadline = None, math.inf
        if max_wait is not None:
            deadline = self.began + max_wait
            self.real_deadline = real_seconds() + max_wait / SECOND
        self.place = Place(new_waiter(call.is_async), deadline)
        self.followed = False

    async def run(self, refusal: Refusal | None) -> Refusal | None:
        """Wait until the call is admitted, or return why it cannot be in time."""
        call, gate, place, lines = self.call, self.gate, self.place, self.gate.lines
        try:
            lines.join(call.key, call.lane, place, None if call.is_async else running_loop())
            line = place.line
            line.refusal = line.refusal or refusal
            while True:
                place.waiter.woken = False
                if gate.simulated:
                    gate.simulated._stir()
                if place.failure:
                    raise StoreUnavailable(*place.failure.args) from place.failure.__cause__
                is_head, on_watch = lines.check_in(place)
                if is_head and not place.late:
                    now = gate.now()
                    refusal = await call.ask(renew=True)
                    if refusal is None or not await self._lead(refusal, now):
                        return refusal
                    continue
                if refusal := await self._reason_to_leave():
                    return refusal
                self.followed = True
                await place.waiter.sleep(self._follower_nap(on_watch))
        except StoreUnavailable as error:
            if not place.failure:
                lines.fail(place.line, error)
            raise
        finally:
            place.done = True
            run_unlocked(partial(lines.leave, place), lines)

    async def _reason_to_leave(self) -> Refusal | None:
        place, line = self.place, self.place.line
        if line.refusal is None:  # The line is only waiting for the store's answers.
            return None
        if place.late or self._is_hopeless(line.refusal, line.due):
            return await self.call.refusal_behind(line)
        if place.deadline is not None and not self.followed:
            now = self.gate.now()
            refusal = await self.call.refusal_behind(line)
            if self._due(refusal, now) > place.deadline:
                return refusal
        return None

    def _due(self, refusal: Refusal, now: int) -> int:
        """Return the time before which the call is certain not to pass."""
        return now if self.call.key in self.gate.running.estimates else now + refusal.wait

    def _is_hopeless(self, refusal: Refusal, due: int | None) -> bool:
        call, deadline = self.call, self.place.deadline
        if refusal.blocker is Blocker.SLOT and call.is_stuck():
            return True
        if deadline is None:
            return False
        # A wait for running calls does not move a frozen clock, so real time ends it too.
        if refusal.blocker and real_seconds() >= self.real_deadline:
            return True
        return (due is not None and due > deadline) or self.gate.now() > deadline

    def _follower_nap(self, on_watch: bool) -> float:
        nap = _WATCH if on_watch else math.inf
        place = self.place
        if place.deadline is not None:
            left = (place.deadline - self.gate.now()) / SECOND
            nap = min(nap, max(left, _SHORTEST) if left >= 0 else _WATCH)
        return nap

    async def _lead(self, refusal: Refusal, now: int) -> bool:
        """Sleep until it is time to ask again. Return False if the call should give up."""
        gate, place = self.gate, self.place
        due = self._due(refusal, now)
        if self._is_hopeless(refusal, due) or place.deadline == now:
            return False
        wait = refusal.wait
        if place.deadline is not None:
            wait = min(wait, place.deadline - now)
        nap = self._head_nap(refusal, wait)
        gate.lines.stall(place, refusal, due, nap)
        self._log(refusal, now)

        if gate.simulated and self._moves_time(refusal, now):
            if self.followed and place.waiter.loop is None:
                await place.waiter.sleep(_SHORTEST)  # for the threads just admitted to get going
            if not place.waiter.woken:
                await gate.simulated._sleep_until(now + wait, place.waiter)
                place.line.standstill = (now + wait, _STANDSTILL if refusal.blocker else 0.0)
                return True
        timed_by_frozen_clock = gate.book.clock is None and not refusal.blocker and is_frozen()
        if timed_by_frozen_clock and place.waiter.loop is None and self._stood_still(now):
            raise ThrottleError(
                f"limiter {gate.audience.name!r} must wait {refusal.retry_after} s, but the clock "
                "is frozen and nobody moves it: use throttle.testing.frozen_time in place of "
                "freeze_time, or tick from another thread"
            )
        await place.waiter.sleep(nap)
        at, slept = place.line.standstill
        no_news = at == now and not place.waiter.woken and refusal.blocker is not Blocker.SLOT
        place.line.standstill = (now, slept + nap if no_news else 0.0)
        return True

    def _head_nap(self, refusal: Refusal, wait: int) -> float:
        book = self.gate.book
        nap = _LONG_WAIT if refusal.blocker is Blocker.SLOT else min(wait / SECOND, _LONG_WAIT)
        if refusal.blocker:
            nap = max(min(nap, self.real_deadline - real_seconds()), _SHORTEST)
        if book.changes_unseen:
            nap = min(nap, _WATCH_CALLS if refusal.blocker else _WATCH)
        if is_frozen() if book.clock is None else book.clock is not real_seconds:
            nap = min(nap, _WATCH if book.remote else _WATCH_CLOCK)
        return nap

    def _moves_time(self, refusal: Refusal, now: int) -> bool:
        # A call that waits for the hold of the call it is nested in would otherwise wait for ever.
        if refusal.blocker is Blocker.HOLD:
            return self._stood_still(now)
        return not refusal.blocker

    def _stood_still(self, now: int) -> bool:
        at, slept = self.place.line.standstill
        return at == now and slept >= _STANDSTILL

    def _log(self, refusal: Refusal, now: int) -> None:
        line, waited = self.place.line, now - self.began
        long_wait = int(_LONG_WAIT * SECOND)
        if waited + refusal.wait < long_wait:
            return
        if line.quiet_until is None or now >= line.quiet_until:
            line.quiet_until = now + max(refusal.wait, 10 * long_wait)
            log.info(
                "limiter %r: waiting %s (%.1f s so far, %d in line)",
                self.gate.audience.name,
                "for running calls"
                if refusal.blocker is Blocker.SLOT
                else f"{refusal.retry_after:.1f} s",
                waited / SECOND,
                line.size,
            )
