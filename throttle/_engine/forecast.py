"""How long more calls would take under configured rules, found by playing them on a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._ledger.usage import NOBODY, Environment, Usage
from .._model.charges import Charge, Charges, Rate
from .._model.checks import MAX_WAIT, Cost
from .._model.operations import SKIPPING, Acquire, Inspect, Rejection, Snapshot
from .._model.rule import Rule
from .._system.clock import Timeline
from ..stores.base import Command
from .level import Level

_SAMPLES = 40  # of when a sliding window's usage runs out, which is then right to 2.5%
_MOST_STEPS = 4000  # that are played, so that an answer takes under a tenth of a second


class _Phase(NamedTuple):
    """What a call is charged, up to the time at which that `ends`."""

    ends: int
    items: Sequence[Charge]


async def time_under_rules(level: Level, calls: int, cost: Cost, paused_for: int) -> int:
    """Return the microseconds until the last of so many calls would start."""
    timeline, settings = Timeline(level.backend.clock), level.backend.settings
    now = timeline.now() + timeline.unix_offset()
    phases = [_Phase(now + MAX_WAIT, level.charges.items)]
    if ends := level.rule_set.ends:
        own = level.policy.charges_for(level.rule_set.own, cost, query=True)
        override_ends = now + max(ends.values()) - settings.now()
        phases = [_Phase(override_ends, level.charges.items), _Phase(now + MAX_WAIT, own.items)]
    past = [
        (rate, now - age, amount)
        for rule, main, burst, each in level.charges.items
        for rate in filter(None, (main, burst))
        for age, amount in await _usage_of(level, rule, rate, calls * each)
    ]
    return _last_start(past, phases, calls, now + paused_for) - now if calls else paused_for


async def _usage_of(level: Level, rule: Rule, rate: Rate, need: int) -> list[tuple[int, int]]:
    """Return the ages and amounts of charges that would leave a meter as the store's is."""
    backend = level.backend

    def asking_for(amount: int) -> Command[Snapshot]:
        charges = Charges([Charge(rule, rate, None, amount)], {rule.unit: 1}, False, None)
        return Command(backend, level.key, Inspect(Acquire(charges, position=SKIPPING)))

    (found,) = await backend.execute([asking_for(1)], False)
    left, reset_after = found.usage[0]
    if not (used := rate.size - left):
        return []
    if rate.algorithm == "token_bucket":  # It may be in debt.
        used = max(used, reset_after * rate.count // rate.window)
        return [(max(0, used * rate.window // rate.count - reset_after), used)]
    if rate.algorithm == "fixed_window":
        return [(0 if rate.calendar else rate.window - reset_after, used)]
    # Samples are counted back from the call that decides when the last one starts.
    step = -(-used // _SAMPLES)
    decides = (need - left - 1) % rate.size + 1
    freed = sorted({*range(step, used, step), min(decides, used), used})
    answers = await backend.execute([asking_for(left + each) for each in freed], False)
    waits = (each.rejection.wait if each.rejection else 0 for each in answers)
    return [
        (rate.window - min(wait, reset_after), each - before)
        for before, each, wait in zip([0, *freed], freed, waits, strict=False)
    ]


def _last_start(
    past: Sequence[tuple[Rate, int, int]], phases: Sequence[_Phase], calls: int, start: int
) -> int:
    usage, now, left = Usage(Environment()), start, calls
    for rate, at, amount in past:
        usage.charge(rate, at, amount, False)
    halfway_at, left_then = now, left
    for step in range(_MOST_STEPS):
        ends, items = next((each for each in phases if now < each.ends), phases[-1])
        acquire = _acquire_of(items, 1)
        usage.counted = acquire.charges.in_use  # so that it starts no rate from another's calls
        result = usage.fit_rules(acquire, now, NOBODY, False)
        if isinstance(result, Rejection):
            now = min(now + result.wait, max(ends, now + 1))
            continue
        rooms = (
            _room(usage, rate, now) // item.amount
            for rate, item in zip(result, items, strict=True)
            if item.amount
        )
        together = max(1, min(left, *rooms, left))
        usage.spend(_acquire_of(items, together), result, now)
        if not (left := left - together):
            return now
        if step <= _MOST_STEPS // 2:
            halfway_at, left_then = now, left

    # The rest go at the pace so far, unless a rule that has yet to bind is slower, or one ends.
    rules = {item.main.id for phase in phases for item in phase.items}
    at_this_pace = now + left * (now - halfway_at) // max(1, left_then - left)
    if len(phases) > 1 and now < phases[0].ends < at_this_pace:
        left -= left * (phases[0].ends - now) // (at_this_pace - now)
        return _last_start([], phases[1:], left, phases[0].ends)
    if len(rules) == 1:
        return at_this_pace
    alone = (
        [each._replace(items=[i for i in each.items if i.main.id == rule]) for each in phases]
        for rule in rules
    )
    return max(at_this_pace, *(_last_start(past, each, calls, start) for each in alone))


def _acquire_of(items: Sequence[Charge], calls: int) -> Acquire:
    scaled = [item._replace(amount=calls * item.amount) for item in items]
    return Acquire(Charges(scaled, {item.rule.unit: item.amount for item in scaled}, False, None))


def _room(usage: Usage, rate: Rate, now: int) -> int:
    meter = usage.meters.get(rate.id)
    return rate.size - (meter.used(now) if meter else 0)
