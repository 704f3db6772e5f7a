"""A limit, as the user states it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from ._checks import SECOND, Duration, check_choice, check_text, duration, whole
from ._errors import LimiterRuleInvalidError

Algorithm = Literal["sliding_window", "token_bucket", "fixed_window"]

REQUESTS = "requests"


@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """At most `max_requests` of `unit` per `window`.

    Args:
        max_requests: From 1 to 10**12.
        window: Seconds or a timedelta, from a microsecond to 3,650 days. Reads back as seconds.
        algorithm: "sliding_window", "token_bucket" or "fixed_window".
        capacity: What a token bucket holds when full; `max_requests` if not given.
        burst: A separate quota that pays for calls which this rule refuses.
        unit: What is counted, as named in a call's cost.
    """

    max_requests: int
    window: float
    algorithm: Algorithm
    capacity: int | None
    burst: Rule | None
    unit: str

    def __init__(
        self,
        max_requests: int,
        window: Duration,
        *,
        algorithm: Algorithm = "sliding_window",
        capacity: int | None = None,
        burst: Rule | None = None,
        unit: str = REQUESTS,
    ) -> None:
        max_requests = whole(max_requests, "the count max_requests")
        micros = duration(window, "window", least=1)
        check_choice(algorithm, "algorithm", get_args(Algorithm))
        check_text(unit, "unit")
        if capacity is not None:
            capacity = whole(capacity, "capacity")
            if algorithm != "token_bucket":
                raise LimiterRuleInvalidError(
                    f"capacity={capacity} means nothing to {algorithm}: "
                    "drop it, or pass algorithm='token_bucket'"
                )
        if burst is not None:
            _check_burst(burst, unit)
        vars(self).update(
            max_requests=max_requests,
            window=micros / SECOND if micros % SECOND else micros // SECOND,
            algorithm=algorithm,
            capacity=capacity,
            burst=burst,
            unit=unit,
        )

    def __repr__(self) -> str:
        options = "".join(
            f", {name}={getattr(self, name)!r}"
            for name in ("algorithm", "capacity", "burst", "unit")
            if getattr(self, name) != _PLAIN[name]
        )
        return f"Rule({self.max_requests}, {self.window}{options})"

    def __str__(self) -> str:
        return f"{self.max_requests} {self.unit} per {self.window} s"


_PLAIN = vars(Rule(1, 1))


def _check_burst(burst: object, unit: str) -> None:
    if not isinstance(burst, Rule):
        raise LimiterRuleInvalidError(f"burst is {burst!r}: use a Rule, as in burst=Rule(5, 60)")
    if burst.burst is not None:
        raise LimiterRuleInvalidError(f"burst is {burst!r}: drop the burst inside the burst")
    if burst.unit not in (REQUESTS, unit):
        raise LimiterRuleInvalidError(
            f"burst is {burst!r}, but its rule counts {unit!r}: drop the burst's unit"
        )
