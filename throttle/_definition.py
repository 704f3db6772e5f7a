"""A limiter's options, checked and in one form, to compare, show and pickle."""

from typing import Any, Literal, NamedTuple, get_args

from ._checks import Duration, check_choice, check_text
from ._clock import ClockLike, reader_of
from ._errors import LimiterRuleInvalidError
from ._events import Audience
from ._policy import Policy, Rules, TierOf, Tiers
from ._rule import Algorithm, Rule
from .stores._base import Book, Store
from .stores._failover import FailoverBook
from .stores._memory import MemoryBook
from .stores._urls import store_from

OnStoreError = Literal["raise", "allow", "local"]


class Storage(NamedTuple):
    """Where a limiter keeps its usage, and by what clock. No `store` means its own memory."""

    store: Store | None
    on_store_error: OnStoreError
    clock: ClockLike | None

    @property
    def is_shared(self) -> bool:
        return self.store is not None and self.store._is_shared

    def open(self, name: str | None, audience: Audience) -> Book:
        """Return the book of the limiter `name`, without doing I/O."""
        if self.store is None:
            return MemoryBook(self.clock)
        book = self.store._open(name, self.clock)
        return (
            FailoverBook(book, self.on_store_error, self.clock, audience) if book.remote else book
        )

    def options(self) -> dict[str, Any]:
        """Return the keywords that differ from their defaults."""
        return {name: value for name, value in self._asdict().items() if value not in _DEFAULTS}


_DEFAULTS = (None, "raise")


def storage_of(
    name: str | None,
    store: Store | str | None,
    on_store_error: OnStoreError,
    clock: ClockLike | None,
) -> Storage:
    """Check the options that say where usage is kept."""
    if name is not None:
        check_text(name, "name")
    check_choice(on_store_error, "on_store_error", get_args(OnStoreError))
    if clock is not None:
        reader_of(clock)
    storage = Storage(store_from(store), on_store_error, clock)
    if storage.is_shared and name is None:
        raise LimiterRuleInvalidError(
            f"store is {storage.store!r}, where limiters find each other by name: pass name='...'"
        )
    return storage


def policy_of(
    max_requests: int | None,
    window: Duration | None,
    algorithm: Algorithm | None,
    capacity: int | None,
    burst: Rule | None,
    rules: Rules | None,
    tiers: Tiers | None,
    tier_of: TierOf | None,
    max_in_flight: int | None,
) -> Policy:
    """Check the options that say what is allowed."""
    one_rule: dict[str, Any] = {"algorithm": algorithm, "capacity": capacity, "burst": burst}
    one_rule = {name: value for name, value in one_rule.items() if value is not None}
    if isinstance(max_requests, Rule | list | tuple):
        raise LimiterRuleInvalidError(f"the count is {max_requests!r}: pass it as rules=")
    if max_requests is not None or window is not None:
        if rules is not None or tiers is not None:
            raise LimiterRuleInvalidError(
                f"a count and window ({max_requests!r}, {window!r}) were given beside "
                "rules= or tiers=: move them into a Rule there"
            )
        rules = Rule(max_requests, window, **one_rule)  # type: ignore[arg-type]
    elif one_rule:
        given = ", ".join(f"{name}={value!r}" for name, value in one_rule.items())
        raise LimiterRuleInvalidError(
            f"{given} goes with a count and a window: give those, or put it in each Rule"
        )
    if tier_of is not None and tiers is None:
        raise LimiterRuleInvalidError("tier_of was given without tiers: drop it, or pass tiers=")
    return Policy(rules, tiers, tier_of, max_in_flight)
