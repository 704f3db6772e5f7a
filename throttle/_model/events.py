"""What a limiter tells its listeners and the log."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from .checks import Cost
from .pickles import loads_older_pickles
from .rule import Rule

Kind = Literal["allowed", "rejected", "paused", "store_error", "refused_by_server"]

log = logging.getLogger("throttle")


@loads_older_pickles
@dataclass(frozen=True, slots=True)
class Event:
    """Something that a limiter did.

    Attributes:
        kind: "allowed", "rejected", "paused", "store_error" or "refused_by_server".
        name: The limiter's name. For a refusal, it is that of the level that refused.
        key: The key. It may be a secret, so the `repr` leaves it out.
        cost: The cost as the call gave it; 0 for a pause or a store error.
        waited: Seconds that the call spent in the queue.
        retry_after: Seconds to a retry when refused, the pause's length when paused, else None.
        rule: The rule with the longest wait, when one rejected the call.
        reason: A few words on what rejected the call or paused the key, or "".
    """

    kind: Kind
    name: str | None
    key: Hashable = field(repr=False)
    cost: Cost = 0
    waited: float = 0.0
    retry_after: float | None = None
    rule: Rule | None = field(default=None, compare=False)
    reason: str = field(default="", compare=False)
    _cause: str = field(default="", compare=False, repr=False)


def cause_of(event: Event) -> str:
    """Return the kind of its reason."""
    return event._cause


Listener = Callable[[Event], object]
