"""What holds for all of a limiter's keys: an override of its rules, and a pause."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from reprlib import repr as brief
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from .._model import causes
from .._model.checks import MAX_DURATION
from .._model.errors import LimiterRuleInvalidError
from .._model.operations import TIME, Notes, Refusal
from .._model.rule import Rule, rules_from_json, rules_to_json
from .._system.clock import ClockLike, wait_clock_of

# The fields of a record, which are part of the stored formats.
OVERRIDE, PAUSE, LIMITER, PROCESS = "override", "pause", "limiter", "process:"

_LONGEST_REASON = 200


def check_reason(reason: object) -> str:
    """Return `reason` if it is fit for messages and terminals."""
    if isinstance(reason, str) and len(reason) <= _LONGEST_REASON and reason.isprintable():
        return reason
    raise LimiterRuleInvalidError(
        f"reason is {brief(reason)}: use one line of plain text, "
        f"of up to {_LONGEST_REASON} characters"
    )


class Order(NamedTuple):
    """An override, or with no `rules` a pause. It lasts `until` then, by the limiter's clock."""

    rules: tuple[Rule, ...]
    reason: str
    until: int

    @staticmethod
    def text_of(rules: tuple[Rule, ...], reason: str) -> str:
        import json  # Only those who override pay to load it.

        return json.dumps({"rules": rules_to_json(rules), "reason": check_reason(reason)})

    @classmethod
    def read(cls, note: tuple[str, int] | None, now: int) -> Order | None:
        if note is None:
            return None
        text, left = note
        import json

        fields = json.loads(text)
        return cls(rules_from_json(fields["rules"]), fields["reason"], now + left)


class Follower(Protocol):
    """A limiter, as its record sees it."""

    def follow_record(self) -> None:
        """Take up a change."""

    def describe(self) -> Mapping[str, Any]:
        """Return its rules and the like, as plain values."""

    def waiters(self) -> list[tuple[Any, int, str]]:
        """Return each key that has waiters here, how many, and why."""


class Record:
    """The record of a limiter in memory. `version` changes when an order does."""

    override: Order | None = None
    pause: Order | None = None
    version = 0
    _followers: WeakSet[Follower] | None = None
    _read_clock: Callable[[], int] | None = None

    def __init__(self, clock: ClockLike | None) -> None:
        self._clock = clock

    def add(self, follower: Follower) -> None:
        """Have `follower` hear of changes, for as long as it lives."""
        self._followers = self._followers or WeakSet()
        self._followers.add(follower)

    def give(self, field: str, text: str | None, length: int | None = None) -> None:
        """Put an order in force for `length`, or withdraw it."""
        order = Order.read(None if text is None else (text, length or MAX_DURATION), self.now())
        self._adopt(*((order, self.pause) if field == OVERRIDE else (self.override, order)))

    def refusal(self) -> Refusal | None:
        """Drop the orders that have run out, and return the pause."""
        if not (self.override or self.pause):
            return None
        now = self.now()
        override, pause = (
            each if each and each.until > now else None for each in (self.override, self.pause)
        )
        self._adopt(override, pause)
        return pause and Refusal(pause.until - now, None, TIME, 0, causes.PAUSE, pause.reason)

    def override_ends_in(self) -> int:
        """Return the time for which a wait under today's rules can be relied on."""
        override = self.override
        return max(1, override.until - self.now()) if override else MAX_DURATION * 10

    def begin_reading(self, is_call: bool) -> bool:
        """Send for the record, if it is time to. Say whether this copy is too old to go by."""
        return False

    async def finish_reading(self, is_async: bool) -> None:
        """Wait for what `begin_reading` sent for."""

    async def waiting_elsewhere(self, key: object, is_async: bool) -> int:
        """Count the calls that other processes have waiting for a key."""
        return 0

    def now(self) -> int:
        self._read_clock = self._read_clock or wait_clock_of(self._clock).now
        return self._read_clock()

    def followers(self) -> list[Follower]:
        return list(self._followers or ())

    def adopt_notes(self, notes: Notes) -> None:
        """Take up the orders that a store has."""
        now = self.now()
        self._adopt(Order.read(notes.get(OVERRIDE), now), Order.read(notes.get(PAUSE), now))

    def _adopt(self, override: Order | None, pause: Order | None) -> None:
        is_news = _differ(override, self.override) or _differ(pause, self.pause)
        self.override, self.pause = override, pause
        if is_news:
            self.version += 1
            for follower in self.followers():
                follower.follow_record()


_BLUR = 250_000  # microseconds, by which two readings of one order's end can differ


def _differ(new: Order | None, old: Order | None) -> bool:
    if not (new and old):
        return new is not old
    return (new.rules, new.reason) != (old.rules, old.reason) or abs(new.until - old.until) > _BLUR
