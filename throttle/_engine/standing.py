"""Questions that spend nothing: how a key stands, and how long more calls would take."""

from __future__ import annotations

from collections.abc import Hashable

from .._model.charges import Charges, Rate
from .._model.checks import SECOND, Cost
from .._model.operations import SKIPS, Peek, Snapshot, Standing, Take
from .._model.results import RuleStatus, Status
from .._model.rule import Rule
from ..stores.base import Part
from .admission import Admission
from .core import Core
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
    usage, table = zip(level.tier.rules, snapshot.usage, strict=True), level.home.lines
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
    for level, snapshot in zip(levels, snapshots, strict=True):
        calls += await level.home.accounts.record.waiting_elsewhere(level.key, False)
        calls += (
            _turns_beside(below, level, calls)
            if below
            else lines.count(level.home.lines, level.key)
        )
        for (rule, rate, _, amount), (left, _) in zip(
            level.charges.items, snapshot.usage, strict=True
        ):
            times.append(await _time_under(level, rule, rate, calls * amount, left))
        if level.charges.learns:
            peek = Peek(Take(level.charges, learning=level.question()), calls)
            learned = (await _ask(level, peek)).learned_wait
            times += [] if learned is None else [learned]
        below = level
    paused_for = max(snapshot.paused_for for snapshot in snapshots)
    if not times:
        return paused_for / SECOND or None
    return (max(times) + paused_for) / SECOND


def _turns_beside(own: Level, parent: Level, calls: int) -> int:
    """Count the other calls that would pass a parent meanwhile, since keys take turns there."""
    others = [lines.count(parent.home.lines, parent.key, own_only=True)]
    for child in parent.core.children():
        for key, count, _ in child.waiters():
            is_own = child.home.lines is own.home.lines and key == own.key
            if not is_own and (child.parent_key(key) if child.parent_key else None) == parent.key:
                others.append(count)
    return sum(min(count, calls) for count in others)


async def _time_under(level: Level, rule: Rule, rate: Rate, need: int, left: int) -> int:
    if need <= left:
        return 0
    # All but the last window's worth pass in whole windows. The store knows when that would fit.
    last = min(need, rate.size) if rate.algorithm == "token_bucket" else (need - 1) % rate.size + 1
    charges = Charges([(rule, rate, None, last)], {rule.unit: last}, False, None)
    snapshot = await _ask(level, Peek(Take(charges, standing=Standing(SKIPS))))
    is_rules = snapshot.refusal is not None and snapshot.refusal.rule is not None
    return (need - last) * rate.window // rate.count + (
        snapshot.refusal.wait if snapshot.refusal and is_rules else 0
    )


async def _ask(level: Level, peek: Peek) -> Snapshot:
    accounts = level.home.accounts
    snapshot: Snapshot = (await accounts.run([Part(accounts, level.key, peek)], False))[0]
    return snapshot
