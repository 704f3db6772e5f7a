"""What the SQLite and Redis stores have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable

from .._checks import SECOND, Duration, duration
from .._clock import ClockLike, reader_of, real_seconds
from .._errors import LimiterRuleInvalidError, StoreUnavailable
from ._base import Store
from ._keys import digest_of
from ._workers import Workers, submitted_at

_LATEST_TIME = 5 * 10**15  # so that a time plus the longest wait is exact in a double


class SharedStore(Store):
    """A store behind I/O. Async callers use its sync operations from a worker thread."""

    _is_shared = True

    def __init__(self, timeout: Duration, lease: Duration, concurrency: int) -> None:
        self._timeout = duration(timeout, "timeout", least=1000) / SECOND
        self._lease = duration(lease, "lease", least=1000)
        self._workers = Workers(concurrency)
        self._timed_out: tuple[float, BaseException] | None = None

    @abstractmethod
    def _identity(self) -> Hashable:
        """Return what says which data this store holds."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedStore) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash(self._settings())

    def _settings(self) -> Hashable:
        return type(self), self._identity(), self._timeout, self._lease

    def _options(self) -> dict[str, float]:
        """Return the keywords that differ from their defaults."""
        options = {"timeout": (self._timeout, 1), "lease": (self._lease / SECOND, 600)}
        return {name: value for name, (value, default) in options.items() if value != default}

    def _check_key(self, key: Hashable) -> None:
        digest_of(key)

    def _check_turn(self, began: float) -> None:
        """Fail an operation that queued behind one which timed out, instead of timing out too.

        Queueing has no time limit of its own, because a busy store is not one that is down.
        """
        if self._timed_out and self._timed_out[0] > (submitted_at() or began):
            raise self._unavailable(self._timed_out[1]) from self._timed_out[1]

    def _failed(self, error: BaseException, began: float) -> StoreUnavailable:
        now = real_seconds()
        if now - began > self._timeout / 2:
            self._timed_out = (now, error)
        return self._unavailable(error)

    def _unavailable(self, error: BaseException) -> StoreUnavailable:
        reason = str(error).partition(", with args")[0]  # Redis may echo a password there.
        return StoreUnavailable(f"{self!r} is unavailable: {type(error).__name__}: {reason}")


def shared_reader_of(clock: ClockLike) -> Callable[[], int]:
    """Return a function that reads `clock` in microseconds, within what a store can hold."""
    read = reader_of(clock)

    def checked() -> int:
        if abs(now := read()) > _LATEST_TIME:
            raise LimiterRuleInvalidError(
                f"the clock says {now / SECOND}: on a shared store, use a clock that gives "
                f"seconds, within {_LATEST_TIME // SECOND:,} of 0"
            )
        return now

    return checked
