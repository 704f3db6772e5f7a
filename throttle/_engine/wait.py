"""One caller's wait in line, for threads and tasks alike."""

from __future__ import annotations

import logging
import math
import zlib
from functools import partial

from .._model import causes
from .._model.checks import SECOND
from .._model.errors import StoreUnavailable, ThrottleError
from .._model.events import log
from .._model.operations import (
    PASSING_BY,
    Blocker,
    Refusal,
    Role,
    Standing,
)
from .._system.clock import real_seconds
from .._system.locks import put_off_if_locked
from .._system.sleepers import Sleeper, new_sleeper, running_loop
from .admission import Admission
from .level import stops_of
from .line import lines
from .places import Line, Place, Stop
from .slots import slots_left_open, slots_stuck_behind
from .watchdog import watch_mixed_lines

# Seconds.
_LONG_WAIT = 3.0  # is worth a line in the log
_VERY_LONG_WAIT = 60.0  # is worth a warning
_HANDOVER = 1.0  # for which another thread or task may yet read what the caller left open
_BLIND_NAP = 3.0  # between asks, when the wait has no known end; as long as a ticket lasts
_LONGEST_NAP = 60.0  # between asks otherwise, in case a store has lost its data
_UNALERTED_NAP = 0.25  # between asks of a caller who has no ticket to be alerted by
_THREAD_NAP = 1.0  # between a thread's looks at its place, in case an interrupt lost a wake-up
_SHORTEST_NAP = 0.002


class Wait:
    """Only the front of a line asks the store, and it reserves nothing: it sleeps and asks again.

    `max_wait` is in microseconds. The result of `run` is None once the call is admitted.
    """

    __slots__ = (
        *("call", "clock", "place", "began", "real_deadline", "has_followed", "backoff"),
        *("open_since", "vendor_mark"),
    )

    def __init__(self, call: Admission, max_wait: int | None) -> None:
        self.call = call
        self.clock = call.clock_owner().home.clock
        self.began = self.clock.now()
        deadline, self.real_deadline = None, math.inf
        if max_wait is not None:
            deadline = self.began + max_wait
            self.real_deadline = real_seconds() + max_wait / SECOND
        self.place = self._new_place(new_sleeper(call.is_async), [], deadline)
        self.has_followed = False
        self.backoff = _SHORTEST_NAP
        self.open_since: float | None = None  # when every slot was found to be the caller's own
        self.vendor_mark = 0  # its first line's `blocked_by_vendor`, as far as that is counted

    async def run(self) -> Refusal | None:
        """Wait until the call is admitted, or return why it cannot be in time."""
        call, sleeper = self.call, self.place.sleeper
        blocked_loop = None if call.is_async else running_loop()
        has_passed = False
        try:
            self._join(blocked_loop)
            while True:
                place, sleeper.woken = self.place, False
                if lines.mixed:
                    watch_mixed_lines()
                if isinstance(failure := place.dismissal, StoreUnavailable):
                    raise StoreUnavailable(*failure.args) from failure.__cause__
                if call.arrival < call.levels[0].core.cancelled_before:
                    return call.hint_behind(*self._furthest_line())
                if lines.check_in(place):
                    blocked_by_vendor = place.path[0].blocked_by_vendor
                    call.waited_for_vendor += blocked_by_vendor - self.vendor_mark
                    self.vendor_mark = blocked_by_vendor
                    is_simple = call.levels[0].core.is_simple
                    asked_at = self.clock.now() if self.clock.may_jump() else None
                    refusal = call.ask_at_once() if is_simple else await self._ask()
                    if has_passed := refusal is None:
                        return None
                    if refusal and not await self._lead(refusal, asked_at):
                        if (refusal.is_advisory or refusal.cause == causes.LINE) and self._learns():
                            break  # Caution turns nobody away.
                        return call.refusal
                elif self._may_give_up() and await self._must_give_up():
                    break
                else:
                    self.has_followed = True
                    await sleeper.sleep(self._follower_nap())
        finally:
            self.leave(has_passed, blocked_loop)
        return await call.pass_by()

    def leave(self, has_passed: bool = False, blocked_loop: object = None) -> None:
        """Leave the line. It can be repeated, after an interrupt."""
        # The collector can close a task's coroutine, which then has not passed.
        if not has_passed and put_off_if_locked(self.leave, False, blocked_loop):
            return
        place = self.place
        lines.leave(place, has_passed)
        if lines.away:
            lines.hear_from(blocked_loop or place.sleeper.loop)
        if lines.mixed:
            watch_mixed_lines()
        if place.fates is not None:
            for level in self.call.levels:
                level.home.accounts.unwatch(level.key, place.sleeper)

    def _join(self, blocked_loop: object) -> None:
        lines.join(self.place, blocked_loop)
        self.vendor_mark = self.place.path[0].blocked_by_vendor

    def _new_place(self, sleeper: Sleeper, lane: list[Stop], deadline: int | None) -> Place:
        call = self.call
        stops = lane + stops_of(call.levels, call.terms.has_end)
        place = Place(sleeper, stops, call.priority, call.order, deadline)
        if call.needs_io:
            place.fates = [level.home.accounts.fate_of(level.key) for level in call.levels]
        return place

    def _learns(self) -> bool:
        return any(level.charges.learns for level in self.call.levels)

    async def _ask(self) -> Refusal | None:
        call, place = self.call, self.place
        if place.fates is None:
            return await call.ask([PASSING_BY] * len(call.levels), call.terms.is_patient)
        for level in call.levels:  # Before asking, or an alert could come in between.
            level.home.accounts.watch(level.key, place.sleeper)
        standings = [Standing(Role.JOINS, call.priority)] * len(call.levels)
        led, waited = lines.lines_led_by(place), self.clock.now() - self.began
        for at, stop in enumerate(place.stops):
            # Where keys take turns, a long backlog gives no claim over other processes' keys.
            claim = 0 if stop.lane.is_for_turns else waited
            standings[stop.level] = Standing(
                Role.LEADS if at < led else Role.JOINS, call.priority, claim
            )
        try:
            return await call.ask(standings, call.terms.is_patient, partial(lines.note_sent, place))
        except StoreUnavailable as error:
            if (fate := place.fates[call.stopped_at]) is not None:
                lines.fail(place, fate, error)
            raise

    def _move_to_lane(self, lane: int) -> bool:
        """Stand first in the line of those in a lane. Say whether that is a move."""
        call, old = self.call, self.place
        level = call.levels[call.stopped_at]
        level.lane, stop = lane, level.stop_for_lane(call.stopped_at, lane)
        if (old.stops[0].lane, old.stops[0].level) == (stop.lane, stop.level):
            return False
        lines.leave(old)
        self.place = self._new_place(old.sleeper, [stop], old.deadline)
        self._join(None)
        return True

    def _furthest_line(self) -> tuple[Line, int]:
        path = self.place.path[:]
        return path[-1], self.place.stops[len(path) - 1].level

    def _may_give_up(self) -> bool:
        line, _ = self._furthest_line()
        return self.place.deadline is not None or bool(
            line.refusal and line.refusal.blocker == Blocker.SLOT
        )

    async def _must_give_up(self) -> bool:
        place, now = self.place, self.clock.now()
        if place.dismissal == "late":
            return True
        line, level = self._furthest_line()
        if self._is_hopeless(line.refusal, None, now):
            return True
        if place.deadline is None or self.has_followed or line.refusal is None:
            return False
        # The front's wait may be short, and this call's own too long.
        refusal = await self.call.refusal_behind(line, level)
        return self._due(refusal, self.call.blamed, now) > place.deadline

    def _due(self, refusal: Refusal, level: int, now: int) -> int:
        """Return the time before which the call is certain not to pass."""
        at = self.call.levels[level]
        is_open = refusal.blocker == Blocker.RUNNING_CALLS or refusal.is_advisory
        awaits_replies = at.charges.learns and is_open
        if awaits_replies or at.key in at.home.traffic.estimates:
            return now
        return now + min(refusal.wait, at.home.accounts.record.override_ends_in())

    def _is_hopeless(self, refusal: Refusal | None, due: int | None, now: int) -> bool:
        deadline = self.place.deadline
        if refusal and refusal.blocker == Blocker.SLOT and self._is_stuck():
            return True
        if deadline is None:
            return False
        # A wait for running calls or for the store does not move a frozen clock.
        if (refusal is None or refusal.blocker) and real_seconds() > self.real_deadline:
            return True
        return now > deadline or (due is not None and due > deadline)

    def _is_stuck(self) -> bool:
        """Say whether every slot of a level belongs to a call that this wait would hold up."""
        is_left_open = False
        for level in self.call.levels:
            uses, slots = level.home.traffic.used_by_tasks, level.policy.max_in_flight
            if slots and not level.slot:
                stuck = slots_stuck_behind(uses, level.key, self.call.is_async)
                if stuck >= slots:
                    return True
                is_left_open |= stuck + slots_left_open(uses, level.key) >= slots
        self.open_since = (self.open_since or real_seconds()) if is_left_open else None
        return self.open_since is not None and real_seconds() >= self.open_since + _HANDOVER

    def _is_too_long_for_vendor(self, refusal: Refusal) -> bool:
        """Say whether the vendor asks for more than is left of the call's `max_vendor_wait`."""
        call, most = self.call, self.call.terms.max_vendor_wait
        is_vendors = refusal.is_vendors_quota or refusal.is_vendors_wait
        return most is not None and is_vendors and call.waited_for_vendor + refusal.wait > most

    def _count_vendors_wait(self, refusal: Refusal, path: list[Line], slept: int) -> None:
        # Behind calls that are working through a quota, a wait is an ordinary queue.
        if refusal.is_vendors_quota:
            self.call.waited_for_vendor += slept
        elif refusal.is_vendors_wait:
            for line in path:
                line.blocked_by_vendor += slept

    def _follower_nap(self) -> float:
        place = self.place
        nap = math.inf if self.call.is_async and not self.open_since else _THREAD_NAP
        if place.deadline is not None:
            nap = min(nap, max((place.deadline - self.clock.now()) / SECOND, _SHORTEST_NAP))
        return nap

    async def _lead(self, refusal: Refusal, asked_at: int | None) -> bool:
        """Sleep until it is time to ask again. Return False if the call should give up.

        A clock that may jump is read before asking, `asked_at`, or a jump since would be missed.
        """
        if refusal.lane and self._move_to_lane(refusal.lane):
            return True
        call, place, clock, sleeper = self.call, self.place, self.clock, self.place.sleeper
        level, now = call.levels[call.stopped_at], clock.now()
        due = self._due(refusal, call.stopped_at, now)
        latest = max(due, self._due(call.refusal or refusal, call.blamed, now))
        if sleeper.woken:  # The refusal may be out of date already.
            due = latest = now
        if self._is_hopeless(refusal, latest, now) or place.deadline == now:
            return False
        if due > now and self._is_too_long_for_vendor(refusal):
            return False
        left = math.inf if place.deadline is None else place.deadline - now
        left = min(left, level.home.accounts.record.override_ends_in())
        wait = int(min(refusal.wait or refusal.recheck, left))
        if refusal.recheck and not refusal.blocker:  # A probe may go by then.
            wait = min(wait, refusal.recheck)
        nap = min(self._nap(refusal), left / SECOND)
        blocked = (stop.lane.number or stop.level <= call.stopped_at for stop in place.stops)
        if not lines.stall(
            place, 1 if refusal.lane else sum(map(bool, blocked)), refusal, due, nap
        ):
            return True
        self._log(refusal, now)
        if refusal.blocker:
            level.home.accounts.watch(level.key, sleeper, closely=True)

        needs_time, is_exact = refusal.blocker != Blocker.SLOT, not refusal.blocker
        began, path = now, place.path[:]
        since = asked_at if is_exact and asked_at is not None else now
        until, real_until = since + math.ceil(nap * SECOND), real_seconds() + nap
        while not sleeper.woken and now < until and real_seconds() < real_until:
            if needs_time and await clock.skip(sleeper, now, wait, is_exact, self.has_followed):
                break
            if is_exact:
                _check_clock(call, now, refusal.wait)
            now = await clock.sleep(sleeper, now, min(nap, (until - now) / SECOND), needs_time)
        self._count_vendors_wait(refusal, path, min(clock.now() - began, refusal.wait))
        return True

    def _nap(self, refusal: Refusal) -> float:
        """Return the seconds after which to ask again, if nothing wakes the caller."""
        call, nap = self.call, refusal.wait / SECOND
        if refusal.blocker == Blocker.SLOT:
            nap = _HANDOVER if self.open_since else _BLIND_NAP
        elif refusal.blocker == Blocker.QUEUE and not nap:
            # Another process is about to pass, and most likely does so before its alert comes.
            nap, self.backoff = self.backoff, min(2 * self.backoff, _UNALERTED_NAP)
        if refusal.recheck:
            nap = min(nap, refusal.recheck / SECOND)
        if refusal.lane and call.needs_io:  # Another lane may have taken the process's ticket.
            nap = min(nap, _UNALERTED_NAP if refusal.blocker else _BLIND_NAP / 2)
        if refusal.blocker:
            return max(min(nap, _BLIND_NAP, self.real_deadline - real_seconds()), _SHORTEST_NAP / 2)
        level = call.levels[call.stopped_at]
        if level.home.accounts.needs_io and not level.take and not level.held_back(call.cost, True):
            return min(nap, _UNALERTED_NAP)
        # Spread out, so that keys which began to wait together do not all ask together.
        return min(nap, _LONGEST_NAP * (0.5 + zlib.crc32(b"%d" % call.id) / 2**32))

    def _log(self, refusal: Refusal, now: int) -> None:
        waited, long_wait = now - self.began, int(_LONG_WAIT * SECOND)
        if waited + refusal.wait < long_wait:
            return
        line = self._furthest_line()[0]
        is_news = waited + refusal.wait > _VERY_LONG_WAIT * SECOND and not line.has_warned
        if is_news or line.quiet_until is None or now >= line.quiet_until:
            line.has_warned |= is_news
            line.quiet_until = now + max(refusal.wait, 10 * long_wait)
            is_for_slot = refusal.blocker == Blocker.SLOT
            log.log(
                logging.WARNING if is_news else logging.INFO,
                "limiter %r: waiting %s (%.1f s so far, %d in line): %s",
                self.call.levels[self.call.stopped_at].core.name,
                "for running calls" if is_for_slot else f"{refusal.retry_after:.1f} s",
                waited / SECOND,
                len(line.members),
                refusal.reason,
            )


async def back_off(call: Admission, length: int) -> None:
    """Have a refused call sleep by itself, outside every line, unless it is told to stop."""
    clock, own, sleeper = call.clock_owner().home.clock, call.levels[0], new_sleeper(call.is_async)
    if length > _VERY_LONG_WAIT * SECOND and own.key not in own.home.traffic.backing_off.values():
        what = f"{length / SECOND:.1f} s"
        log.warning("limiter %r: waiting %s: %s", own.core.name, what, causes.ASKED_BY_VENDOR)
    try:
        for level in call.levels:
            level.home.traffic.backing_off[sleeper] = level.key
        now = clock.now()
        until = now + length
        while now < until and not sleeper.woken:
            if await clock.skip(sleeper, now, until - now, True, False):
                break
            _check_clock(call, now, until - now)
            now = await clock.sleep(sleeper, now, (until - now) / SECOND, True)
    finally:
        for level in call.levels:
            level.home.traffic.backing_off.pop(sleeper, None)


def _check_clock(call: Admission, now: int, wait: int) -> None:
    if call.clock_owner().home.clock.is_stopped(now, call.is_async):
        raise ThrottleError(
            f"limiter {call.levels[call.stopped_at].core.name!r} must wait {wait / SECOND} s, but "
            "the clock is frozen and nobody moves it: use throttle.testing.frozen_time, or move "
            "the clock from another thread"
        )
