"""How a call behaves: the options of one decorator, permit or transport."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, get_args

from .._model.checks import Cost, Duration, check_callback, check_choice, duration, whole
from .._model.errors import LimiterRuleInvalidError
from .._model.operations import UNTIL_RENEWED

Mode = Literal["raise", "block"]
_MODES = get_args(Mode)


class CallOptions:
    """Making one checks the options. Times become microseconds.

    Only a call that `has_end` takes a slot. `is_estimate` says that a refund is likely enough to
    be worth waiting for. `inner` is the terms of a decorator below this one at or below which a
    call may wait, and such terms are marked `is_inner`.
    """

    __slots__ = (
        *("blocks", "max_wait", "hold", "actual_cost", "pause_on", "retries", "has_end", "nests"),
        *("refundable", "is_estimate", "inner", "is_inner", "first_hold", "is_patient"),
        *("repeats_after_pause", "pause_reason", "max_vendor_wait"),
    )

    def __init__(
        self,
        mode: Mode = "raise",
        max_wait: Duration | None = None,
        hold: Duration = 0,
        actual_cost: Callable[[Any], Cost | None] | None = None,
        pause_on: Callable[[Any], Duration | None] | None = None,
        retries: int = 0,
        *,
        has_end: bool = True,
        nests: bool = True,
    ) -> None:
        check_choice(mode, "mode", _MODES)
        self.retries = (
            retries if retries == 0 and type(retries) is int else whole(retries, "retries", 0)
        )
        for what, value in (("max_wait", max_wait), ("retries", retries or None)):
            if value is not None and mode != "block":
                raise LimiterRuleInvalidError(
                    f"{what}={value!r} means nothing in mode 'raise': drop it, or pass mode='block'"
                )
        for what, callback in (("actual_cost", actual_cost), ("pause_on", pause_on)):
            if callback is not None:
                check_callback(callback, what)
        self.blocks = mode == "block"
        self.max_wait = None if max_wait is None else duration(max_wait, "max_wait")
        self.hold = duration(hold, "hold")
        self.actual_cost = actual_cost
        self.pause_on = pause_on
        self.has_end = has_end
        self.nests = nests and has_end
        self.refundable = self.is_estimate = actual_cost is not None
        self.inner: CallOptions | None = None
        self.is_inner = False
        self.first_hold = self.hold  # the one that a call is admitted with
        self.is_patient = self.blocks and self.max_wait != 0
        self.repeats_after_pause = False  # where no learner can tell a refusal
        self.pause_reason = ""
        self.max_vendor_wait: int | None = None  # in all, for what the vendor asks

    def stack_on(self, inner: CallOptions) -> None:
        """Have calls count from when `inner` lets the body start."""
        self.inner, inner.is_inner = inner, True
        self.first_hold = UNTIL_RENEWED


AT_ONCE = CallOptions(has_end=False)
QUERY = CallOptions(has_end=False)
