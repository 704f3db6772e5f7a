"""Rate limits for sync and async functions, configured or learned, in one process or a fleet."""

from ._api.decorator import limiter_of, rate_limited
from ._api.limiter import RateLimiter
from ._api.permit import Permit
from ._api.registry import Registry, registry
from ._engine.config import Mode
from ._model import pickles as _pickles
from ._model.errors import LimiterRuleInvalidError, StoreUnavailable, ThrottleError
from ._model.feedback import Feedback, Quota
from ._model.results import (
    Allowed,
    Decision,
    Event,
    Learned,
    RateLimitExceeded,
    Rejected,
    RuleStatus,
    Status,
)
from ._model.rule import Rule
from ._model.version import __version__ as __version__
from ._system.clock import Clock

__all__ = [
    "Allowed",
    "Clock",
    "Decision",
    "Event",
    "Feedback",
    "Learned",
    "LimiterRuleInvalidError",
    "Mode",
    "Permit",
    "Quota",
    "RateLimitExceeded",
    "RateLimiter",
    "Registry",
    "Rejected",
    "Rule",
    "RuleStatus",
    "Status",
    "StoreUnavailable",
    "ThrottleError",
    "limiter_of",
    "rate_limited",
    "registry",
]

_pickles.pickle_under(
    __name__,
    *[globals()[name] for name in __all__ if name not in ("Decision", "Mode", "registry")],
    formerly=("_limiter", "_rule", "_errors", "_decision", "_events"),
)
