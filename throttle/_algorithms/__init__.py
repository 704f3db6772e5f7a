"""The three algorithms: arithmetic on microseconds, with no I/O, lock or clock.

stores/_lua/algorithms.lua is their one other copy. Change both; tests compare them.
"""

from .fixed_window import FixedWindow
from .meter import Meter, Quota
from .sliding_window import SlidingWindow
from .token_bucket import TokenBucket

__all__ = ["METERS", "FixedWindow", "Meter", "Quota", "SlidingWindow", "TokenBucket"]

METERS: dict[str, type[Meter]] = {
    "sliding_window": SlidingWindow,
    "token_bucket": TokenBucket,
    "fixed_window": FixedWindow,
}
