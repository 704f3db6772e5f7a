"""A limiter's rules and tiers, and what a call's cost asks of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from operator import itemgetter
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

from .._model.charges import Charge, Charges, rate_for, rates_of
from .._model.checks import MAX_COUNT, REQUESTS, Cost, check_callback, check_text, costs_of, whole
from .._model.errors import LimiterRuleInvalidError
from .._model.rule import Rule, Rules, as_rules
from .._system.process import preload
from ..stores.settings import OVERRIDE_FIELD, Setting, override_field

if TYPE_CHECKING:
    from .._learning.calls import Learning

Tiers = Mapping[str, Rules]
TierOf = Callable[[Any], str]
RulesOf = Callable[[Any], Rules]

_MOST_CACHED = 256


class Tier:
    """Rules that apply together. `by_cost` caches the charges of each int cost.

    `rates` has those of the `rules`, and then any that only count. `ends` says when each rule of an
    override does, by the id of its rate.
    """

    def __init__(self, rules: tuple[Rule, ...], name: str | None = None) -> None:
        self.name = name
        self.rules = rules
        self.rates = [(rule, *rates_of(rule)) for rule in rules]
        self.by_cost: dict[int, Charges] = {}
        self.ends: dict[str, int] = {}
        self.own = self  # as it is with no override
        owners: dict[str, Rule] = {}
        for rule, main, burst in self.rates:
            for rate in (main, burst) if burst else (main,):
                if rate.id in owners:
                    raise LimiterRuleInvalidError(
                        f"{owners[rate.id]!r} and {rule!r} count the same unit over the same "
                        "window with the same algorithm: keep the stricter one"
                    )
                owners[rate.id] = rule

    def under(self, overrides: tuple[tuple[str, Setting], ...]) -> Tier:
        """Return it with the rules of overrides, each of which has an owner's name."""
        tier = Tier((), self.name)
        for owner, override in overrides:
            for rule in override.rules:
                tier.rates.append((rule, *(rates := rates_of(rule, owner))))
                tier.ends[rates[0].id] = override.until
        tier.own, tier.rules = self, tuple(rule for rule, _, _ in tier.rates)
        if any(override.replaces for _, override in overrides):
            for rule, main, _ in self.rates:
                tier.rates.append((rule, rate_for(main.id, main.count, MAX_COUNT), None))
        else:
            tier.rules, tier.rates = tier.rules + self.rules, tier.rates + self.rates
        return tier


class Policy:
    """Everything that decides whether a call may pass one limiter. Replaced whole, never changed.

    `age` gives the microseconds since `set_rules` made it.
    """

    overrides: Mapping[str, Setting] = {}  # by their fields in the record
    _tier_under: Callable[[Tier, tuple[tuple[str, Setting], ...]], Tier]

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
        self.units_given: dict[str, None] = {}  # by calls, where it takes any
        self.is_empty = not (given or max_in_flight or learning)
        # Only a bucket cares when its rule changed, so only then is a clock read for it.
        self._age = age if any(rule.algorithm == "token_bucket" for rule in self.rules) else None
        self._tier_with = lru_cache(_MOST_CACHED)(Tier) if rules_of else Tier

    def replacing(self, rules: Rules | None, tiers: Tiers | None, age: Callable[[], int]) -> Policy:
        """Return this policy with other rules or tiers."""
        slots = self.max_in_flight or None
        policy = Policy(rules, tiers, self.tier_of, self.rules_of, slots, self.learning, age)
        policy.units_given = self.units_given
        return policy

    def overridden(self, overrides: Mapping[str, Setting], age: Callable[[], int]) -> Policy:
        """Return this policy under overrides."""
        policy = copy(self)
        policy.overrides, policy._age = overrides, age
        policy._tier_under = lru_cache(_MOST_CACHED)(Tier.under)
        if general := overrides.get(OVERRIDE_FIELD):
            policy.rules = general.rules + (() if general.replaces else self.rules)
        units = (rule.unit for override in overrides.values() for rule in override.rules)
        policy.units = self.units | dict.fromkeys(units)
        return policy

    def tier_for(self, key: Hashable, name: str | None) -> Tier:
        """Choose a call's rules. This may run the user's query, so a call does it once."""
        return self.with_overrides(self._own_tier_for(key, name), key)

    def with_overrides(self, tier: Tier, key: Hashable) -> Tier:
        """Return a tier under the overrides that hold for a key."""
        if not (overrides := self.overrides):
            return tier
        found = [(" override", overrides.get(OVERRIDE_FIELD))]
        if len(overrides) > (OVERRIDE_FIELD in overrides):
            with suppress(TypeError):  # A key that has no digest has no override.
                found.append((" key override", overrides.get(override_field(key))))
        held = tuple((owner, override) for owner, override in found if override)
        return self._tier_under(tier, held) if held else tier

    def _own_tier_for(self, key: Hashable, name: str | None) -> Tier:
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
        elif not query and len(self.units_given) < _MOST_CACHED:
            self.units_given |= dict.fromkeys(costs)
        is_complete, too_large = True, None
        for rule, main, burst in tier.rates:
            room = max(main.size, burst.size) if burst else main.size
            if rule.unit not in costs:
                is_complete = False
                if not (query or main.id in tier.ends):
                    raise LimiterRuleInvalidError(
                        f"cost is {brief(cost)}, but {rule!r} counts {rule.unit!r}: "
                        f"pass cost={{{rule.unit!r}: ...}}"
                    )
            elif costs[rule.unit] > room and main.id in tier.ends:
                too_large = max(
                    too_large or (0, rule), (tier.ends[main.id], rule), key=itemgetter(0)
                )
            elif costs[rule.unit] > room:
                raise LimiterRuleInvalidError(
                    f"a cost of {costs[rule.unit]} can never fit {rule!r}: "
                    f"split the call into parts of at most {room}, or raise the limit"
                )
        items = [
            Charge(rule, main, burst, costs.get(rule.unit, 0)) for rule, main, burst in tier.rates
        ]
        charges = Charges(items, costs, self.learning is not None, self._age)
        charges.too_large = too_large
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
