"""A learner as text, and back. That text is only a cache, and no part of the stored formats."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any
from zlib import crc32

from .._model import causes
from . import tuning
from .backoff import Backoff, Stop
from .directory import Directory, Group, Route
from .gates import UNLIMITED, Bucket, Gate, Log
from .inferred import Inference, Limit, Test
from .learner import Learner
from .models import Model, Pace, Refusals, Slots, Window
from .observations import History, Timing
from .reported import ReportedQuota
from .scouting import Scouting
from .slow_start import SlowStart

_TYPES: list[Any] = [
    *(Learner, Directory, Group, Route, SlowStart, ReportedQuota, Backoff, Stop, Scouting),
    *(Inference, Refusals, Limit, Test, Window, Pace, Slots, History, Timing, Gate, Bucket, Log),
]
_KEPT = {cls: [name for name in cls.__slots__ if name != "gates"] for cls in _TYPES}

# Any change to the fields makes a new version. Change the text too, if a field's meaning changes.
_VERSION = crc32(f"1 {list(_KEPT.values())}".encode())


def _as_json(value: Any) -> dict[str, Any]:
    assert is_dataclass(value)
    return {str(_TYPES.index(type(value))): [getattr(value, name) for name in _KEPT[type(value)]]}


def _from_json(found: dict[str, Any]) -> Any:
    ((number, fields),) = found.items()
    cls = _TYPES[int(number)]
    return cls(**dict(zip(_KEPT[cls], fields, strict=True)))


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_as_json).encode
_decode = json.JSONDecoder(object_hook=_from_json).decode


def dump(learner: Learner) -> str:
    """Return the learner's state."""
    return _encode([_VERSION, learner])


def load(scope: Mapping[str, Any], is_whole_key: bool) -> Learner:
    """Return a stored scope's learner. If that cannot be read, begin one at the scope's gates."""
    state = scope.get("state", "")
    try:
        if state.startswith(f"[{_VERSION},") and isinstance(learner := _decode(state)[1], Learner):
            return learner
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError):
        pass
    learner, at = Learner.of_a_key() if is_whole_key else Learner(), scope["active_at"]
    learner.asked_until = scope.get("blocked_until", 0.0)
    for gate in map(Gate.decode, scope["gates"]):
        if gate.cause == causes.QUOTA:
            learner.quotas.append(_quota_behind(gate, at))
        elif gate.cause in (causes.RETRY_AFTER, causes.BACKOFF) and gate.bucket:
            learner.asked_until = max(learner.asked_until, gate.bucket.opens)
        elif model := _model_behind(gate, at):
            credit = max(tuning.LEAST_CREDIT, tuning.FEW / model.rate)
            learner.inference.limit = Limit(model, credit, credit, at)
    learner.choose_gates()
    return learner


def _quota_behind(gate: Gate, at: float) -> ReportedQuota:
    bucket = gate.bucket
    assert bucket
    limit = bucket.size + bucket.probes
    full_at = bucket.opens + (0 if bucket.probes else (limit - bucket.level) / bucket.rate)
    window = gate.log.span if gate.log else limit / bucket.rate if bucket.probes else 0.0
    longest = max(window, full_at - at, 1.0)
    return ReportedQuota(gate, limit, window, longest, full_at, not bucket.probes)


def _model_behind(gate: Gate, at: float) -> Model | None:
    log, bucket = gate.log, gate.bucket
    if gate.cause == causes.CONCURRENCY and log and log.size < UNLIMITED:
        return Slots.of(log.size, log, log.span / tuning.PATIENCE)
    if gate.cause == causes.PACE and log:
        return Window(int(log.size), round(log.span), Gate(gate.cause, log=log))
    return Pace(bucket.rate, gate) if gate.cause == causes.PACE and bucket else None


def scope_from_learner(old: Any) -> dict[str, Any]:
    """Return as a stored scope the learner that an account had before there were scopes."""
    gates, pacer = [], old["pacer"]
    for quota in old["beliefs"]:
        level, limit, rate = quota["level"], quota["limit"], quota["rate"]
        bucket = Bucket(level, quota["at"], rate, limit)
        if not rate:
            rate = max(limit, 1) / max(quota["longest"], quota["window"], 1)
            bucket = Bucket(max(level, 0), quota["reset_at"], rate, max(limit - 1, 0), True)
        gates.append(
            Gate(causes.QUOTA, bucket, None, quota["name"], quota["unit"], quota["average"])
        )
    if pacer["plateau"] and pacer["rate"]:  # With no plateau, it had met no refusal.
        gates.append(Gate(causes.PACE, Bucket(0, old["active_at"], pacer["rate"], 1)))
    return {
        "born": old["origin"],
        "origin": old["origin"],
        "active_at": old["active_at"],
        "blocked_until": pacer["blocked_until"],
        "gates": [gate.encode() for gate in gates],
    }
