"""What this process knows of its own calls on one limiter."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from .._system.locks import Guarded
from .._system.sleepers import Sleeper
from ..stores.base import Backend
from .hosts import Hosts
from .queue import QueuesByKey
from .slots import SlotUse

_EVERY_KEY: Any = object()


class Callers(Guarded):
    """This process's calls on one backend, whichever limiter object they came by."""

    def __init__(self) -> None:
        super().__init__(borrowed=True)
        self.queues: QueuesByKey = {}  # empty when nobody waits
        self.used_by_tasks: set[SlotUse] = set()
        self.estimates: dict[Hashable, set[int]] = {}  # the calls that may yet bring a refund
        self.backing_off: dict[Sleeper, Hashable] = {}  # refused calls, and their keys
        self.has_children = False
        self.hosts = Hosts()

    def end_backoffs(self, key: Hashable = _EVERY_KEY) -> None:
        """Wake the calls that are backing off by themselves."""
        for sleeper, own in self.backing_off.copy().items():
            if key is _EVERY_KEY or own == key:
                sleeper.wake()

    def after_fork(self) -> None:
        for each in (self.queues, self.used_by_tasks, self.estimates, self.backing_off):
            each.clear()

    def open_estimate(self, key: Hashable, call_id: int) -> None:
        """Note that a call may bring a refund."""
        with self.lock:
            self.estimates.setdefault(key, set()).add(call_id)

    def close_estimate(self, key: Hashable, call_id: int) -> None:
        """Note that a call has settled."""
        with self.lock:
            calls = self.estimates.get(key, set())
            calls.discard(call_id)
            if not calls:
                self.estimates.pop(key, None)


_callers: WeakValueDictionary[Hashable, Callers] = WeakValueDictionary()


def callers_of(backend: Backend) -> Callers:
    """Return the same for all backends that have the same accounts, for as long as it is kept."""
    return _callers.setdefault(backend.identity, Callers())
