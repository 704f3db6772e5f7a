"""The exceptions that the package raises."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rule import Rule


class ThrottleError(Exception):
    """The base of this package's exceptions."""


class LimiterRuleInvalidError(ThrottleError, ValueError):
    """A rule, option or cost that cannot work. The message says how to mend it."""


class StoreUnavailable(ThrottleError):
    """A shared store gave no answer. The driver's own error is the `__cause__`."""


class RateLimitExceeded(ThrottleError):
    """A call was refused, and spent nothing.

    Attributes:
        retry_after: Seconds until the same call would pass.
        key: The call's key. It may be a secret, so messages and pickles leave it out.
        name: The name of the limiter that refused, which may be a parent.
        rule: The rule with the longest wait, or None if no rule is the cause.
        reason: A few words on what stops the call, for people.
    """

    reason = ""  # for pickles that have none

    def __init__(
        self,
        retry_after: float,
        *,
        key: Hashable = None,
        name: str | None = None,
        rule: Rule | None = None,
        reason: str = "",
    ) -> None:
        super().__init__(retry_after)
        self.retry_after = retry_after
        self.key = key
        self.name = name
        self.rule = rule
        self.reason = reason

    def __str__(self) -> str:
        subject = "rate limit" if self.name is None else f"rate limit {self.name!r}"
        cause = f" ({self.rule or self.reason})" if self.rule or self.reason else ""
        return f"{subject} exceeded{cause}: retry after {self.retry_after} s"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.retry_after,), {**vars(self), "key": None}
