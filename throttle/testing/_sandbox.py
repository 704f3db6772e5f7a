"""Other homes for limiters, for the length of a test."""

from __future__ import annotations

from .._engine.core import Core
from .._engine.home import Callers, Home, Storage
from .._system.clock import ClockLike
from ..stores.base import Store, key_check_of
from ..stores.memory.accounts import MemoryStore, Unlimited


class Sandbox:
    """Stands in for every store, so that limiters which share a quota still do."""

    def __init__(self, clock: ClockLike) -> None:
        self._clock = clock
        self._fallbacks: dict[Store, MemoryStore] = {}

    def home_for(self, core: Core) -> Home | None:
        """Return an empty home on the sandbox's clock, unless the limiter has its own."""
        store, mode, own_clock, _ = core.storage
        if own_clock is not None:
            return None
        fallback = store and self._fallbacks.setdefault(store, MemoryStore())
        return core.home_in(Storage(fallback, mode, self._clock), key_check_of(store))


def unlimited_home(core: Core) -> Home:
    """Return a home in which every call passes."""
    return Home(Unlimited(None), Callers(), key_check_of(core.storage.store))
