"""Letters as the script's request, and its reply as answers. lua/main.lua has the frame."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from redis import ResponseError

from ..._ledger.learner import LONGEST_NAME, MOST_BELIEFS
from ..._model.charges import Charges, Rate
from ..._model.checks import SECOND
from ..._model.feedback import Feedback, Quota
from ..._model.operations import (
    PAID,
    PASSING_BY,
    UNTIL_RENEWED,
    Finish,
    Operation,
    Pause,
    Peek,
    Receipt,
    Refusal,
    Renew,
    Snapshot,
    Standing,
    Take,
)
from ..._model.results import Learned
from ..._system.clock import wall_micros
from ..letters import BadRecord, Letter

_CALENDAR_MARGIN = 5 * SECOND  # by which the server's time may differ from what was expected
_MOST_BOUNDARIES = 100

_ASKED = attrgetter(
    *(name for name in Take.__slots__ if name not in ("call_id", "standing")),
    *(f"standing.{name}" for name in Standing.__slots__),
)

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
        self._alike: set[Letter] = set()  # those that are like the one before

    def add(self, letter: Letter) -> None:
        """Add a letter. If its limiter's clock fails, it is left out."""
        if self.letters and (call_id := _call_id_if_alike(self.letters[-1], letter)):
            self._encoded.append(b"[%d,%d]" % (letter.serial, call_id))
            self._alike.add(letter)
            self.letters.append(letter)
            return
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
        answers: list[Any] = []
        for at, (letter, outcome) in enumerate(zip(self.letters, outcomes, strict=True)):
            is_same = letter in self._alike and outcome == outcomes[at - 1]
            answers.append(answers[-1] if is_same else answers_in(letter, outcome))
        return answers

    def _operation(self, operation: Operation, now: int | None) -> bytes:
        if type(operation) is Take:
            return b'"take",' + self._take(operation, now)
        if type(operation) is Peek:
            return b'"peek",' + self._take(operation.take, now)
        if type(operation) is Finish:
            receipt = operation.receipt
            return _items(
                "finish",
                *(operation.call_id, receipt.stamp, receipt.epoch, receipt.departure or False),
                *(operation.ending, operation.slot_id),
                [(self._rate(rate, now, 0), change) for rate, change in operation.changes],
                _feedback(operation.feedback) if operation.feedback else False,
            )
        if type(operation) is Renew:
            return _items("renew", operation.call_id, _or_false(operation.hold))
        if type(operation) is Pause:
            return _items("pause", _or_false(operation.length))
        return b'"reset"'

    def _take(self, take: Take, now: int | None) -> bytes:
        charges, standing = take.charges, take.standing
        wire = charges.wire
        if wire is None:
            hold = self._lease if take.hold == UNTIL_RENEWED else take.hold
            items = [
                (amount, rule.unit, *[self._rate(rate, now, hold) for rate in rates if rate])
                for rule, *rates, amount in charges.items
            ]
            wire = _encode([charges.costs, charges.exempt, charges.learns, items]).encode()
            charges.wire = None if charges.calendars else wire
        number = self._charges.setdefault(wire, len(self._charges) + 1)
        if not (take.call_id or take.rules_age) and standing is PASSING_BY:
            return b"%d" % number
        return b"%d,%d,%d,%d,%b,%b,%d,%d,%d,%d,%b,%d" % (
            *(number, take.call_id, take.hold, take.max_in_flight),
            *(_BOOLS[take.refundable], _BOOLS[take.reports], take.rules_age),
            *(standing.role, standing.priority, standing.waited),
            _encode(standing.ahead).encode() if standing.ahead else b"false",
            standing.slots_ahead,
        )

    def _rate(self, rate: Rate, now: int | None, hold: int) -> list[Any]:
        fields: list[Any] = [rate.id, rate.algorithm, rate.window, rate.count, rate.size]
        if rate.calendar:  # Zones stay here: the script gets the boundaries that it may need.
            if now is None:
                now = self._valid = self._valid or wall_micros() + self._skew
            fields.append(_boundaries(rate, now // SECOND * SECOND, hold))
        return fields


def _call_id_if_alike(earlier: Letter, letter: Letter) -> int:
    """Return the id of a take that differs in nothing else from an earlier one, or 0."""
    (address, take), (earlier_address, model) = letter.parts[0], earlier.parts[0]
    is_comparable = type(take) is type(model) is Take and address is earlier_address
    if is_comparable and len(letter.parts) == len(earlier.parts) == 1:
        return take.call_id if _ASKED(take) == _ASKED(model) else 0  # type: ignore[union-attr]
    return 0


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


def _feedback(feedback: Feedback) -> list[Any]:
    quotas = [
        {name: _or_false(value) for name, value in vars(quota).items()}
        | {"name": quota.name[:LONGEST_NAME], "unit": quota.unit[:LONGEST_NAME]}
        for quota in feedback.quotas[:MOST_BELIEFS]
    ]
    return [feedback.refused, _or_false(feedback.retry_after), quotas]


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
        _, stamp, epoch, departure, *roles = answer
        paying = zip(operation.charges.items, roles, strict=True)
        payers: list[Any] = [item[role - 2] for item, role in paying]
        return Receipt(payers, stamp, epoch, departure or None)
    if type(operation) is Peek:
        refusal, usage, in_flight, paused_for, learned = answer
        return Snapshot(
            _refusal(operation.take.charges, *refusal) if refusal else None,
            usage,
            in_flight,
            paused_for,
            Learned(tuple(Quota(**each) for each in learned[0]), learned[1] or None)
            if learned
            else None,
        )
    return answer


def _refusal(charges: Charges, wait: int, blamed: int, blocker: int, recheck: int) -> Refusal:
    return Refusal(wait, charges.items[blamed - 1][0] if blamed else None, blocker, recheck)
