"""A store's limiters, known only by their records. What it returns is the output of `--json`."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from reprlib import repr as brief
from typing import Any, Self

from .._api.limiter import RateLimiter
from .._model.causes import plain_token
from .._model.charges import Charges, rate_for
from .._model.checks import MAX_DURATION, REQUESTS, SECOND, duration
from .._model.errors import LimiterRuleInvalidError, ThrottleError
from .._model.keys import Digest, digest_of
from .._model.operations import Note, Notes, Operation, Pause, Peek, Reset, Snapshot, Take
from .._model.rule import PERIODS, Rule, rules_from_json
from ..stores.letters import Address
from ..stores.record import LIMITER, OVERRIDE, PAUSE, Order, check_reason
from ..stores.shared import SharedStore, reopened
from ..stores.shared_record import processes_in, record_id
from ..stores.urls import store_from

_TIMEOUT = 3  # seconds. A person can wait longer than a call.
_MOST_LOOKED_AT = 500  # keys, so that a status neither takes long nor stalls the store
_LOOK_FOR = 0.5  # seconds
_MOST_SHOWN = 10
_DIGEST_SHOWN = 8  # hexadecimal digits
_FOREVER = MAX_DURATION // 2  # An order with so long left was given no duration.

_NO_OPTIONS: dict[str, Any] = {"rules": [], "tiers": {}, "units": None} | dict.fromkeys(
    ("rules_of", "learns", "max_in_flight", "within")
)
_ANY_CALL = Peek(Take(Charges([], {REQUESTS: 1}, True, None)))


class Fleet:
    """Reads and steers. It makes no file, table or limiter that is not there."""

    def __init__(self, url: str, options: dict[str, str]) -> None:
        store = store_from(url)
        if not isinstance(store, SharedStore):
            raise ThrottleError(
                "memory belongs to one process: name a SQLite, Redis or PostgreSQL store"
            )
        try:
            self._store, self._link = reopened(store, timeout=_TIMEOUT, **options)
        except TypeError:
            raise ThrottleError("--prefix is for Redis, and --table for PostgreSQL") from None
        self._link.driver.may_create = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._store.close()

    def limiters(self) -> list[dict[str, Any]]:
        """Describe each limiter."""
        names = sorted(name.decode(errors="replace") for name in self._link.digests_under("")[0])
        notes = self._link.run_all([(self._record_of(name), Note({}, None)) for name in names])
        return [_described(*each) for each in zip(names, notes, strict=True) if each[1]]

    def limiter(self, name: str, rules: Sequence[Rule] = ()) -> RateLimiter:
        """Return a limiter that shares the record and the accounts of a known one."""
        self._notes_of(name)
        return RateLimiter(rules=rules or None, learn=True, name=name, store=self._store)

    def status(self, name: str, key: str | None) -> dict[str, Any]:
        """Describe a limiter and its busiest keys, or one key."""
        notes = self._notes_of(name)
        waiters = _waiters_in(notes)
        if key is None:
            stored, is_complete = self._link.digests_under(name, "", _MOST_LOOKED_AT, _LOOK_FOR)
            digests = list(dict.fromkeys([*waiters, *stored]))
        else:
            digests, is_complete = self._digests_for(name, key, notes)[:1], True
        snapshots = dict(zip(digests, self._run(name, digests, _ANY_CALL), strict=True))
        busiest = sorted(
            digests,
            key=lambda each: (waiters.get(each, Counter()).total(), *_load(snapshots[each])),
            reverse=True,
        )
        keys = [
            self._key(name, notes, each, snapshots[each], waiters.get(each, Counter()))
            for each in busiest[:_MOST_SHOWN]
        ]
        return _described(name, notes) | {
            "keys": keys,
            "looked_at": len(digests),
            "is_complete": is_complete,
        }

    def override(
        self, name: str, rules: Sequence[Rule], seconds: float | None, reason: str
    ) -> None:
        """Do as `RateLimiter.override`."""
        units = _options_in(self._notes_of(name))["units"]
        for rule in rules if units else ():
            if rule.unit not in units:
                raise LimiterRuleInvalidError(
                    f"calls of {name!r} count {', '.join(units)}, so a rule on {rule.unit!r} would "
                    "limit nothing"
                )
        self.limiter(name).override(rules, duration=seconds, reason=reason)

    def pause(self, name: str, key: str | None, seconds: float, reason: str) -> None:
        """Pause one key, or all."""
        if key is None:
            self.limiter(name).pause_all(seconds, reason=reason)
        else:
            pause = Pause(duration(seconds, "the pause", least=1), check_reason(reason))
            self._run(name, self._digests_for(name, key, self._notes_of(name)), pause)

    def resume(self, name: str, key: str | None) -> None:
        """Undo `pause`."""
        if key is None:
            self.limiter(name).resume_all()
        else:
            self._run(name, self._digests_for(name, key, self._notes_of(name)), Pause(None))

    def reset(self, name: str, key: str | None, frees_slots: bool) -> None:
        """Reset one key, or all."""
        notes = self._notes_of(name)
        digests = (
            self._link.digests_under(name)[0]
            if key is None
            else self._digests_for(name, key, notes)
        )
        self._run(name, digests, Reset(frees_slots))

    def _record_of(self, name: str) -> Address:
        return Address(record_id(self._link, name), name, None)

    def _notes_of(self, name: str) -> Notes:
        is_a_name = name and name.isprintable()
        (notes,) = (
            self._link.run_all([(self._record_of(name), Note({}, None))]) if is_a_name else [{}]
        )
        if not notes:
            known = ", ".join(repr(each["name"]) for each in self.limiters()) or "none"
            raise ThrottleError(f"no limiter is called {brief(name)}. This store has: {known}")
        return notes  # type: ignore[no-any-return]

    def _run(self, name: str, digests: Sequence[bytes], operation: Operation) -> list[Any]:
        ids = (self._link.driver.id_of(name, digest) for digest in digests)
        return self._link.run_all([(Address(id_, name, None), operation) for id_ in ids])

    def _digests_for(self, name: str, text: str, notes: Notes) -> list[bytes]:
        """Return the keys that `text` stands for: those in use, or else all that it could be."""
        host, _, port = text.rpartition(":")
        keys: list[object] = [text]
        keys += (
            [(host.strip("[]").lower(), int(port))]
            if host and re.fullmatch(r"[0-9]{1,5}", port)
            else []
        )
        keys += [int(text)] if re.fullmatch(r"-?[0-9]{1,40}", text) else []
        digests, waiting = [*map(digest_of, keys)], _waiters_in(notes)
        snapshots = zip(digests, self._run(name, digests, _ANY_CALL), strict=True)
        in_use = [digest for digest, found in snapshots if digest in waiting or any(_load(found))]
        start = text.lower()
        if in_use or not re.fullmatch(rf"[0-9a-f]{{{_DIGEST_SHOWN},32}}", start):
            return in_use or digests
        known = {*waiting, digest_of(None), *self._link.digests_under(name, start)[0]}
        found = [digest for digest in known if digest.hex().startswith(start)]
        if len(found) != 1:
            many = f"{len(found)} keys' digests start so: give more, from status --json"
            raise ThrottleError(
                many if found else f"no key of {name!r} in use has that digest or text"
            )
        return found

    def _key(
        self, name: str, notes: Notes, digest: bytes, found: Snapshot, reasons: Counter[str]
    ) -> dict[str, Any]:
        override = Order.read(notes.get(OVERRIDE), 0)
        rules = override.rules if override else rules_from_json(_options_in(notes)["rules"])
        # Where the rules depend on the key, its meters say what they were.
        rules = rules or tuple(
            _rule_of(*meter[:3]) for meter in found.meters if meter[0].startswith("main")
        )
        limiter = RateLimiter(rules=rules or None, learn=True, name=name, store=self._store)
        status = limiter.status(Digest(digest))
        return {
            "key": digest.hex()[:_DIGEST_SHOWN],
            "digest": digest.hex(),
            "rules": [asdict(each) | {"rule": str(each.rule)} for each in status.rules],
            "in_flight": status.in_flight,
            "waiting": reasons.total(),
            "reason": (reasons and reasons.most_common(1)[0][0]) or status.reason,
            "paused_for": status.paused_for,
            "done_in": limiter.eta(0, Digest(digest)) if reasons else None,
            "learned": status.learned and _without_names(asdict(status.learned)),
        }


def _options_in(notes: Notes) -> dict[str, Any]:
    return _NO_OPTIONS | (json.loads(notes[LIMITER][0]) if LIMITER in notes else {})


def _described(name: str, notes: Notes) -> dict[str, Any]:
    options, processes = _options_in(notes), [each for _, each in processes_in(notes)]
    return options | {
        "name": name,
        "rules": [*map(str, rules_from_json(options["rules"]))],
        "tiers": {
            tier: [*map(str, rules_from_json(own))] for tier, own in options["tiers"].items()
        },
        "processes": [
            {field: each[field] for field in ("host", "pid", "waiting")} for each in processes
        ],
        "waiting": sum(each["waiting"] for each in processes),
        "override": _order_in(notes, OVERRIDE),
        "pause": _order_in(notes, PAUSE),
    }


def _order_in(notes: Notes, field: str) -> dict[str, Any] | None:
    order = Order.read(notes.get(field), 0)
    if order is None:
        return None
    left = order.until / SECOND if order.until < _FOREVER else None
    return {"rules": [*map(str, order.rules)], "reason": order.reason, "seconds_left": left}


def _waiters_in(notes: Notes) -> dict[bytes, Counter[str]]:
    """Count each key's waiters by their reason."""
    waiters: dict[bytes, Counter[str]] = {}
    for _, process in processes_in(notes):
        for digest, (count, reason) in process["keys"].items():
            waiters.setdefault(bytes.fromhex(digest), Counter())[reason] += count
    return waiters


def _load(found: Snapshot) -> tuple[float, ...]:
    """Return what makes a key busy, the most telling first."""
    used = max((used / size for _, _, size, used in found.meters), default=0)
    return found.refusal is not None, found.in_flight, used, found.learned is not None


def _rule_of(rate_id: str, count: int, size: int) -> Rule:
    rate, unit = rate_for(rate_id, count, size), rate_id.split(":", 3)[3]
    period = {micros: period for period, micros in PERIODS.items()}.get(rate.window)
    options: dict[str, Any] = {"algorithm": rate.algorithm, "unit": unit}
    options |= {
        "capacity": size if size != count else None,
        "zone": rate_id.split(":")[2].partition("@")[2] or None,
    }
    return Rule(count, period or rate.window / SECOND, **options)  # type: ignore[arg-type]


def _without_names(learned: dict[str, Any]) -> dict[str, Any]:
    """Cut the vendor's own text down to plain tokens."""
    quotas = [each | {"name": plain_token(each["name"])} for each in learned["quotas"]]
    return learned | {"quotas": quotas}
