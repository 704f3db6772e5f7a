"""Telling listeners what a limiter did."""

from collections.abc import Hashable

from .._model.events import Event, Listener, log
from .._system.process import raise_if_from_signal


class Listeners:
    """Those of one limiter, from every registry that knows it."""

    def __init__(self, name: str | None) -> None:
        self.all: tuple[Listener, ...] = ()
        self._name = name
        self._by_registry: dict[int, tuple[Listener, ...]] = {}

    def follow(self, registry: int, listeners: tuple[Listener, ...]) -> None:
        """Replace the listeners that came from one registry."""
        self._by_registry[registry] = listeners
        self.all = sum(tuple(self._by_registry.values()), ())

    def tell(self, event: Event) -> None:
        """Send an event to each. Call it outside any lock."""
        for listener in self.all:
            try:
                listener(event)
            except Exception as error:
                log_failure(self._name, "a listener", error)

    def tell_of_store_error(self, key: Hashable) -> None:
        """Say that an operation on `key` failed."""
        self.tell(Event("store_error", self._name, key))


def log_failure(name: str | None, what: str, error: Exception) -> None:
    """Log an error that is not to cost the caller its result."""
    raise_if_from_signal(error)
    log.error("limiter %r: %s failed", name, what, exc_info=error)
