"""Where a limiter's calls are counted, and where they wait."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from .._system.clock import ClockLike, wait_clock_of
from .._system.locks import Guarded
from .._system.sleepers import Sleeper
from ..stores.base import Backend, OnFailure, OnStoreError, Store, open_backend
from ..stores.memory.accounts import MemoryBackend
from .hosts import Hosts
from .places import QueuesByKey
from .slots import SlotUse

_EVERY_KEY: Any = object()


class Storage(NamedTuple):
    """The options that say where usage is kept. No `store` means the limiter's own memory.

    `is_chosen` says that the user has named the store, even if as that memory.
    """

    store: Store | None
    on_store_error: OnStoreError
    clock: ClockLike | None
    is_chosen: bool = False


class Callers(Guarded):
    """This process's calls on one limiter's accounts, whichever limiter object they came by."""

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


class Home:
    """A limiter has its own, and a test can move it to another for a while."""

    __slots__ = ("backend", "callers", "queues", "clock", "check_key")

    def __init__(
        self, backend: Backend, callers: Callers, check_key: Callable[[Hashable], None]
    ) -> None:
        self.backend = backend
        self.callers = callers
        self.queues = callers.queues
        self.clock = wait_clock_of(backend.clock)
        self.check_key = check_key


_callers: WeakValueDictionary[tuple[Store, str], Callers] = WeakValueDictionary()


def open_home(
    name: str | None, storage: Storage, check_key: Callable[[Hashable], None], on_failure: OnFailure
) -> Home:
    """Return the home of the limiter `name`, without doing I/O."""
    store, mode, clock, _ = storage
    if store is None or name is None:
        return Home(MemoryBackend(clock), Callers(), check_key)
    backend = open_backend(store, name, clock, mode, on_failure)
    return Home(backend, _callers.setdefault((store, name), Callers()), check_key)
