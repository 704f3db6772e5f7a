"""A learner as text, and back. That text is only a cache, and no part of the stored formats."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import is_dataclass
from typing import Any
from zlib import crc32

from .._model import causes
from .._model.allowance import Bucket, Gate, Log
from .evidence import History
from .hidden import Pace, Refusals, Slots, Window
from .learner import Learner
from .phases import Calm, Stop
from .shown import ShownQuota

_TYPES: list[Any] = [
    *(Learner, Calm, Stop, History, Refusals),
    *(ShownQuota, Window, Pace, Slots, Gate, Bucket, Log),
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


def load(state: str, gates: Iterable[Gate], at: float) -> Learner:
    """Return the learner in `state`. If that cannot be read, return one that begins at `gates`."""
    try:
        version, learner = _decode(state)
        if version == _VERSION and isinstance(learner, Learner):
            return learner
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError):
        pass
    quotas, model = [], None
    for gate in gates:
        if gate.cause == causes.QUOTA and (bucket := gate.bucket):
            limit = bucket.size + bucket.probes
            full_at = bucket.opens + (0 if bucket.probes else (limit - bucket.level) / bucket.rate)
            window = limit / bucket.rate if bucket.probes else 0.0
            longest = max(window, full_at - at, 1.0)
            quotas.append(ShownQuota(gate, limit, window, longest, full_at, not bucket.probes))
        elif gate.cause == causes.PACE:
            rate = gate.bucket.rate if gate.bucket else gate.log and gate.log.size / gate.log.span
            model = Pace.of(rate or 0.0, 1, at)
    return Learner(quotas=quotas, model=model)
