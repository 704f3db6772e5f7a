"""A limiter's rules and tiers, and what a call's cost asks of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from copy import copy
from functools import lru_cache
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

from .._model.charges import Charges, rates_of
from .._model.checks import REQUESTS, Cost, check_callback, check_text, costs_of, whole
from .._model.errors import LimiterRuleInvalidError
from .._model.rule import Rule, Rules, as_rules
from .._system.process import preload

if TYPE_CHECKING:
    from .._learning.calls import Learning

Tiers = Mapping[str, Rules]
TierOf = Callable[[Any], str]
RulesOf = Callable[[Any], Rules]

_MOST_CACHED = 256


class Tier:
    """Rules that apply together. `by_cost` caches the charges of each int cost."""

    def __init__(self, rules: tuple[Rule, ...], name: str | None = None) -> None:
        self.name = name
        self.rules = rules
        self.rates = [(rule, *rates_of(rule)) for rule in rules]
        self.by_cost: dict[int, Charges] = {}
        owners: dict[str, Rule] = {}
        for rule, main, burst in self.rates:
            for rate in (main, burst) if burst else (main,):
                if rate.id in owners:
                    raise LimiterRuleInvalidError(
                        f"{owners[rate.id]!r} and {rule!r} count the same unit over the same "
                        "window with the same algorithm: keep the stricter one"
                    )
                owners[rate.id] = rule


class Policy:
    """Everything that decides whether a call may pass one limiter. Replaced whole, never changed.

    `age` gives the microseconds since `set_rules` made it.
    """

    is_override = False

    def __init__(
        self,
        rules: Rules | None = None,
        tiers: Tiers | None = None,
        tier_of: TierOf | None = None,
        rules_of: RulesOf | None = None,
        max_in_flight: int | None = None,
        learning: Learning | None = None,
        age: Callable[[], int] | None = None,
    ) -> None:
        sources = {"rules": rules, "tiers": tiers, "rules_of": rules_of}
        given = [name for name, value in sources.items() if value is not None]
        if len(given) > 1:
            raise LimiterRuleInvalidError(
                f"both {given[0]} and {given[1]} were given: pass one of them"
            )
        for what, callback in (("tier_of", tier_of), ("rules_of", rules_of)):
            if callback is not None:
                check_callback(callback, what)
        if rules_of:
            preload("throttle._model.rule_text", "throttle._model.calendar")
        self.tier_of = tier_of
        self.rules_of = rules_of
        self.learning = learning
        self.max_in_flight = 0 if max_in_flight is None else whole(max_in_flight, "max_in_flight")
        self.untiered = Tier(() if rules is None else as_rules(rules, "rules"))
        self.tiers = {} if tiers is None else _as_tiers(tiers)
        self.rules = sum((tier.rules for tier in self.tiers.values()), self.untiered.rules)
        self.units = dict.fromkeys([REQUESTS, *(rule.unit for rule in self.rules)])
        self.takes_any_unit = bool(learning or rules_of)
        self.is_empty = not (given or max_in_flight or learning)
        # Only a bucket cares when its rule changed, so only then is a clock read for it.
        self._age = age if any(rule.algorithm == "token_bucket" for rule in self.rules) else None
        self._tier_with = lru_cache(_MOST_CACHED)(Tier) if rules_of else Tier

    def replacing(self, rules: Rules | None, tiers: Tiers | None, age: Callable[[], int]) -> Policy:
        """Return this policy with other rules or tiers."""
        slots = self.max_in_flight or None
        return Policy(rules, tiers, self.tier_of, self.rules_of, slots, self.learning, age)

    def overridden(self, rules: tuple[Rule, ...], age: Callable[[], int]) -> Policy:
        """Return this policy with `rules` for every key and tier."""
        policy = copy(self)
        policy.untiered, policy.rules, policy.is_override = Tier(rules), rules, True
        policy.units = self.units | dict.fromkeys(rule.unit for rule in rules)
        policy._age = age
        return policy

    def tier_for(self, key: Hashable, name: str | None) -> Tier:
        """Choose a call's rules. This may run the user's query, so a call does it once."""
        if self.is_override:
            return self.untiered
        if self.tiers:
            if name is None and self.tier_of is not None:
                name = self.tier_of(key)
            if isinstance(name, str) and name in self.tiers:
                return self.tiers[name]
            shown = "the key itself" if name is not None and name == key else brief(name)
            raise LimiterRuleInvalidError(
                f"tier is {shown}: give one of {', '.join(map(repr, self.tiers))} "
                "through tier= or tier_of="
            )
        if name is not None:
            raise LimiterRuleInvalidError(
                f"tier is {brief(name)}, but the limiter has no tiers: drop it, or pass tiers="
            )
        if self.rules_of is None:
            return self.untiered
        rules = self.rules_of(key)
        if rules is not None and rules == key:
            rules = _without_showing(rules)
        return self._tier_with(as_rules(rules, "what rules_of returned"))

    def resolve(self, tier: Tier, cost: Cost, query: bool = False) -> Charges:
        """Work out a call's charges, in the units known here. A `query` may leave units out."""
        if type(cost) is int and (known := tier.by_cost.get(cost)):
            return known
        costs = {REQUESTS: 1, **costs_of(cost, "cost")}
        if not self.takes_any_unit:
            costs = {unit: amount for unit, amount in costs.items() if unit in self.units}
        is_complete = True
        for rule, main, burst in tier.rates:
            room = max(main.size, burst.size) if burst else main.size
            if rule.unit not in costs:
                is_complete = False
                if not (query or self.is_override):
                    raise LimiterRuleInvalidError(
                        f"cost is {brief(cost)}, but {rule!r} counts {rule.unit!r}: "
                        f"pass cost={{{rule.unit!r}: ...}}"
                    )
            elif costs[rule.unit] > room:
                raise LimiterRuleInvalidError(
                    f"a cost of {costs[rule.unit]} can never fit {rule!r}: "
                    f"split the call into parts of at most {room}, or raise the limit"
                )
        items = [(rule, main, burst, costs.get(rule.unit, 0)) for rule, main, burst in tier.rates]
        charges = Charges(items, costs, self.learning is not None, self._age)
        if type(cost) is int and is_complete:
            if len(tier.by_cost) >= _MOST_CACHED:
                tier.by_cost.clear()
            tier.by_cost[cost] = charges
        return charges


def _without_showing(key: Any) -> Rules:
    try:
        return as_rules(key, "rules")
    except LimiterRuleInvalidError:
        raise LimiterRuleInvalidError(
            "rules_of returned the key itself: return a Rule, text such as '10/minute', or a list"
        ) from None


def _as_tiers(tiers: Tiers) -> dict[str, Tier]:
    if not isinstance(tiers, Mapping) or not tiers:
        raise LimiterRuleInvalidError(
            f"tiers is {tiers!r}: use a dict of rules, as in {{'free': Rule(10, 60)}}"
        )
    for name in tiers:
        check_text(name, "a tier's name")
    return {name: Tier(as_rules(rules, f"tier {name!r}"), name) for name, rules in tiers.items()}
