"""The answers that a limiter gives."""

from dataclasses import dataclass
from typing import Literal

from ._rule import Rule


@dataclass(frozen=True, slots=True)
class Allowed:
    """The call may go ahead, and has been counted. Truthy."""

    def __bool__(self) -> Literal[True]:
        return True


@dataclass(frozen=True, slots=True)
class Rejected:
    """The call was refused, and spent nothing. Falsy.

    Attributes:
        retry_after: Seconds until the same call would pass.
        rule: The rule with the longest wait, or None for a pause.
    """

    retry_after: float
    rule: Rule | None = None

    def __bool__(self) -> Literal[False]:
        return False


Decision = Allowed | Rejected


@dataclass(frozen=True, slots=True)
class RuleStatus:
    """One rule's part of a `Status`.

    Attributes:
        rule: The rule.
        remaining: What is left now, in the rule's unit, its burst quota included.
        reset_after: Seconds until all of the quota is back.
    """

    rule: Rule
    remaining: int
    reset_after: float


@dataclass(frozen=True, slots=True)
class Status:
    """One key's standing at one moment.

    Attributes:
        rules: `rule`, `remaining` and `reset_after` (seconds) for each rule.
        in_flight: Calls that hold a `max_in_flight` slot, in every process on the store.
        waiting: Calls in line, in this process.
        paused_for: Seconds left of a pause, or 0.0.
    """

    rules: tuple[RuleStatus, ...]
    in_flight: int
    waiting: int
    paused_for: float
