"""What a call's result or exception says: its real cost, a pause, and the vendor's limits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._model.checks import Cost, Duration, check_choice, costs_of, duration
from .._model.errors import LimiterRuleInvalidError, ThrottleError
from .._model.feedback import NOTHING_TO_READ, Feedback, Reader, max_pause_of
from .level import Level
from .listeners import call_safely


def correct(levels: Sequence[Level], actual_cost: Cost) -> None:
    """Check what a call really cost, and note it at each level."""
    costs = costs_of(actual_cost, "actual_cost")
    for unit in costs:
        if unit not in levels[0].charges.costs:
            policies = (level.policy for level in levels)
            given = {each: None for one in policies for each in one.units | one.units_given}
            check_choice(unit, "a unit of actual_cost", given)
    for level in levels:
        level.correct(costs)


def read_cost(
    levels: Sequence[Level], actual_cost: Callable[[Any], Cost | None], result: object
) -> None:
    """Note what `actual_cost` makes of a result."""

    def read() -> None:
        if (actual := actual_cost(result)) is not None:
            correct(levels, actual)

    call_safely(levels[0].core.name, "actual_cost", read)


def read_pause(
    pause_on: Callable[[Any], Duration | None], outcome: object, name: str | None
) -> int:
    """Return the microseconds that `pause_on` asks for."""

    def read() -> int:
        seconds = None if isinstance(outcome, ThrottleError) else pause_on(outcome)
        return 0 if seconds is None else duration(seconds, "the answer of pause_on")

    return call_safely(name, "pause_on", read) or 0


def read_feedback(reader: Reader, outcome: object, name: str | None) -> Feedback | None:
    """Return what a reply teaches, if anything."""

    def read() -> Feedback | int:
        feedback = reader(outcome)
        if feedback is not None and not isinstance(feedback, Feedback):
            kind = type(feedback).__name__
            raise LimiterRuleInvalidError(f"learn= gave a {kind}: return a Feedback or None")
        return feedback or getattr(outcome, "status_code", 0) or getattr(outcome, "status", 0)

    if isinstance(outcome, ThrottleError):
        return None
    found = call_safely(name, "the reader of learn=", read)
    if isinstance(found, Feedback):
        return found
    # A function may raise on a refusal and return parsed data, which has nothing to read.
    has_failed = isinstance(outcome, BaseException) or (isinstance(found, int) and found >= 400)
    return None if has_failed else NOTHING_TO_READ


def wait_told_by(refusal: Feedback | None) -> float:
    """Return the seconds that a refusal asks for, if that is long enough for probes, or else 0."""
    if refusal is None:
        return 0.0
    resets = [each.reset_after or 0.0 for each in refusal.quotas if not each.remaining]
    wait = refusal.retry_after or max(resets, default=0.0)
    return wait if wait > max_pause_of(refusal) else 0.0
