"""How a call behaves: the options of one decorator, permit or client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

from .._model.checks import Cost, Duration, check_callback, check_choice, duration, whole
from .._model.errors import LimiterRuleInvalidError

Mode = Literal["raise", "block"]
_MODES = get_args(Mode)


class CallOptions(NamedTuple):
    """Times are microseconds. `call_options` makes one of what a user gave."""

    mode: Mode = "raise"
    max_wait: int | None = None
    hold: int = 0
    actual_cost: Callable[[Any], Cost | None] | None = None
    pause_on: Callable[[Any], Duration | None] | None = None
    retries: int = 0
    is_estimate: bool = False  # whether a refund is likely enough to be worth waiting for
    refundable: bool = False
    has_end: bool = True  # Only then does it take a slot, or teach anything.
    nests: bool = True  # whether it may share the slot of a call that it is made from
    pause_is_refusal: bool = False  # whether `pause_on` tells refusals, where no learner does
    max_vendor_wait: int | None = None  # in all, for what the vendor asks
    inner: CallOptions | None = None  # of a decorator below, at or below which a call may wait
    is_inner: bool = False

    @property
    def is_patient(self) -> bool:
        return self.mode == "block" and self.max_wait != 0


NO_END = CallOptions(has_end=False, nests=False)  # as with `request`


def call_options(
    mode: Mode,
    max_wait: Duration | None,
    hold: Duration,
    actual_cost: Callable[[Any], Cost | None] | None = None,
    pause_on: Callable[[Any], Duration | None] | None = None,
    retries: int = 0,
) -> CallOptions:
    """Check the options that users give."""
    check_choice(mode, "mode", _MODES)
    retries = whole(retries, "retries", least=0)
    for what, value in (("max_wait", max_wait), ("retries", retries or None)):
        if value is not None and mode != "block":
            raise LimiterRuleInvalidError(
                f"{what}={value!r} means nothing in mode {mode!r}: drop it, or pass mode='block'"
            )
    for what, callback in (("actual_cost", actual_cost), ("pause_on", pause_on)):
        if callback is not None:
            check_callback(callback, what)
    return CallOptions(
        mode,
        None if max_wait is None else duration(max_wait, "max_wait"),
        duration(hold, "hold"),
        actual_cost,
        pause_on,
        retries,
        is_estimate=actual_cost is not None,
        refundable=actual_cost is not None,
    )
