"""What a call's result or exception says: its real cost, a pause, and the vendor's limits."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.checks import Cost, check_choice, costs_of, duration
from .._model.errors import LimiterRuleInvalidError, ThrottleError
from .._model.feedback import NOTHING_TO_READ, Feedback, Reader, max_pause_of
from .level import Level
from .listeners import log_failure
from .options import CallOptions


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


def read_cost(levels: Sequence[Level], options: CallOptions, result: object) -> None:
    """Note what `actual_cost` makes of a result."""
    try:
        if options.actual_cost and (actual := options.actual_cost(result)) is not None:
            correct(levels, actual)
    except Exception as error:
        log_failure(levels[0].core.name, "actual_cost", error)


def read_pause(levels: Sequence[Level], options: CallOptions, outcome: object) -> int:
    """Return the microseconds that `pause_on` asks for."""
    try:
        is_wanted = options.pause_on and not isinstance(outcome, ThrottleError)
        seconds = options.pause_on(outcome) if options.pause_on and is_wanted else None
        return 0 if seconds is None else duration(seconds, "the answer of pause_on")
    except Exception as error:
        log_failure(levels[0].core.name, "pause_on", error)
        return 0


def read_feedback(reader: Reader, outcome: object, name: str | None) -> Feedback | None:
    """Return what a reply teaches, if anything."""
    if isinstance(outcome, ThrottleError):
        return None
    try:
        feedback = reader(outcome)
        if isinstance(feedback, Feedback):
            return feedback
        if feedback is not None:
            kind = type(feedback).__name__
            raise LimiterRuleInvalidError(f"learn= gave a {kind}: return a Feedback or None")
        # A function may raise on a refusal and return parsed data, which has nothing to read.
        status = getattr(outcome, "status_code", None) or getattr(outcome, "status", None)
        has_failed = isinstance(outcome, BaseException) or (
            isinstance(status, int) and status >= 400
        )
    except Exception as error:
        log_failure(name, "the reader of learn=", error)
        has_failed = isinstance(outcome, BaseException)
    return None if has_failed else NOTHING_TO_READ


def wait_told_by(refusal: Feedback | None) -> float:
    """Return the seconds that a refusal asks for, if that is long enough for probes, or else 0."""
    if refusal is None:
        return 0.0
    resets = [each.reset_after or 0.0 for each in refusal.quotas if not each.remaining]
    wait = refusal.retry_after or max(resets, default=0.0)
    return wait if wait > max_pause_of(refusal) else 0.0
