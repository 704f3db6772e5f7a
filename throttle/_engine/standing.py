"""Questions that spend nothing: how a key stands, and how long more calls would take."""

from __future__ import annotations

from collections.abc import Hashable

from .._model.checks import SECOND, Cost
from .._model.operations import Peek, Snapshot, Take
from .._model.results import RuleStatus, Status
from ..stores.base import Part
from .admission import Admission
from .core import Core
from .forecast import time_under_rules
from .level import Level
from .line import lines
from .terms import QUERY


async def snapshots_of(levels: list[Level], cost: Cost, is_async: bool = False) -> list[Snapshot]:
    """Return how a call would stand at each level."""
    query = Admission(levels, cost, 0, QUERY)
    query.is_async = is_async
    return await query.peek()


async def status_of(core: Core, key: Hashable, tier: str | None, is_async: bool) -> Status:
    """Return a key's standing at one limiter."""
    level = Level(core, key, 1, tier, query=True)
    (snapshot,) = await snapshots_of([level], 1, is_async)
    usage, table = zip(level.tier.rules, snapshot.usage, strict=False), level.home.lines
    key = level.key
    waiting = lines.count(table, key) + [*level.home.traffic.backing_off.values()].count(key)
    return Status(
        tuple(RuleStatus(rule, remaining, reset / SECOND) for rule, (remaining, reset) in usage),
        snapshot.in_flight,
        waiting,
        snapshot.paused_for / SECOND,
        snapshot.learned,
        snapshot.refusal.reason if snapshot.refusal else lines.reason(table, key),
        waiting + await level.home.accounts.record.waiting_elsewhere(key, is_async),
    )


async def time_for(calls: int, levels: list[Level], cost: Cost) -> float | None:
    """Return about how many seconds it would take until the last of `calls` more has started."""
    times: list[int] = []
    snapshots, below = await snapshots_of(levels, cost), None
    paused_for = max(snapshot.paused_for for snapshot in snapshots)
    for level in levels:
        calls += await level.home.accounts.record.waiting_elsewhere(level.key, False)
        calls += (
            _turns_beside(below, level, calls)
            if below
            else lines.count(level.home.lines, level.key)
        )
        if level.charges.items:
            times.append(await time_under_rules(level, calls, cost, paused_for))
        if level.charges.learns:
            peek = Peek(Take(level.charges, learning=level.question()), calls)
            accounts = level.home.accounts
            (found,) = await accounts.run([Part(accounts, level.key, peek)], False)
            times += [] if found.learned_wait is None else [found.learned_wait + paused_for]
        below = level
    return max(times) / SECOND if times else paused_for / SECOND or None


def _turns_beside(own: Level, parent: Level, calls: int) -> int:
    """Count the other calls that would pass a parent meanwhile, since keys take turns there."""
    others = [lines.count(parent.home.lines, parent.key, own_only=True)]
    for child in parent.core.children():
        for key, count, _ in child.waiters():
            is_own = child.home.lines is own.home.lines and key == own.key
            if not is_own and child.parent_key_of(key) == parent.key:
                others.append(count)
    return sum(min(count, calls) for count in others)
