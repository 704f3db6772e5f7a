"""Rate limits for sync and async functions, configured or learned, in one process or a fleet."""

from ._api.decorator import limiter_of, rate_limited
from ._api.limiter import RateLimiter
from ._api.permit import Permit
from ._api.registry import Registry, registry
from ._model import pickles as _pickles
from ._model import results as _results
from ._model.errors import LimiterRuleInvalidError, StoreUnavailable, ThrottleError
from ._model.feedback import Feedback, Quota
from ._model.results import Allowed, Decision, Event, RateLimitExceeded, Rejected, Status
from ._model.rule import Rule
from ._system.clock import Clock

__all__ = [
    "Allowed",
    "Clock",
    "Decision",
    "Event",
    "Feedback",
    "LimiterRuleInvalidError",
    "Permit",
    "Quota",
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

_PARTS_OF_STATUS = {"RuleStatus": _results.RuleStatus, "Learned": _results.Learned}

_pickles.pickle_under(
    __name__,
    *[globals()[name] for name in __all__ if name not in ("Decision", "registry")],
    *_PARTS_OF_STATUS.values(),
    formerly=("_limiter", "_rule", "_errors", "_decision", "_events"),
)
# Pickles must find those two here, although they are not public.
globals()["__getattr__"] = _pickles.finder(__name__, _PARTS_OF_STATUS)
