"""A limiter's options: checking them, and spelling them out again to compare, show and pickle."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any, get_args

from .._engine.core import Core
from .._engine.home import Storage
from .._engine.policy import Policy
from .._model.checks import Duration, check_callback, check_choice, check_text
from .._model.errors import LimiterRuleInvalidError
from .._model.feedback import Reader
from .._model.rule import Period, Rule, Rules, as_rules
from .._system.clock import ClockLike, reader_of
from .._system.process import preload
from ..stores.base import OnStoreError, Store, is_shared
from ..stores.urls import store_from

if TYPE_CHECKING:
    from .._learning.calls import Learning

_MOST_PARENTS = 32  # A call locks every level at once, and stores have room for only so many.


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


def learning_from(learn: bool | Reader | None) -> Learning | None:
    """Return the limiter's way to learn, if it has one."""
    if learn is False or learn is None:
        return None
    http_reader = _http_reader()
    if learn is not True and not callable(learn):
        raise LimiterRuleInvalidError(f"learn is {brief(learn)}: use True, or a function")
    from .._learning.calls import Learning  # Only those who learn pay to load it.

    preload("throttle._learning.scopes")
    check_callback(reader := http_reader if learn is True else learn, "learn")
    return Learning(reader)


def _http_reader() -> Reader:
    # The one way from the core to an edge, and taken only by those who ask for it.
    reader: Reader = import_module("throttle.http").feedback
    return reader


def storage_from(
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
    storage = Storage(store_from(store), on_store_error, clock, store is not None)
    if is_shared(storage.store) and name is None:
        raise LimiterRuleInvalidError(
            f"store is {storage.store!r}, where limiters find each other by name: pass name='...'"
        )
    return storage


def check_parent(parent: Core, name: str | None, storage: Storage, own: Core | None = None) -> None:
    """Refuse a parent that the limiter `name` could never pay."""
    if parent.policy.tiers and parent.policy.tier_of is None:
        raise LimiterRuleInvalidError("nothing chooses among the parent's tiers: give it tier_of=")
    for depth, above in enumerate(parent.chain(), 1):
        if depth > _MOST_PARENTS:
            raise LimiterRuleInvalidError(
                f"within= nests over {_MOST_PARENTS} limiters deep: use fewer levels"
            )
        shares_backend = storage.store and (above.storage.store, above.name) == (
            storage.store,
            name,
        )
        if above is own or (name is not None and shares_backend):
            raise LimiterRuleInvalidError(
                f"limiter {name!r} would be within itself, in a circle of parents: "
                "give each level its own name, and have the top one be within nothing"
            )


def spelt_out(policy: Policy, storage: Storage) -> dict[str, Any]:
    """Return the keywords that would make such a limiter, without those at their defaults."""
    reader = policy.learning and policy.learning.reader
    options = {
        "rules": list(policy.untiered.rules),
        "tiers": {name: list(tier.rules) for name, tier in policy.tiers.items()},
        "tier_of": policy.tier_of if policy.tiers else None,
        "rules_of": policy.rules_of,
        "max_in_flight": policy.max_in_flight,
        "learn": reader and (reader is _http_reader() or reader),
    }
    where = {
        "store": storage.store or ("memory://" if storage.is_chosen else None),
        "on_store_error": storage.on_store_error,
        "clock": storage.clock,
    }
    where = {name: value for name, value in where.items() if value not in (None, "raise")}
    return {name: value for name, value in options.items() if value} | where
