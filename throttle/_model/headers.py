"""Writing the IETF's RateLimit fields, which `throttle.http` reads."""

import math
from collections.abc import Iterable

from .causes import plain_token
from .checks import REQUESTS
from .rule import Rule


def size_of(rule: Rule) -> int:
    """Return what a rule has room for when nothing is spent, its burst quota included."""
    return (rule.capacity or rule.max_requests) + (size_of(rule.burst) if rule.burst else 0)


def rate_limit_fields(standings: Iterable[tuple[Rule, int, float]]) -> dict[str, str]:
    """Return the fields for rules, each with what remains and the seconds to its reset."""
    limits: dict[str, str] = {}
    policies: dict[str, str] = {}
    for rule, remaining, reset_after in standings:
        size, window = size_of(rule), math.ceil(_time_to_refill(rule))
        unit = "" if rule.unit == REQUESTS else plain_token(rule.unit) or "units"
        name = "-".join(filter(None, (str(size), unit, f"per-{window}s")))
        limits.setdefault(name, f'"{name}";r={remaining};t={math.ceil(reset_after)}')
        policies[name] = f'"{name}";q={size};w={window}' + (f';qu="{unit}"' if unit else "")
    fields = {"RateLimit": limits, "RateLimit-Policy": policies}
    return {field: ", ".join(items.values()) for field, items in fields.items() if items}


def _time_to_refill(rule: Rule) -> float:
    own = rule.window * rule.capacity / (rule.max_requests or 1) if rule.capacity else rule.window
    return max(own, _time_to_refill(rule.burst)) if rule.burst else own
