"""What a limiter needs of a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

from .._clock import ClockLike
from .._locks import Guarded
from .._operations import Demand, Settlement, Snapshot, Terms, Verdict

if TYPE_CHECKING:
    from ._workers import Workers


class Remote(Protocol):
    """A store whose operations do I/O."""

    _workers: Workers

    def _check_key(self, key: Hashable) -> None: ...


class Book(ABC):
    """One limiter's accounts in a store. Each operation is atomic on its key."""

    clock: ClockLike | None  # what waits are timed by; None is the default clock
    guard: Guarded  # whose lock the operations take
    remote: Remote | None = None
    changes_unseen = False  # whether other limiters write here too, so that waiters must poll

    @abstractmethod
    def take(
        self, key: Hashable, demand: Demand, terms: Terms | None = None, explain: bool = True
    ) -> Verdict:
        """Admit a call, or spend nothing. Without `explain`, a refusal need not have its wait."""

    @abstractmethod
    def settle(self, key: Hashable, settlement: Settlement) -> int:
        """Correct or end a call. Return when its charge lands."""

    @abstractmethod
    def peek(self, key: Hashable, demand: Demand) -> Snapshot:
        """Report on a key without creating it."""

    @abstractmethod
    def pause(self, key: Hashable, length: int) -> None:
        """Refuse every call for `length` microseconds."""

    @abstractmethod
    def reset(self, key: Hashable) -> None:
        """Forget a key's usage."""

    @abstractmethod
    def reset_all(self) -> None:
        """Forget every key's usage."""


class Store(ABC):
    """Holds books by limiter name. Stores that are equal hold the same books."""

    _is_shared = False

    @abstractmethod
    def _open(self, name: str | None, clock: ClockLike | None) -> Book:
        """Return a limiter's book, without doing I/O."""

    def _check_key(self, key: Hashable) -> None:
        """Refuse a key that this store cannot hold, without showing it."""
        check_hashable(key)


def check_hashable(key: Hashable) -> None:
    """Refuse a key that a dict cannot hold, without showing it."""
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f"the key is an unhashable {type(key).__name__}: use a str, an int or a tuple of them"
        ) from None
