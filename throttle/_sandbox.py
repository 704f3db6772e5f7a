"""Giving every limiter on a default clock an empty, simulated world for a while."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

from ._locks import Guarded
from ._simulated import SimulatedClock
from .stores._base import Book, Store
from .stores._memory import MemoryStore


class Sandbox:
    """Stands in for every store, so that limiters which share a quota still do."""

    def __init__(self, clock: SimulatedClock) -> None:
        self._clock = clock
        self._stand_ins: dict[Store, MemoryStore] = {}

    def open(self, store: Store | None, name: str | None) -> Book:
        """Return the book that stands in for the one `store` has under `name`."""
        if store is None:
            return MemoryStore()._open(None, self._clock)
        return self._stand_ins.setdefault(store, MemoryStore())._open(name, self._clock)


class Follower(Protocol):
    """A limiter, as far as this module knows."""

    def _follow_sandboxes(self, sandboxes: Sequence[Sandbox]) -> None: ...


_guard = Guarded()
_limiters: WeakSet[Follower] = WeakSet()
_sandboxes: list[Sandbox] = []


def enrol(limiter: Follower) -> None:
    """Have `limiter` follow the sandboxes, those that are open now included."""
    with _guard.lock:
        _limiters.add(limiter)
        limiter._follow_sandboxes(_sandboxes)


@contextmanager
def sandboxed(clock: SimulatedClock) -> Iterator[None]:
    """Put the limiters in a new sandbox that runs on `clock`."""
    sandbox = Sandbox(clock)
    try:
        with _guard.lock:
            _sandboxes.append(sandbox)
            _announce()
        yield
    finally:
        with _guard.lock:
            _sandboxes.remove(sandbox)
            _announce()


def _announce() -> None:
    for limiter in list(_limiters):
        limiter._follow_sandboxes(_sandboxes)
