"""A limiter's options, checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from reprlib import repr as brief
from typing import Any, get_args

from .._model.checks import Duration, check_callback, check_choice, check_text, whole
from .._model.errors import LimiterRuleInvalidError
from .._model.feedback import Reader
from .._model.rule import Period, Rule, Rules, as_rules
from .._system.clock import ClockLike, reader_of
from ..stores.base import OnStoreError, Store, is_shared
from ..stores.urls import store_from

Tiers = Mapping[str, Rules]
TierOf = Callable[[Any], str]
RulesOf = Callable[[Any], Rules]
Label = Callable[[Any], str]

OWN_MEMORY = "memory://"


@dataclass(frozen=True)
class LimiterConfig:
    """The keywords of `RateLimiter`, in a form in which equal ones compare equal."""

    name: str | None = None
    rules: Rules | None = None
    tiers: Tiers | None = None
    tier_of: TierOf | None = None
    rules_of: RulesOf | None = None
    max_in_flight: int | None = None
    learn: bool | Reader = False
    store: Store | str | None = None
    on_store_error: OnStoreError = "raise"
    clock: ClockLike | None = None
    within: object = None
    label: Label | None = None

    def __post_init__(self) -> None:
        self._check_limits()
        self._check_storage()
        for what in ("tier_of", "rules_of", "label"):
            if (callback := getattr(self, what)) is not None:
                check_callback(callback, what)
        vars(self).update(
            rules=None if self.rules is None else list(as_rules(self.rules, "rules")),
            tiers=None if self.tiers is None else _as_tiers(self.tiers),
            learn=self.learn or False,
            store=None if self.store is None else store_from(self.store) or OWN_MEMORY,
        )
        if is_shared(self.given_store) and self.name is None:
            raise LimiterRuleInvalidError(
                f"store is {self.store!r}, where limiters find each other by name: pass name='...'"
            )

    @property
    def given_store(self) -> Store | None:
        """The store, unless that is the limiter's own memory."""
        return self.store if isinstance(self.store, Store) else None

    def keywords(self) -> dict[str, Any]:
        """Return those that are not at their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        given = {each.name: value for each, value in values if value != each.default}
        return {name: value for name, value in given.items() if self.tiers or name != "tier_of"}

    def _check_limits(self) -> None:
        given = [name for name in ("rules", "tiers", "rules_of") if getattr(self, name) is not None]
        if len(given) > 1:
            raise LimiterRuleInvalidError(
                f"both {given[0]} and {given[1]} were given: pass one of them"
            )
        if self.max_in_flight is not None:
            whole(self.max_in_flight, "max_in_flight")
        if callable(self.learn):
            check_callback(self.learn, "learn")
        elif not isinstance(self.learn, bool | None):
            raise LimiterRuleInvalidError(f"learn is {brief(self.learn)}: use True, or a function")
        if not (given or self.max_in_flight or self.learn or self.within is not None):
            raise LimiterRuleInvalidError(
                "there is no limit: pass a count and a window, text such as '10/minute', rules=, "
                "tiers=, rules_of=, max_in_flight=, within= or learn=True"
            )

    def _check_storage(self) -> None:
        if self.name is not None:
            check_text(self.name, "name")
        check_choice(self.on_store_error, "on_store_error", get_args(OnStoreError))
        if self.clock is not None:
            reader_of(self.clock)


def _as_tiers(tiers: Tiers) -> Tiers:
    if not isinstance(tiers, Mapping) or not tiers:
        raise LimiterRuleInvalidError(
            f"tiers is {tiers!r}: use a dict of rules, as in {{'free': Rule(10, 60)}}"
        )
    for name in tiers:
        check_text(name, "a tier's name")
    return {name: list(as_rules(rules, f"tier {name!r}")) for name, rules in tiers.items()}


def rules_from(
    first: int | Rules | None,
    window: Duration | Period | None,
    one_rule: dict[str, Any],
    rules: Rules | None,
    has_other_rules: bool,
) -> Rules | None:
    """Return the rules that the leading arguments, or `rules=`, give."""
    one_rule = {name: value for name, value in one_rule.items() if value is not None}
    is_rules = window is None and isinstance(first, (Rule, Iterable))
    if (first is not None or window is not None) and (rules is not None or has_other_rules):
        given = repr(first) if is_rules else f"a count and window ({first!r}, {window!r})"
        raise LimiterRuleInvalidError(
            f"{given} was given beside rules= or tiers= or rules_of=: move it into one of those"
        )
    if window is not None and isinstance(first, (Rule, str, list)) and not str(first).isdigit():
        raise LimiterRuleInvalidError(
            f"the window {brief(window)} was given beside {brief(first)}: a count with a window is "
            "an int, and rules that have their own take nothing after them but keywords, as in key="
        )
    if not is_rules and (first is not None or window is not None):
        return Rule(first, window, **one_rule)  # type: ignore[arg-type]
    given_rules = first if is_rules else rules
    if one_rule and isinstance(given_rules, str):
        return [
            Rule(r.max_requests, r.window, unit=r.unit, **one_rule)
            for r in as_rules(given_rules, "rules")
        ]
    if one_rule:
        given = ", ".join(f"{name}={value!r}" for name, value in one_rule.items())
        raise LimiterRuleInvalidError(
            f"{given} goes with a count and a window, or with text: "
            "give those, or put it in each Rule"
        )
    return given_rules  # type: ignore[return-value]
