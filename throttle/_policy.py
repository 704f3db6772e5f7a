"""A limiter's rules and tiers, and what a call's cost demands of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from reprlib import repr as brief
from typing import Any

from ._algorithms import Quota
from ._checks import check_callback, check_choice, check_text, duration, whole
from ._errors import LimiterRuleInvalidError
from ._events import Cost
from ._operations import Demand, Limit
from ._rule import REQUESTS, Rule

Rules = Rule | Iterable[Rule]
Tiers = Mapping[str, Rules]
TierOf = Callable[[Any], str]

_MAX_CACHED_COSTS = 256


class Tier:
    """Rules that apply together. `demands` caches the demand of each int cost."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.limits = [_limit(rule) for rule in rules]
        self.demands: dict[int, Demand] = {}
        owners: dict[str, Rule] = {}
        for rule, *quotas in self.limits:
            for quota in filter(None, quotas):
                if quota.id in owners:
                    raise LimiterRuleInvalidError(
                        f"{owners[quota.id]!r} and {rule!r} count the same unit over the same "
                        "window with the same algorithm: keep the stricter one"
                    )
                owners[quota.id] = rule


class Policy:
    """Everything that decides whether a call may pass. Replaced whole, never changed."""

    def __init__(
        self,
        rules: Rules | None,
        tiers: Tiers | None,
        tier_of: TierOf | None,
        max_in_flight: int | None,
    ) -> None:
        if rules is not None and tiers is not None:
            raise LimiterRuleInvalidError("both rules and tiers were given: pass one of them")
        if rules is None and tiers is None and max_in_flight is None:
            raise LimiterRuleInvalidError(
                "there is no limit: pass a count and a window, rules=, tiers= or max_in_flight="
            )
        if tier_of is not None:
            check_callback(tier_of, "tier_of")
        self.tier_of = tier_of
        self.max_in_flight = 0 if max_in_flight is None else whole(max_in_flight, "max_in_flight")
        self.untiered = Tier(() if rules is None else _as_rules(rules, "rules"))
        self.tiers = {} if tiers is None else _as_tiers(tiers)
        self.rules = sum((tier.rules for tier in self.tiers.values()), self.untiered.rules)
        self.units = dict.fromkeys([REQUESTS, *(rule.unit for rule in self.rules)])

    def options(self) -> dict[str, Any]:
        """Return the keywords that would make a limiter with this policy."""
        options = {
            "rules": list(self.untiered.rules),
            "tiers": {name: list(tier.rules) for name, tier in self.tiers.items()},
            "tier_of": self.tier_of if self.tiers else None,
            "max_in_flight": self.max_in_flight,
        }
        return {name: value for name, value in options.items() if value}

    def demand(self, key: Hashable, cost: Cost, tier: str | None, query: bool = False) -> Demand:
        """Work out a call's demand. A `query` may leave units out."""
        chosen = self._tier(key, tier) if self.tiers or tier is not None else self.untiered
        if type(cost) is int and (known := chosen.demands.get(cost)):
            return known
        costs = {REQUESTS: 1, **self.costs(cost, "cost")}
        complete = True
        for rule, main, burst in chosen.limits:
            room = max(main.size, burst.size) if burst else main.size
            if rule.unit not in costs:
                complete = False
                if not query:
                    raise LimiterRuleInvalidError(
                        f"cost is {brief(cost)}, but {rule!r} counts {rule.unit!r}: "
                        f"pass cost={{{rule.unit!r}: ...}}"
                    )
            elif costs[rule.unit] > room:
                raise LimiterRuleInvalidError(
                    f"a cost of {costs[rule.unit]} can never fit {rule!r}: "
                    f"split the call into parts of at most {room}, or raise the limit"
                )
        demand = Demand(chosen.limits, costs)
        if type(cost) is int and complete:
            if len(chosen.demands) >= _MAX_CACHED_COSTS:
                chosen.demands.clear()
            chosen.demands[cost] = demand
        return demand

    def costs(self, cost: Cost, what: str) -> dict[str, int]:
        """Check a cost, and return it by unit."""
        if not isinstance(cost, (dict, Mapping)):
            return {REQUESTS: whole(cost, what, least=0)}
        for unit in cost:
            check_choice(unit, f"a unit of {what}", self.units)
        return {unit: whole(cost[unit], f"{what}[{unit!r}]", least=0) for unit in cost}

    def _tier(self, key: Hashable, tier: str | None) -> Tier:
        if not self.tiers:
            raise LimiterRuleInvalidError(
                f"tier is {brief(tier)}, but the limiter has no tiers: drop it, or pass tiers="
            )
        if tier is None and self.tier_of is not None:
            tier = self.tier_of(key)
        if isinstance(tier, str) and tier in self.tiers:
            return self.tiers[tier]
        shown = "the key itself" if tier is not None and tier == key else brief(tier)
        raise LimiterRuleInvalidError(
            f"tier is {shown}: give one of {', '.join(map(repr, self.tiers))} "
            "through tier= or tier_of="
        )


def _limit(rule: Rule) -> Limit:
    burst = _quota(rule.burst, rule, "burst") if rule.burst else None
    return Limit(rule, _quota(rule, rule, "main"), burst)


def _quota(rule: Rule, parent: Rule, role: str) -> Quota:
    window = duration(rule.window, "window")
    # Stored data is filed under this id, so its spelling is part of the stored formats.
    identity = f"{role}:{rule.algorithm}:{window}:{parent.unit}"
    size = rule.capacity or rule.max_requests
    return Quota(identity, rule.algorithm, window, rule.max_requests, size)


def _as_rules(rules: Rules, what: str) -> tuple[Rule, ...]:
    found = tuple(rules) if isinstance(rules, Iterable) else (rules,)
    if not found or not all(isinstance(rule, Rule) for rule in found):
        raise LimiterRuleInvalidError(
            f"{what} is {rules!r}: use a Rule or a list of them, as in [Rule(10, 60)]"
        )
    return found


def _as_tiers(tiers: Tiers) -> dict[str, Tier]:
    if not isinstance(tiers, Mapping) or not tiers:
        raise LimiterRuleInvalidError(
            f"tiers is {tiers!r}: use a dict of rules, as in {{'free': Rule(10, 60)}}"
        )
    for name in tiers:
        check_text(name, "a tier's name")
    return {name: Tier(_as_rules(rules, f"tier {name!r}")) for name, rules in tiers.items()}
