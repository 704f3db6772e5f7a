"""What a limiter needs of a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from .._model.charges import Charges
from .._model.keys import check_hashable
from .._model.operations import Operation, Receipt, Verdict
from .._system.clock import ClockLike
from .._system.sleepers import Sleeper
from .record import Record

_REDIS_SERVERS = ("redis", "rediss", "valkey", "valkeys")
REDIS_SCHEMES = (*_REDIS_SERVERS, *(f"{scheme}+cluster" for scheme in _REDIS_SERVERS), "unix")
POSTGRES_SCHEMES = ("postgresql", "postgres")

OnStoreError = Literal["raise", "allow", "local"]
OnFailure = Callable[[Hashable], None]  # hears the key of an operation that the store failed

NEEDS_IO: Any = object()


class Part(NamedTuple):
    """An operation, and the account that it is for. Parts that go together are of one kind."""

    accounts: Accounts
    key: Hashable
    operation: Operation


class Accounts(ABC):
    """One limiter's accounts in a store."""

    clock: ClockLike | None  # what waits are timed by; None is the default clock
    record: Record
    needs_io = False

    @abstractmethod
    def take(self, key: Hashable, charges: Charges, explain: bool = True) -> Verdict:
        """Admit a call that has no end, or give None if it must take the general way.

        Without `explain`, a refusal need not have its wait.
        """

    @abstractmethod
    def at_once(self, key: Hashable, operation: Operation) -> Any:
        """Run one operation and return what it gives, or else do nothing and return `NEEDS_IO`."""

    @abstractmethod
    async def run(
        self, parts: Sequence[Part], is_async: bool, meanwhile: Callable[[], None] | None = None
    ) -> Sequence[Any]:
        """Run operations on accounts of one group, and return what each gives.

        Takes pass together or not at all. `meanwhile` is called once nothing can overtake them.
        """

    @abstractmethod
    def post(self, parts: Sequence[Part]) -> None:
        """Have operations run before any later ones, without waiting for them."""

    @abstractmethod
    def reset_all(self) -> None:
        """Reset every key."""

    def group_of(self, key: Hashable) -> Hashable:
        """Return what is equal for accounts that can be changed in one atomic step."""
        return None

    def fate_of(self, key: Hashable) -> Hashable:
        """Return what is equal for accounts whose callers one outage makes raise, or None."""
        return None

    def issuer_of(self, receipt: Receipt) -> Accounts:
        """Return the accounts that gave `receipt`, and so must hear how its call ends."""
        return self

    def watch(self, key: Hashable, sleeper: Sleeper, closely: bool = False) -> None:  # noqa: B027
        """Wake `sleeper` when another process may have made room; `closely`, without delay."""

    def unwatch(self, key: Hashable, sleeper: Sleeper) -> None:  # noqa: B027
        """Undo `watch`."""


def in_groups(parts: Sequence[Part]) -> list[list[Part]]:
    """Split operations into runs that a store can do in one atomic step."""
    if len(parts) < 2:
        return [list(parts)] if parts else []
    runs = groupby(parts, lambda part: (type(part.operation), part.accounts.group_of(part.key)))
    return [list(run) for _, run in runs]


class Store(ABC):
    """Holds accounts by limiter name. Stores that are equal hold the same ones."""

    _is_shared = False

    @abstractmethod
    def _open(
        self, name: str, clock: ClockLike | None, mode: OnStoreError, on_failure: OnFailure
    ) -> Accounts: ...

    def _check_key(self, key: Hashable) -> None:
        check_hashable(key)

    def close(self) -> None:  # noqa: B027
        """Deliver what is on its way, and close the connections. Later use opens them again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


# A store's public face has nothing for the engine on it, so the engine comes in by these.


def open_accounts(
    store: Store, name: str, clock: ClockLike | None, mode: OnStoreError, on_failure: OnFailure
) -> Accounts:
    """Return a limiter's accounts, without doing I/O."""
    return store._open(name, clock, mode, on_failure)


def is_shared(store: Store | None) -> bool:
    """Say whether other processes can use `store`."""
    return store is not None and store._is_shared


def key_check_of(store: Store | None) -> Callable[[Hashable], None]:
    """Return a function that refuses a key which `store` cannot hold, without showing it."""
    return store._check_key if store and store._is_shared else check_hashable
