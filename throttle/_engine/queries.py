"""Questions that spend nothing: how a key stands, and how long more calls would take."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

from .._model import causes
from .._model.checks import SECOND, Cost
from .._model.operations import (
    PASSING_BY,
    SKIPPING,
    Acquire,
    Blocker,
    Inspect,
    Position,
    Rejection,
    Role,
    Snapshot,
)
from .._model.results import RuleStatus, Status
from .._system.clock import WaitClock
from .._system.sleepers import running_loop
from ..stores.base import Command, in_groups
from .core import Core
from .forecast import time_under_rules
from .level import Level, begin_reading_settings, clock_of, have_settings_changed, stages_of
from .queue import WaitQueue, pass_over_stalled, scheduler


async def snapshots_of(
    levels: Sequence[Level],
    cost: Cost,
    is_async: bool = False,
    positions: Sequence[Position] | None = None,
    is_call: bool = False,
) -> list[Snapshot]:
    """Return how a call would stand at each level. Only a call reports its process to the store."""
    version = begin_reading_settings(levels, is_call)
    snapshots = await _inspect(levels, cost, is_async, positions)
    if version is not None and await have_settings_changed(levels, version, is_async):
        snapshots = await _inspect(levels, cost, is_async, positions)
    return snapshots


async def _inspect(
    levels: Sequence[Level], cost: Cost, is_async: bool, positions: Sequence[Position] | None
) -> list[Snapshot]:
    by_settings, commands = [level.held_back(cost, query=True) for level in levels], []
    for at, level in enumerate(levels):
        own = SKIPPING if level.charges.exempt else positions[at] if positions else PASSING_BY
        acquire = Acquire(level.charges, position=own, learning=level.question())
        commands.append(Command(level.backend, level.key, Inspect(acquire)))
    snapshots: list[Snapshot] = []
    for group in in_groups(commands):
        snapshots += await group[0].backend.execute(group, is_async)
    for at, (snapshot, held) in enumerate(zip(snapshots, by_settings, strict=True)):
        if held and (
            held.rule or held.wait > (snapshot.rejection.wait if snapshot.rejection else 0)
        ):
            snapshot.rejection = held
        if held and not held.rule:
            snapshot.paused_for = max(snapshot.paused_for, held.wait)
        if snapshot.rejection:
            snapshot.rejection.level = at
    return snapshots


def look_at_queues(
    levels: Sequence[Level], priority: int, has_end: bool, is_async: bool
) -> tuple[list[Position], Rejection | None]:
    """Return a newcomer's position at each level, and a rejection if a blocked queue is ahead."""
    positions = [Position(priority=priority) if priority else PASSING_BY] * len(levels)
    if not any(level.callers.queues for level in levels):
        return positions, None
    with scheduler.lock:
        scheduler.resume_loop(loop := running_loop() if is_async else None)
        for stage in stages_of(levels, has_end):
            if queue := stage.queue():
                pass_over_stalled(queue, loop)
            if not queue or queue.top_priority() < priority:
                continue
            if queue.rejection and not queue.rejection.is_advisory:
                return positions, queued_behind(queue, stage.level, clock_of(levels))
            # The queue is flowing, so there may well be room for all of it and this call too.
            if not positions[stage.level].ahead:
                ahead = dict(queue.costs)
                positions[stage.level] = Position(Role.PASSES_BY, priority, 0, ahead, queue.slots)
    return positions, None


def queued_behind(queue: WaitQueue, level: int, clock: WaitClock) -> Rejection:
    """Return what a blocked queue alone says of the wait."""
    wait = 0 if queue.due is None else max(0, queue.due - clock.now())
    first = queue.rejection or Rejection(0, cause=causes.QUEUE)
    return replace(first, wait=wait, blocker=Blocker.QUEUE, recheck=0, subqueue=0, level=level)


def longest_behind(queued: Rejection, snapshots: Sequence[Snapshot]) -> Rejection:
    """Return what to tell a call that is `queued`, and may have a longer wait of its own."""
    for own in (snapshot.rejection for snapshot in snapshots):
        if own and own.wait >= queued.wait:
            queued = replace(own, blocker=Blocker.QUEUE, recheck=0, subqueue=0)
    return queued


async def preview(levels: Sequence[Level], cost: Cost, is_async: bool) -> Rejection | None:
    """Return what a call that will not wait would be told."""
    positions, queued = look_at_queues(levels, 0, False, is_async)
    snapshots = await snapshots_of(levels, cost, is_async, positions)
    if queued:
        return longest_behind(queued, snapshots)
    rejections = (snapshot.rejection for snapshot in snapshots if snapshot.rejection)
    return max(rejections, key=attrgetter("wait"), default=None)


async def status_of(core: Core, key: Hashable, tier: str | None, is_async: bool) -> Status:
    """Return a key's standing at one limiter."""
    level = Level(core, key, 1, tier, query=True)
    (snapshot,) = await snapshots_of([level], 1, is_async)
    usage, table = zip(level.rule_set.rules, snapshot.usage, strict=False), level.callers.queues
    key = level.key
    waiting = scheduler.count(table, key) + [*level.callers.backing_off.values()].count(key)
    return Status(
        tuple(RuleStatus(rule, remaining, reset / SECOND) for rule, (remaining, reset) in usage),
        snapshot.in_flight,
        waiting,
        snapshot.paused_for / SECOND,
        snapshot.learned,
        snapshot.rejection.reason if snapshot.rejection else scheduler.reason(table, key),
        waiting + await level.backend.settings.waiting_elsewhere(key, is_async),
    )


async def time_for(calls: int, levels: list[Level], cost: Cost) -> float | None:
    """Return about how many seconds it would take until the last of `calls` more has started."""
    times: list[int] = []
    snapshots, below = await snapshots_of(levels, cost), None
    paused_for = max(snapshot.paused_for for snapshot in snapshots)
    for level in levels:
        calls += await level.backend.settings.waiting_elsewhere(level.key, False)
        calls += (
            _turns_beside(below, level, calls)
            if below
            else scheduler.count(level.callers.queues, level.key)
        )
        if level.charges.items:
            times.append(await time_under_rules(level, calls, cost, paused_for))
        if level.charges.learns:
            inspect = Inspect(Acquire(level.charges, learning=level.question()), calls)
            backend = level.backend
            (found,) = await backend.execute([Command(backend, level.key, inspect)], False)
            times += [] if found.learned_wait is None else [found.learned_wait + paused_for]
        below = level
    return max(times) / SECOND if times else paused_for / SECOND or None


def _turns_beside(own: Level, parent: Level, calls: int) -> int:
    """Count the other calls that would pass a parent meanwhile, since keys take turns there."""
    others = [scheduler.count(parent.callers.queues, parent.key, own_only=True)]
    for child in parent.core.children():
        for key, count, _ in child.waiters():
            is_own = child.callers.queues is own.callers.queues and key == own.key
            if not is_own and child.parent_key_of(key) == parent.key:
                others.append(count)
    return sum(min(count, calls) for count in others)
