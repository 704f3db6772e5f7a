"""From what earlier releases stored in SQL to today's state of an account, as plain values.

The others are in redis/lua/migrations.lua and _model/pickles.py. docs/formats.md has the formats.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ..._model import causes
from ..._model.charges import rate_for
from ..._model.timers import Timer

State = dict[str, Any]


def state_from_sqlite_1(old: State, pages: Sequence[tuple[str, str]]) -> State:
    """Convert an account of SQLite format 1. `pages` has (rate id, items), in order."""
    state: State = {name: old[name] for name in ("at", "pause", "epoch") if name in old}
    state["meters"] = [_meter_from_sqlite_1(pages, *fields) for fields in old["meters"]]
    holds = [
        Timer(ends, call_id, since, (is_running, amounts))
        for call_id, since, ends, is_running, amounts in old.get("holds", ())
    ]
    slots = [Timer(ends, call_id, since) for call_id, (since, ends) in old.get("slots", ())]
    if holds:
        state["held"] = [_held(holds, *numbers) for numbers in old["held"]]
    if slots:
        state["slots"] = 0
    state["timers"] = {
        kind: (len(timers), min(timers).ends, max(timers).ends, timers)
        for kind, timers in (("hold", holds), ("slot", slots))
        if timers
    }
    return state


def _meter_from_sqlite_1(
    pages: Sequence[tuple[str, str]], rate_id: str, count: int, size: int, *fields: Any
) -> list[Any]:
    rate = rate_for(rate_id, count, size)
    if rate.algorithm == "token_bucket":
        return [rate_id, count, size, *fields]
    if rate.algorithm == "fixed_window":
        closes, used = fields
        return [rate_id, count, size, closes - rate.window, closes, used]
    head, base, total, items, *paging = fields
    if paging:
        start, tail_start, _ = paging
        paged = [item for id_, page in pages if id_ == rate_id for item in json.loads(page)]
        items, head = paged + items, head + start - (tail_start - len(paged))
    log = [number for at in range(head, len(items), 2) for number in (items[at], items[at + 1], 0)]
    return [rate_id, count, size, base, total, 0, 0, [log]]


def _held(holds: Iterable[Timer], rate_id: str, count: int, size: int) -> list[Any]:
    total = running = 0
    for is_running, amounts in (hold.about for hold in holds):
        total += amounts.get(rate_id, 0)
        running += amounts.get(rate_id, 0) if is_running else 0
    return [rate_id, count, size, total, running]


def upgrade_state(state: State) -> State | None:
    """Bring a state of 0.2 up to date, in place. Return its learner, as a stored scope."""
    if state.get("slots") is True:
        state["slots"] = state["at"]
    with suppress(LookupError, TypeError):
        return _scope_from(state["learner"])
    return None


def _scope_from(learner: State) -> State:
    limits, pacer = [], learner["pacer"]
    for quota in learner["beliefs"]:
        level, size, rate = quota["level"], quota["limit"], quota["rate"]
        bucket = [level, quota["at"], rate, size]
        if not rate:
            rate = max(size, 1) / max(quota["longest"], quota["window"], 1)
            bucket = [max(level, 0), quota["reset_at"], rate, max(size - 1, 0), True]
        limits.append([causes.QUOTA, bucket, None, quota["name"], quota["unit"], quota["average"]])
    if pacer["plateau"] and pacer["rate"]:  # With no plateau, it had met no refusal.
        limits.append([causes.PACE, [0, learner["active_at"], pacer["rate"], 1], None])
    return {
        "born": learner["origin"],
        "origin": learner["origin"],
        "active_at": learner["active_at"],
        "blocked_until": pacer["blocked_until"],
        "gates": limits,
    }
