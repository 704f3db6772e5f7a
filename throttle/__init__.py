"""Exact, fair rate limits for sync and async functions, in one process or many."""

from ._clock import Clock
from ._decision import Allowed, Decision, Rejected, Status
from ._decorator import limiter_of, rate_limited
from ._errors import LimiterRuleInvalidError, RateLimitExceeded, StoreUnavailable, ThrottleError
from ._events import Event
from ._limiter import RateLimiter
from ._permit import Permit
from ._registry import Registry, registry
from ._rule import Rule

__all__ = [
    "Allowed",
    "Clock",
    "Decision",
    "Event",
    "LimiterRuleInvalidError",
    "Permit",
    "RateLimitExceeded",
    "RateLimiter",
    "Registry",
    "Rejected",
    "Rule",
    "Status",
    "StoreUnavailable",
    "ThrottleError",
    "limiter_of",
    "rate_limited",
    "registry",
]
