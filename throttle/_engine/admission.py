"""Asking the stores to admit one call: at every level, or at none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._model.checks import Cost
from .._model.errors import StoreUnavailable
from .._model.operations import (
    JOINS,
    LEADS,
    LINE,
    PASSES_BY,
    PASSING_BY,
    SKIPS,
    Peek,
    Receipt,
    Refusal,
    Snapshot,
    Standing,
    Take,
    undoing,
)
from .._system.process import process
from .._system.sleepers import running_loop
from ..stores.base import Part
from .level import Level, in_groups, stops_of
from .line import lines
from .places import Line
from .terms import Terms
from .watchdog import patrol

_SKIPPING = Standing(SKIPS)


class Admission:
    """One call's request.

    After a refusal, `stopped_at` is the lowest level that refused, where the call would wait, and
    `blamed` is the one with the longest wait.
    """

    # Most calls leave these as they are, and so need not set them.
    is_async = False
    stopped_at = blamed = 0
    refusal: Refusal | None = None  # that of `blamed`

    def __init__(self, levels: list[Level], cost: Cost, priority: int, terms: Terms) -> None:
        self.levels = levels
        self.cost = cost
        self.priority = priority
        self.terms = terms
        self.id = self.order = process.next_id()  # A retry has a new id, and keeps its order.
        self.is_remote = levels[0].core.is_remote

    def take_for(self, level: Level, standing: Standing) -> Take:
        """Return what asks `level` for the call, under the rules now in force."""
        if level.policy is not level.core.policy:
            level.follow_policy(self.cost)
        terms, charges = self.terms, level.charges
        hold, refundable, slots, reports = terms.first_hold, terms.refundable, 0, False
        if terms.has_end:
            slots, reports = 0 if level.use else level.policy.max_in_flight, charges.learns
        if self.is_remote and (self.is_async or len(self.levels) > 1):
            refundable = True  # What a task or an earlier store was granted may have to go back.
        call_id = self.id if hold or slots or refundable or reports or standing.role else 0
        level.take = take = Take(charges, call_id, hold, slots, refundable, reports, standing)
        return take

    def ask_at_once(self) -> Refusal | None:
        """Do as `ask`, for a call with one level, in memory."""
        level = self.levels[0]
        verdict = level.issuer.apply(level.key, self.take_for(level, PASSING_BY))
        if type(verdict) is Refusal:
            self.refusal, level.take = verdict, None
            return verdict
        level.receipt = verdict
        return None

    async def ask(
        self, standings: Sequence[Standing], once_sent: Callable[[], None] | None = None
    ) -> Refusal | None:
        """Ask once. Return the refusal of the level that the call is `stopped_at`."""
        levels = self.levels
        verdicts: list[Any] = []
        skips = levels[0].use if len(levels) == 1 else any(level.use for level in levels)
        parts: list[Part] = []
        for level, standing in zip(levels, standings, strict=True):
            own = _SKIPPING if skips or level.charges.exempt else standing
            parts.append((level.home.accounts, level.key, self.take_for(level, own)))
        for group in in_groups(parts):
            first = len(verdicts)
            try:
                verdicts += await group[0][0].run(group, self.is_async, once_sent)
            except StoreUnavailable:
                for level in levels[first:]:
                    level.take = None  # The outbox undoes these.
                raise
            if not isinstance(verdicts[-1], Receipt):
                self.withdraw(levels[:first])
                return self._refused(verdicts)
            for level, receipt in zip(levels[first:], verdicts[first:], strict=False):
                level.receipt, level.issuer = receipt, level.home.accounts.issuer_of(receipt)
        return None

    async def pass_by(self) -> Refusal | None:
        """Ask as one who will not wait, and so must not overtake those who do."""
        standings, blocked = self._look_at_lines()
        return await (self.refusal_behind(*blocked) if blocked else self.ask(standings))

    async def preview(self) -> Refusal | None:
        """Return what `pass_by` would be told, and spend nothing."""
        standings, blocked = self._look_at_lines()
        snapshots = await self._peek(standings)
        if blocked:
            return self._behind(*blocked, snapshots)
        refusals = [snapshot.refusal for snapshot in snapshots]
        if any(refusals):
            self._refused(refusals)
        return self.refusal

    async def refusal_behind(self, line: Line, level: int) -> Refusal:
        """Return what to tell the call for being behind a blocked `line` of `level`."""
        return self._behind(line, level, await self._peek([PASSING_BY] * len(self.levels)))

    def hint_behind(self, line: Line, level: int) -> Refusal:
        """Return what `line` alone says of the wait."""
        due, theirs = line.due, line.refusal
        wait = 0 if due is None else max(0, due - self.clock_owner().home.clock.now())
        self.blamed = level
        self.refusal = Refusal(wait, theirs.rule if theirs else None, LINE)
        return self.refusal

    def clock_owner(self) -> Level:
        """Return the level whose clock times the call's waits: the first that was given one."""
        levels = self.levels
        return next((level for level in levels if level.core.storage.clock), levels[0])

    def withdraw(self, levels: Sequence[Level]) -> None:
        """Give back whatever `levels` may have granted, and take away the call's ticket."""
        parts: list[Part] = []
        for level in levels:
            take, receipt, issuer = level.take, level.receipt, level.issuer
            level.receipt = None
            if take and take.call_id:
                accounts = issuer if receipt else level.home.accounts
                parts.append((accounts, level.key, undoing(take, receipt)))
        for group in in_groups(parts):
            group[0][0].post(group)
        for level in levels:
            if level.take:
                level.take = None
                level.wake_line()

    def _refused(self, verdicts: Sequence[Any]) -> Refusal:
        refusals = [(at, each) for at, each in enumerate(verdicts) if isinstance(each, Refusal)]
        self.stopped_at, lowest = refusals[0]
        self.blamed, self.refusal = max(refusals, key=lambda each: each[1].wait)
        for at, level in enumerate(self.levels):
            take = level.take
            has_ticket = take and take.standing.role in (JOINS, LEADS)
            if not (has_ticket and at == self.stopped_at and level.home.accounts.is_shared):
                level.take = None
        return lowest

    def _behind(self, line: Line, level: int, snapshots: Sequence[Snapshot]) -> Refusal:
        longest = self.hint_behind(line, level)
        for at, snapshot in enumerate(snapshots):
            if (own := snapshot.refusal) and own.wait >= longest.wait:
                self.blamed, longest = at, Refusal(own.wait, own.rule, LINE)
        self.refusal = longest
        return longest

    async def _peek(self, standings: Sequence[Standing]) -> list[Snapshot]:
        parts: list[Part] = []
        for level, standing in zip(self.levels, standings, strict=True):
            own = _SKIPPING if level.charges.exempt else standing
            parts.append((level.home.accounts, level.key, Peek(Take(level.charges, standing=own))))
        snapshots: list[Snapshot] = []
        for group in in_groups(parts):
            snapshots += await group[0][0].run(group, self.is_async)
        return snapshots

    def _look_at_lines(self) -> tuple[list[Standing], tuple[Line, int] | None]:
        """Return how a newcomer stands at each level, and the first blocked line in its way."""
        levels, priority = self.levels, self.priority
        standings = [Standing(priority=priority) if priority else PASSING_BY] * len(levels)
        if not any(level.key in level.home.lines for level in levels):
            return standings, None
        with lines.lock:
            lines.hear_from(loop := running_loop() if self.is_async else None)
            for stop in stops_of(levels, self.terms.has_end):
                if line := stop.line():
                    patrol(line, loop)
                if not line or line.top_priority() < priority:
                    continue
                if line.refusal:
                    return standings, (line, stop.level)
                # The line is flowing, so there may well be room for all of it and this call too.
                if not standings[stop.level].ahead:
                    ahead = dict(line.costs)
                    standings[stop.level] = Standing(PASSES_BY, priority, 0, ahead, line.slots)
        return standings, None
