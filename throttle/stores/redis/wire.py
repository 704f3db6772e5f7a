"""Letters as the script's request, and its reply as answers. lua/main.lua has the frame."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from redis import ResponseError

from ..._learning import replay
from ..._model.charges import Charges, Rate
from ..._model.checks import SECOND
from ..._model.operations import (
    PAID,
    PASSING_BY,
    UNTIL_RENEWED,
    Blocker,
    Finish,
    Learn,
    Note,
    Operation,
    Pause,
    Peek,
    Receipt,
    Refusal,
    Renew,
    Reset,
    Snapshot,
    Take,
)
from ..._system.clock import wall_micros
from ..letters import BadRecord, Letter

_CALENDAR_MARGIN = 5 * SECOND  # by which the server's time may differ from what was expected
_MOST_BOUNDARIES = 100

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, ensure_ascii=False).encode


class Request:
    """One call of the script, being put together. `skew` is the server's time less ours."""

    def __init__(self, lease: int, skew: int) -> None:
        self.keys: dict[bytes, int] = {}
        self.letters: list[Letter] = []
        self._skew = skew
        self._lease = lease
        self._valid: int | None = None  # the server's time as expected, if a calendar relies on it
        self._times: dict[bytes, int | None] = {}
        self._charges: dict[bytes, int] = {}
        self._encoded: list[bytes] = []

    def add(self, letter: Letter) -> None:
        """Add a letter. If its limiter's clock fails, it is left out."""
        parts = []
        for address, operation in letter.parts:
            if address.id not in self._times:
                self._times[address.id] = address.read_clock() if address.read_clock else None
            now = self._times[address.id]
            number = self.keys.setdefault(address.id, len(self.keys) + 1)
            when = b"false" if now is None else b"%d" % now
            parts.append(b"[%d,%b,%b]" % (number, when, self._operation(operation, now)))
        once = type(letter.parts[0][1]) is Finish and letter.must_not_repeat
        self._encoded.append(b"[%d,%b,%b]" % (letter.serial, _BOOLS[once], b",".join(parts)))
        self.letters.append(letter)

    def encode(self, head: bytes) -> bytes:
        """Return the argument. `head` is its first five items."""
        valid, margin = self._valid, _CALENDAR_MARGIN
        span = b"false" if valid is None else b"[%d,%d]" % (valid - margin, valid + margin)
        return b"[%b,%b,[%b],%b]" % (head, span, b",".join(self._charges), b",".join(self._encoded))

    def read(self, outcomes: Sequence[Any]) -> list[Any]:
        """Return the answers to each letter, or its error."""
        return [*map(answers_in, self.letters, outcomes)]

    def publish(self, to_fold: Sequence[Any]) -> None:
        """Replay the logs that the script hands over, and have the results follow at once."""
        addresses = {self.keys[to.id]: to for letter in self.letters for to, _ in letter.parts}
        self.letters[-1].follow_ups = [
            Letter([(addresses[key], replay.publication(*rest))]) for key, *rest in to_fold
        ]

    def _operation(self, operation: Operation, now: int | None) -> bytes:
        if type(operation) is Take:
            return b'"take",' + self._take(operation, now)
        if type(operation) is Peek:
            return b'"peek",' + self._take(operation.take, now)
        if type(operation) is Finish:
            receipt = operation.receipt
            return _items(
                "finish",
                *(operation.call_id, receipt.stamp, receipt.epoch),
                *(operation.ending, operation.slot_id),
                [(self._rate(rate, now, 0), change) for rate, change in operation.changes],
                replay.report_to_send(operation.learning) if operation.learning else False,
            )
        if type(operation) is Renew:
            return _items("renew", operation.call_id, _or_false(operation.hold))
        if type(operation) is Pause:
            return _items("pause", _or_false(operation.length), operation.reason)
        if type(operation) is Reset:
            return _items("reset", operation.frees_slots)
        if type(operation) is Note:
            changes = {field: change or False for field, change in operation.changes.items()}
            wanted = dict.fromkeys(operation.wanted or (), True) or False
            return _items("note", changes, wanted, operation.only_extends)
        assert type(operation) is Learn
        return _items("learn", *operation.learning)

    def _take(self, take: Take, now: int | None) -> bytes:
        charges, standing = take.charges, take.standing
        hold = self._lease if take.hold == UNTIL_RENEWED else take.hold
        wire = self.encoded(charges, now, hold) if charges.calendars else _encoded(charges)
        number = self._charges.setdefault(wire, len(self._charges) + 1)
        numbers = number, take.call_id, take.hold, take.max_in_flight, _BOOLS[take.refundable]
        if standing is PASSING_BY and not (take.rules_age or charges.learns):
            return b"%d,%d,%d,%d,%b" % numbers  # The script has defaults for the rest.
        question = replay.question_to_send(take.learning) if charges.learns else False
        return b"%d,%d,%d,%d,%b,%b,%d,%d,%d,%d,%b,%d,%d" % (
            *(*numbers, _encode(question).encode(), take.rules_age),
            *(standing.role, standing.priority, standing.waited),
            _encode(standing.ahead).encode() if standing.ahead else b"false",
            *(standing.slots_ahead, take.lane),
        )

    def encoded(self, charges: Charges, now: int | None, hold: int) -> bytes:
        """Return charges as JSON."""
        items = [
            (amount, rule.unit, *[self._rate(rate, now, hold) for rate in rates if rate])
            for rule, *rates, amount in charges.items
        ]
        learns = charges.learns and replay.first_gates()
        return _encode([charges.costs, charges.exempt, learns, items]).encode()

    def _rate(self, rate: Rate, now: int | None, hold: int) -> list[Any]:
        fields: list[Any] = [rate.id, rate.algorithm, rate.window, rate.count, rate.size]
        if rate.calendar:  # Zones stay here: the script gets the boundaries that it may need.
            if now is None:
                now = self._valid = self._valid or wall_micros() + self._skew
            fields.append(_boundaries(rate, now // SECOND * SECOND, hold))
        return fields


@lru_cache(maxsize=256)
def _encoded(charges: Charges) -> bytes:
    """Return charges that have no calendar, and so are the same at any time."""
    return Request(0, 0).encoded(charges, None, 0)


@lru_cache(maxsize=256)
def plain_request(charges: Charges) -> tuple[bytes, bytes]:
    """Return the arguments for a lone plain take. The first lacks the head, serial and time."""
    assert charges.sole
    request = Request(0, 0)
    request._take(Take(charges), None)
    frame = b'[%%b,false,[%b],[%%d,false,[1,%%b,"take",1,0,0,0,false,false,%%d]]]'
    rate_and_amount = _encode([*request._rate(charges.sole, None, 0), charges.amount]).encode()
    return frame % next(iter(request._charges)).replace(b"%", b"%%"), rate_and_amount


@lru_cache(maxsize=256)
def _boundaries(rate: Rate, second: int, hold: int) -> tuple[int, ...]:
    assert rate.calendar
    found = [rate.calendar.boundary_after(second - _CALENDAR_MARGIN)]
    while found[-1] <= second + SECOND + _CALENDAR_MARGIN + hold and len(found) < _MOST_BOUNDARIES:
        found.append(rate.calendar.boundary_after(found[-1]))
    return tuple(found)


_BOOLS = (b"false", b"true")


def _items(*values: object) -> bytes:
    return _encode(values)[1:-1].encode("utf-8", "replace")


def _or_false(value: object) -> object:
    return False if value is None else value  # A null would be true to Lua.


def answers_in(letter: Letter, outcome: list[Any] | str | None) -> Sequence[Any] | Exception:
    """Return the answers to a letter, or its error."""
    if isinstance(outcome, str):
        return BadRecord.caused_by(ResponseError(outcome))
    if outcome is None:
        return letter.answers_to_a_repeat()
    return [_answer(part[1], each) for part, each in zip(letter.parts, outcome, strict=True)]


def _answer(operation: Operation, answer: Any) -> Any:
    if type(operation) is Take and answer:
        if answer == 1:
            return PAID
        if not answer[0]:
            return _refusal(operation.charges, *answer[1:])
        _, stamp, epoch, cleared, *roles = answer
        paying = zip(operation.charges.items, roles, strict=True)
        payers: list[Any] = [item[role - 2] for item, role in paying]
        return Receipt(payers, stamp, epoch, replay.clearance_in(cleared) if cleared else None)
    if type(operation) is Peek:
        refusal, usage, in_flight, paused_for, learned, meters, now = answer
        refusal = _refusal(operation.take.charges, *refusal) if refusal else None
        snapshot = Snapshot(refusal, usage, in_flight, paused_for, meters)
        if learned:
            replay.add_report_in(learned, snapshot, operation, now)
        return snapshot
    return answer or {} if type(operation) is Note else answer


def _refusal(charges: Charges, wait: int, blamed: int, blocker: int, *rest: Any) -> Refusal:
    rule = charges.items[blamed - 1][0] if blamed else None
    refusal = Refusal(wait, rule, Blocker(blocker), *rest[:-1])
    refusal.hint = rest[-1]
    return refusal
