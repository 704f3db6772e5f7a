"""What the stores that several processes use have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from .._model.checks import SECOND, Duration, duration
from .._model.keys import digest_of
from .._system.clock import ClockLike
from .._system.process import preload
from .base import Backend, OnFailure, OnStoreError, Store
from .connection import Connection
from .memory.accounts import MemoryBackend, Unlimited
from .requests import Driver
from .shared_backend import FallbackBackend, SharedBackend

_connections: WeakValueDictionary[Hashable, Connection] = WeakValueDictionary()


class SharedStore(Store):
    """A store behind I/O. `target` is a URL, a path or a client, and `shown` has no secret."""

    _is_shared = True
    _default_clock: ClassVar[ClockLike | None]  # what waits are timed by
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, target: object, shown: str, timeout: Duration, lease: Duration, **options: str
    ) -> None:
        seconds = duration(timeout, "timeout", least=1000) / SECOND
        micros = duration(lease, "lease", least=1000)
        given = {**options, "timeout": seconds, "lease": micros / SECOND}
        defaults = {**self._defaults, "timeout": 1, "lease": 60}
        preload("hashlib", "encodings.idna")
        self._target = target
        self._options: dict[str, Any] = {
            name: value for name, value in given.items() if value != defaults[name]
        }
        self._shown = shown
        place = target if isinstance(target, str) else id(target)
        self._settings = (type(self), place, *given.values())
        connection = _connections.get(self._settings) or Connection(
            self._new_driver(seconds, micros), repr(self)
        )
        self._connection = _connections.setdefault(self._settings, connection)

    @abstractmethod
    def _new_driver(self, timeout: float, lease: int) -> Driver: ...

    def close(self) -> None:
        """Deliver what is on its way, and close the connections. Later use opens them again."""
        self._connection.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedStore) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({self._shown}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._target, str):
            name = type(self).__name__
            raise TypeError(f"a client or pool cannot be pickled: give the {name} a URL")
        return partial(type(self), self._target, **self._options), ()

    def _open(
        self, name: str, clock: ClockLike | None, mode: OnStoreError, on_failure: OnFailure
    ) -> Backend:
        details = (self._connection, name, clock, type(self)._default_clock, mode, on_failure)
        if mode == "raise":
            return SharedBackend(*details)
        backend = FallbackBackend(*details)
        backend.fallback = MemoryBackend(clock) if mode == "local" else Unlimited(None)
        return backend

    def _check_key(self, key: Hashable) -> None:
        digest_of(key)


def reopened(store: SharedStore, **options: Any) -> tuple[SharedStore, Connection]:
    """Return the store at the same place with other options, and its connection."""
    make, _ = store.__reduce__()
    other: SharedStore = make(**options)
    return other, other._connection
