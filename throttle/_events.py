"""Telling listeners and the log what a limiter did."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Cost = int | Mapping[str, int]
Kind = Literal["allowed", "rejected", "paused", "store_error"]

log = logging.getLogger("throttle")


@dataclass(frozen=True, slots=True)
class Event:
    """Something that a limiter did.

    Attributes:
        kind: "allowed", "rejected", "paused" or "store_error".
        name: The limiter's name.
        key: The key. It may be a secret, so the `repr` leaves it out.
        cost: The cost as the call gave it; 0 for a pause or a store error.
        waited: Seconds that the call spent in line.
        retry_after: Seconds to a retry when rejected, the pause's length when paused, else None.
    """

    kind: Kind
    name: str | None
    key: Hashable = field(repr=False)
    cost: Cost = 0
    waited: float = 0.0
    retry_after: float | None = None


Listener = Callable[[Event], object]


class Audience:
    """The listeners of one limiter."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.listeners: tuple[Listener, ...] = ()
        self._by_source: dict[int, tuple[Listener, ...]] = {}

    def follow(self, source: int, listeners: tuple[Listener, ...]) -> None:
        """Replace the listeners that came from one registry."""
        self._by_source[source] = listeners
        self.listeners = sum(tuple(self._by_source.values()), ())

    def tell(
        self,
        kind: Kind,
        key: Hashable,
        cost: Cost = 0,
        waited: float = 0.0,
        retry_after: float | None = None,
    ) -> None:
        """Send an event to each listener. Call it outside any lock."""
        if not self.listeners:
            return
        event = Event(kind, self.name, key, cost, waited, retry_after)
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:
                log.exception("limiter %r: a listener failed", self.name)
