"""Questions that spend nothing: how a key stands, and how long more calls would take."""

from __future__ import annotations

from collections.abc import Hashable

from .._model.checks import SECOND, Cost
from .._model.operations import Acquire, Inspect, Snapshot
from .._model.results import RuleStatus, Status
from ..stores.base import Command
from .admission import Admission
from .core import Core
from .forecast import time_under_rules
from .level import Level
from .line import scheduler
from .options import QUERY


async def snapshots_of(levels: list[Level], cost: Cost, is_async: bool = False) -> list[Snapshot]:
    """Return how a call would stand at each level."""
    query = Admission(levels, cost, 0, QUERY)
    query.is_async = is_async
    return await query.inspect()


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
