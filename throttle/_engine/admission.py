"""Asking the stores to admit one call: at every level, or at none."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from .._model import causes
from .._model.checks import Cost
from .._model.errors import StoreUnavailable
from .._model.operations import (
    PASSING_BY,
    Blocker,
    Peek,
    Receipt,
    Refusal,
    Role,
    Snapshot,
    Standing,
    Take,
    undoing,
)
from .._system.process import process
from .._system.sleepers import running_loop
from ..stores.base import Part, in_groups
from .level import Level, stops_of
from .line import lines
from .places import Line
from .terms import QUERY, Terms
from .watchdog import patrol

Asking = Coroutine[Any, Any, Refusal | None]

_SKIPPING = Standing(Role.SKIPS)


class Admission:
    """One call's request.

    After a refusal, `stopped_at` is the lowest level that refused, where the call would wait, and
    `blamed` is the one with the longest wait.
    """

    # Most calls leave these as they are, and so need not set them.
    is_async = False
    stopped_at = blamed = 0
    waited_for_vendor = 0
    refusal: Refusal | None = None  # that of `blamed`

    def __init__(self, levels: list[Level], cost: Cost, priority: int, terms: Terms) -> None:
        self.levels = levels
        self.cost = cost
        self.priority = priority
        self.terms = terms
        self.id = self.order = self.arrival = process.next_id()  # Each attempt has a new id.
        self.needs_io = levels[0].core.needs_io

    def take_for(
        self, level: Level, standing: Standing, is_patient: bool, may_go_back: bool = False
    ) -> Take:
        """Return what asks `level` for the call, under the rules now in force."""
        if level.policy is not level.core.policy:
            level.follow_policy(self.cost)
        terms, charges = self.terms, level.charges
        hold, refundable = terms.first_hold, terms.refundable or may_go_back
        slots, reports, question = 0, False, level.learning and level.question(terms, is_patient)
        if terms.has_end:
            slots, reports = 0 if level.slot else level.policy.max_in_flight, charges.learns
        call_id = self.id if hold or slots or refundable or reports or standing.role else 0
        level.take = take = Take(
            charges, call_id, hold, slots, refundable, standing, question, level.lane
        )
        return take

    def ask_at_once(self) -> Refusal | None:
        """Do as `ask`, for a call whose limiter `is_simple`."""
        level = self.levels[0]
        take = self.take_for(level, PASSING_BY, self.terms.is_patient)
        verdict = level.issuer.at_once(level.key, take)
        if type(verdict) is Refusal:
            self.refusal, level.take = verdict, None
            return verdict
        level.receipt = verdict
        return None

    def ask(
        self,
        standings: Sequence[Standing],
        is_patient: bool,
        once_sent: Callable[[], None] | None = None,
    ) -> Asking:
        """Ask once. It gives the refusal of the level that the call is `stopped_at`."""
        version = self._begin_reading_records()
        if version is None:
            return self._ask(standings, is_patient, once_sent, False)
        return self._ask_by_old_record(standings, is_patient, once_sent, version)

    async def _ask_by_old_record(
        self,
        standings: Sequence[Standing],
        is_patient: bool,
        once_sent: Callable[[], None] | None,
        version: int,
    ) -> Refusal | None:
        refusal = await self._ask(standings, is_patient, once_sent, True)
        if version == await self._finish_reading_records():
            return refusal
        self.withdraw(self.levels)  # It was judged by settings that no longer hold.
        return await self._ask(standings, is_patient, None, False)

    async def _ask(
        self,
        standings: Sequence[Standing],
        is_patient: bool,
        once_sent: Callable[[], None] | None,
        may_go_back: bool,
    ) -> Refusal | None:
        levels, has_settings, skips = self.levels, False, False
        for level in levels:
            has_settings = has_settings or bool(level.home.accounts.record.settings)
            skips = skips or level.slot is not None
        if has_settings and any(held := self._held_back(query=False)):
            self.withdraw(levels)
            return self._refused(held)
        # What a task or an earlier store was granted may have to be given back, too.
        may_go_back = may_go_back or (self.needs_io and (self.is_async or len(levels) > 1))
        verdicts: list[Any] = []
        parts: list[Part] = []
        for at, level in enumerate(levels):
            own = _SKIPPING if skips or level.charges.exempt else standings[at]
            take = self.take_for(level, own, is_patient, may_go_back)
            parts.append(Part(level.home.accounts, level.key, take))
        for group in in_groups(parts):
            first = len(verdicts)
            try:
                verdicts += await group[0].accounts.run(group, self.is_async, once_sent)
            except StoreUnavailable:
                self.stopped_at = first
                for level in levels[first:]:
                    level.take = None  # The outbox undoes these.
                raise
            if not isinstance(verdicts[-1], Receipt):
                self.withdraw(levels[:first])
                return self._refused(verdicts)
            for at in range(first, len(verdicts)):
                level, receipt = levels[at], verdicts[at]
                level.receipt, level.issuer = receipt, level.home.accounts.issuer_of(receipt)
        return None

    def pass_by(self) -> Asking:
        """Ask as one who will not wait, and so must not overtake those who do."""
        standings, blocked = self._look_at_lines()
        return self.refusal_behind(*blocked) if blocked else self.ask(standings, False)

    async def preview(self) -> Refusal | None:
        """Return what `pass_by` would be told, and spend nothing."""
        standings, blocked = self._look_at_lines()
        refusals = [snapshot.refusal for snapshot in await self.peek(standings)]
        if blocked:
            return self._behind(*blocked, refusals)
        if any(refusals):
            self._refused(refusals)
        return self.refusal

    async def peek(self, standings: Sequence[Standing] | None = None) -> list[Snapshot]:
        """Return how the call stands at each level."""
        version = self._begin_reading_records()
        snapshots = await self._peek(standings)
        if version is not None and version != await self._finish_reading_records():
            snapshots = await self._peek(standings)
        return snapshots

    async def _peek(self, standings: Sequence[Standing] | None) -> list[Snapshot]:
        held, parts = self._held_back(query=True), []
        for at, level in enumerate(self.levels):
            own = _SKIPPING if level.charges.exempt else standings[at] if standings else PASSING_BY
            take = Take(level.charges, standing=own, learning=level.question())
            parts.append(Part(level.home.accounts, level.key, Peek(take)))
        snapshots: list[Snapshot] = []
        for group in in_groups(parts):
            snapshots += await group[0].accounts.run(group, self.is_async)
        for snapshot, stop in zip(snapshots, held, strict=True):
            if stop and (
                stop.rule or stop.wait > (snapshot.refusal.wait if snapshot.refusal else 0)
            ):
                snapshot.refusal = stop
            if stop and not stop.rule:
                snapshot.paused_for = max(snapshot.paused_for, stop.wait)
        return snapshots

    async def refusal_behind(self, line: Line, level: int) -> Refusal:
        """Return what to tell the call for being behind a blocked `line` of `level`."""
        return self._behind(line, level, [snapshot.refusal for snapshot in await self.peek()])

    def hint_behind(self, line: Line, level: int) -> Refusal:
        """Return what `line` alone says of the wait."""
        wait = 0 if line.due is None else max(0, line.due - self.clock_owner().home.clock.now())
        self.blamed, self.refusal = level, _in_line(line.refusal, wait)
        return self.refusal

    def clock_owner(self) -> Level:
        """Return the level whose clock times the call's waits: the first that was given one."""
        for level in self.levels:
            if level.core.storage.clock:
                return level
        return self.levels[0]

    def withdraw(self, levels: Sequence[Level]) -> None:
        """Give back whatever `levels` may have granted, and take away the call's ticket."""
        parts: list[Part] = []
        for level in levels:
            take, receipt, issuer = level.take, level.receipt, level.issuer
            level.receipt = None
            if take and take.call_id:
                accounts = issuer if receipt else level.home.accounts
                parts.append(Part(accounts, level.key, undoing(take, receipt)))
        for group in in_groups(parts):
            group[0].accounts.post(group)
        for level in levels:
            if level.take:
                level.take = None
                level.wake_line(but=self.order)

    def _begin_reading_records(self) -> int | None:
        """Send for the records that are due. If any is too old to go by, return their version."""
        version, is_old = 0, False
        if self.needs_io:
            for level in self.levels:
                record = level.home.accounts.record
                is_old |= record.begin_reading(self.terms is not QUERY)
                version += record.version
        return version if is_old else None

    async def _finish_reading_records(self) -> int:
        for level in self.levels:
            await level.home.accounts.record.finish_reading(self.is_async)
        return sum(level.home.accounts.record.version for level in self.levels)

    def _held_back(self, query: bool) -> list[Refusal | None]:
        """Return what stops the call at each level, with no need to ask."""
        return [level.held_back(self.cost, query) for level in self.levels]

    def _refused(self, verdicts: Sequence[Any]) -> Refusal:
        refusals = {at: each for at, each in enumerate(verdicts) if isinstance(each, Refusal)}
        self.stopped_at = min(refusals)
        self.blamed = max(refusals, key=lambda at: refusals[at].wait)
        self.refusal = refusals[self.blamed]
        for at, level in enumerate(self.levels):
            has_ticket = level.take and level.take.standing.role in (Role.JOINS, Role.LEADS)
            if not (has_ticket and at == self.stopped_at and level.home.accounts.needs_io):
                level.take = None
        return refusals[self.stopped_at]

    def _behind(self, line: Line, level: int, refusals: Sequence[Refusal | None]) -> Refusal:
        longest = self.hint_behind(line, level)
        for at, own in enumerate(refusals):
            if own and own.wait >= longest.wait:
                self.blamed, longest = at, _in_line(own, own.wait)
        self.refusal = longest
        return longest

    def _look_at_lines(self) -> tuple[list[Standing], tuple[Line, int] | None]:
        """Return how a newcomer stands at each level, and the first blocked line in its way."""
        levels, priority = self.levels, self.priority
        standings = [Standing(priority=priority) if priority else PASSING_BY] * len(levels)
        if not any(level.key in level.home.lines for level in levels):
            return standings, None
        stops = stops_of(levels, self.terms.has_end)
        with lines.lock:
            lines.hear_from(loop := running_loop() if self.is_async else None)
            for stop in stops:
                if line := stop.line():
                    patrol(line, loop)
                if not line or line.top_priority() < priority:
                    continue
                if line.refusal and not line.refusal.is_advisory:
                    return standings, (line, stop.level)
                # The line is flowing, so there may well be room for all of it and this call too.
                if not standings[stop.level].ahead:
                    ahead = dict(line.costs)
                    standings[stop.level] = Standing(Role.PASSES_BY, priority, 0, ahead, line.slots)
        return standings, None


def _in_line(first: Refusal | None, wait: int) -> Refusal:
    """Return a refusal for being in a line, which `first` holds up."""
    if first is None:
        return Refusal(wait, None, Blocker.QUEUE, 0, causes.LINE)
    refusal = Refusal(wait, first.rule, Blocker.QUEUE, 0, first.cause, first.name)
    refusal.hint = first.hint
    return refusal
