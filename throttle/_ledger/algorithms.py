"""The meter of each algorithm."""

from .fixed_window import FixedWindow
from .meter import Meter
from .sliding_window import SlidingWindow
from .token_bucket import TokenBucket

METERS: dict[str, type[Meter]] = {
    "sliding_window": SlidingWindow,
    "token_bucket": TokenBucket,
    "fixed_window": FixedWindow,
}
