"""Asking the stores to admit one call: at every level, or at none."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from .._model import causes
from .._model.checks import Cost
from .._model.errors import StoreUnavailable
from .._model.operations import (
    PASSING_BY,
    Acquire,
    Blocker,
    Grant,
    Inspect,
    Position,
    Rejection,
    Role,
    Snapshot,
    undoing,
)
from .._system.process import process
from .._system.sleepers import running_loop
from ..stores.base import Command, in_groups
from .level import Level, stages_of
from .line import scheduler
from .options import QUERY, CallOptions
from .places import WaitQueue
from .watchdog import patrol

Asking = Coroutine[Any, Any, Rejection | None]

_SKIPPING = Position(Role.SKIPS)


class Admission:
    """One call's request.

    After a rejection, `stopped_at` is the lowest level that rejected, where the call would wait,
    and `blamed` is the one with the longest wait.
    """

    # Most calls leave these as they are, and so need not set them.
    is_async = False
    stopped_at = blamed = 0
    waited_for_vendor = 0
    rejection: Rejection | None = None  # that of `blamed`

    def __init__(
        self, levels: list[Level], cost: Cost, priority: int, options: CallOptions
    ) -> None:
        self.levels = levels
        self.cost = cost
        self.priority = priority
        self.options = options
        self.id = self.order = self.arrival = process.next_id()  # Each attempt has a new id.
        self.needs_io = levels[0].core.needs_io

    def acquire_for(
        self, level: Level, position: Position, is_patient: bool, may_go_back: bool = False
    ) -> Acquire:
        """Return what asks `level` for the call, under the rules now in force."""
        if level.policy is not level.core.policy:
            level.follow_policy(self.cost)
        options, charges = self.options, level.charges
        hold, refundable = options.first_hold, options.refundable or may_go_back
        slots, reports, question = 0, False, level.learning and level.question(options, is_patient)
        if options.has_end:
            slots, reports = 0 if level.slot else level.policy.max_in_flight, charges.learns
        call_id = self.id if hold or slots or refundable or reports or position.role else 0
        level.acquire = acquire = Acquire(
            charges, call_id, hold, slots, refundable, position, question, level.subqueue
        )
        return acquire

    def ask_at_once(self) -> Rejection | None:
        """Do as `ask`, for a call whose limiter `is_simple`."""
        level = self.levels[0]
        acquire = self.acquire_for(level, PASSING_BY, self.options.is_patient)
        result = level.issuer.execute_now(level.key, acquire)
        if type(result) is Rejection:
            self.rejection, level.acquire = result, None
            return result
        level.grant = result
        return None

    def ask(
        self,
        positions: Sequence[Position],
        is_patient: bool,
        once_sent: Callable[[], None] | None = None,
    ) -> Asking:
        """Ask once. It gives the rejection of the level that the call is `stopped_at`."""
        version = self._begin_reading_settings()
        if version is None:
            return self._ask(positions, is_patient, once_sent, False)
        return self._ask_by_old_settings(positions, is_patient, once_sent, version)

    async def _ask_by_old_settings(
        self,
        positions: Sequence[Position],
        is_patient: bool,
        once_sent: Callable[[], None] | None,
        version: int,
    ) -> Rejection | None:
        rejection = await self._ask(positions, is_patient, once_sent, True)
        if version == await self._finish_reading_settings():
            return rejection
        self.withdraw(self.levels)  # It was judged by settings that no longer hold.
        return await self._ask(positions, is_patient, None, False)

    async def _ask(
        self,
        positions: Sequence[Position],
        is_patient: bool,
        once_sent: Callable[[], None] | None,
        may_go_back: bool,
    ) -> Rejection | None:
        levels, has_settings, skips = self.levels, False, False
        for level in levels:
            has_settings = has_settings or bool(level.backend.settings.in_force)
            skips = skips or level.slot is not None
        if has_settings and any(held := self._held_back(query=False)):
            self.withdraw(levels)
            return self._rejected(held)
        # What a task or an earlier store was granted may have to be given back, too.
        may_go_back = may_go_back or (self.needs_io and (self.is_async or len(levels) > 1))
        results: list[Any] = []
        commands: list[Command] = []
        for at, level in enumerate(levels):
            own = _SKIPPING if skips or level.charges.exempt else positions[at]
            acquire = self.acquire_for(level, own, is_patient, may_go_back)
            commands.append(Command(level.backend, level.key, acquire))
        for group in in_groups(commands):
            first = len(results)
            try:
                results += await group[0].backend.execute(group, self.is_async, once_sent)
            except StoreUnavailable:
                self.stopped_at = first
                for level in levels[first:]:
                    level.acquire = None  # The batcher undoes these.
                raise
            if not isinstance(results[-1], Grant):
                self.withdraw(levels[:first])
                return self._rejected(results)
            for at in range(first, len(results)):
                level, grant = levels[at], results[at]
                level.grant, level.issuer = grant, level.backend.issuer_of(grant)
        return None

    def pass_by(self) -> Asking:
        """Ask as one who will not wait, and so must not overtake those who do."""
        positions, blocked = self._look_at_queues()
        return self.rejection_behind(*blocked) if blocked else self.ask(positions, False)

    async def preview(self) -> Rejection | None:
        """Return what `pass_by` would be told, and spend nothing."""
        positions, blocked = self._look_at_queues()
        rejections = [snapshot.rejection for snapshot in await self.inspect(positions)]
        if blocked:
            return self._behind(*blocked, rejections)
        if any(rejections):
            self._rejected(rejections)
        return self.rejection

    async def inspect(self, positions: Sequence[Position] | None = None) -> list[Snapshot]:
        """Return how the call stands at each level."""
        version = self._begin_reading_settings()
        snapshots = await self._inspect(positions)
        if version is not None and version != await self._finish_reading_settings():
            snapshots = await self._inspect(positions)
        return snapshots

    async def _inspect(self, positions: Sequence[Position] | None) -> list[Snapshot]:
        held, commands = self._held_back(query=True), []
        for at, level in enumerate(self.levels):
            own = _SKIPPING if level.charges.exempt else positions[at] if positions else PASSING_BY
            acquire = Acquire(level.charges, position=own, learning=level.question())
            commands.append(Command(level.backend, level.key, Inspect(acquire)))
        snapshots: list[Snapshot] = []
        for group in in_groups(commands):
            snapshots += await group[0].backend.execute(group, self.is_async)
        for snapshot, stop in zip(snapshots, held, strict=True):
            if stop and (
                stop.rule or stop.wait > (snapshot.rejection.wait if snapshot.rejection else 0)
            ):
                snapshot.rejection = stop
            if stop and not stop.rule:
                snapshot.paused_for = max(snapshot.paused_for, stop.wait)
        return snapshots

    async def rejection_behind(self, queue: WaitQueue, level: int) -> Rejection:
        """Return what to tell the call for being behind a blocked `queue` of `level`."""
        return self._behind(queue, level, [snapshot.rejection for snapshot in await self.inspect()])

    def hint_behind(self, queue: WaitQueue, level: int) -> Rejection:
        """Return what `queue` alone says of the wait."""
        wait = (
            0
            if queue.due is None
            else max(0, queue.due - self.clock_owner().backend.wait_clock.now())
        )
        self.blamed, self.rejection = level, _in_queue(queue.rejection, wait)
        return self.rejection

    def clock_owner(self) -> Level:
        """Return the level whose clock times the call's waits: the first that was given one."""
        for level in self.levels:
            if level.core.config.clock:
                return level
        return self.levels[0]

    def withdraw(self, levels: Sequence[Level]) -> None:
        """Give back whatever `levels` may have granted, and leave the remote queue."""
        commands: list[Command] = []
        for level in levels:
            acquire, grant, issuer = level.acquire, level.grant, level.issuer
            level.grant = None
            if acquire and acquire.call_id:
                backend = issuer if grant else level.backend
                commands.append(Command(backend, level.key, undoing(acquire, grant)))
        for group in in_groups(commands):
            group[0].backend.send_later(group)
        for level in levels:
            if level.acquire:
                level.acquire = None
                level.wake_queue(but=self.order)

    def _begin_reading_settings(self) -> int | None:
        """Send for the records that are due. If any is too old to go by, return their version."""
        version, is_old = 0, False
        if self.needs_io:
            for level in self.levels:
                settings = level.backend.settings
                is_old |= settings.begin_reading(self.options is not QUERY)
                version += settings.version
        return version if is_old else None

    async def _finish_reading_settings(self) -> int:
        for level in self.levels:
            await level.backend.settings.finish_reading(self.is_async)
        return sum(level.backend.settings.version for level in self.levels)

    def _held_back(self, query: bool) -> list[Rejection | None]:
        """Return what stops the call at each level, with no need to ask."""
        return [level.held_back(self.cost, query) for level in self.levels]

    def _rejected(self, results: Sequence[Any]) -> Rejection:
        rejections = {at: each for at, each in enumerate(results) if isinstance(each, Rejection)}
        self.stopped_at = min(rejections)
        self.blamed = max(rejections, key=lambda at: rejections[at].wait)
        self.rejection = rejections[self.blamed]
        for at, level in enumerate(self.levels):
            is_in_remote_queue = level.acquire and level.acquire.position.role in (
                Role.JOINS,
                Role.LEADS,
            )
            if not (is_in_remote_queue and at == self.stopped_at and level.backend.needs_io):
                level.acquire = None
        return rejections[self.stopped_at]

    def _behind(
        self, queue: WaitQueue, level: int, rejections: Sequence[Rejection | None]
    ) -> Rejection:
        longest = self.hint_behind(queue, level)
        for at, own in enumerate(rejections):
            if own and own.wait >= longest.wait:
                self.blamed, longest = at, _in_queue(own, own.wait)
        self.rejection = longest
        return longest

    def _look_at_queues(self) -> tuple[list[Position], tuple[WaitQueue, int] | None]:
        """Return how a newcomer stands at each level, and the first blocked queue in its way."""
        levels, priority = self.levels, self.priority
        positions = [Position(priority=priority) if priority else PASSING_BY] * len(levels)
        if not any(level.key in level.callers.queues for level in levels):
            return positions, None
        stages = stages_of(levels, self.options.has_end)
        with scheduler.lock:
            scheduler.hear_from(loop := running_loop() if self.is_async else None)
            for stage in stages:
                if queue := stage.queue():
                    patrol(queue, loop)
                if not queue or queue.top_priority() < priority:
                    continue
                if queue.rejection and not queue.rejection.is_advisory:
                    return positions, (queue, stage.level)
                # The queue is flowing, so there may well be room for all of it and this call too.
                if not positions[stage.level].ahead:
                    ahead = dict(queue.costs)
                    positions[stage.level] = Position(
                        Role.PASSES_BY, priority, 0, ahead, queue.slots
                    )
        return positions, None


def _in_queue(first: Rejection | None, wait: int) -> Rejection:
    """Return a rejection for being in a queue, which `first` holds up."""
    if first is None:
        return Rejection(wait, None, Blocker.QUEUE, 0, causes.QUEUE)
    rejection = Rejection(wait, first.rule, Blocker.QUEUE, 0, first.cause, first.name)
    rejection.hint = first.hint
    return rejection
