"""What a limiter does while its shared store is unavailable."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TypeVar

from .._clock import ClockLike, real_seconds
from .._errors import StoreUnavailable
from .._events import Audience, log
from .._locks import Guarded
from .._operations import (
    PAID,
    Demand,
    Ending,
    Receipt,
    Refusal,
    Settlement,
    Snapshot,
    Terms,
    Verdict,
)
from ._base import Book
from ._memory import MemoryBook

T = TypeVar("T")

_LEAST_REST = 1.0  # seconds between tries of a store that is down
_REST_PER_TIMEOUT = 4
_MOST_DOUBTFUL_SLOTS = 100


class FailoverBook(Book):
    """Passes operations to `primary`, and follows `on_store_error` when it fails."""

    changes_unseen = True

    def __init__(
        self, primary: Book, on_store_error: str, clock: ClockLike | None, audience: Audience
    ) -> None:
        self.clock, self.guard, self.remote = primary.clock, primary.guard, primary.remote
        assert primary.remote is not None
        self._catch_up = primary.remote._workers.catch_up
        self._primary = primary
        self._mode = on_store_error
        self._audience = audience
        self._local = MemoryBook(clock)
        self._state = Guarded()
        self._down = False
        self._next_try = self._rest = 0.0
        # Slots that would stay taken for a whole lease unless they are freed on recovery.
        self._unfreed: deque[tuple[Hashable, int]] = deque()

    def take(
        self, key: Hashable, demand: Demand, terms: Terms | None = None, explain: bool = True
    ) -> Verdict:
        self._catch_up()
        # A take that timed out may still have been granted.
        in_doubt = terms and terms.max_in_flight and len(self._unfreed) < _MOST_DOUBTFUL_SLOTS
        slot_id = terms.call_id if terms and in_doubt else 0
        verdict = self._try(key, slot_id, self._primary.take, key, demand, terms)
        if verdict is None:
            verdict = self._stand_in().take(key, demand, terms)
            if terms and isinstance(verdict, Receipt):
                return verdict._replace(from_fallback=True)
        return verdict

    def settle(self, key: Hashable, settlement: Settlement) -> int:
        if settlement.receipt.from_fallback:
            return self._stand_in().settle(key, settlement)
        if settlement.slot_id and self._is_resting():
            self._unfreed.append((key, settlement.slot_id))
            return settlement.receipt.stamp
        stamp = self._try(key, settlement.slot_id, self._primary.settle, key, settlement)
        return settlement.receipt.stamp if stamp is None else stamp

    def peek(self, key: Hashable, demand: Demand) -> Snapshot:
        self._catch_up()
        snapshot = self._try(key, 0, self._primary.peek, key, demand)
        return snapshot or self._stand_in().peek(key, demand)

    def pause(self, key: Hashable, length: int) -> None:
        self._try(key, 0, self._primary.pause, key, length)
        if self._mode == "local":
            self._local.pause(key, length)

    def reset(self, key: Hashable) -> None:
        self._catch_up()
        self._try(key, 0, self._primary.reset, key)
        self._local.reset(key)

    def reset_all(self) -> None:
        self._catch_up()
        self._try(None, 0, self._primary.reset_all)
        self._local.reset_all()

    def _stand_in(self) -> Book:
        return self._local if self._mode == "local" else MemoryBook(None)  # Empty allows all.

    def _is_resting(self) -> bool:
        return self._down and self._mode != "raise" and real_seconds() < self._next_try

    def _try(
        self, key: Hashable, slot_id: int, operation: Callable[..., T], *args: object
    ) -> T | None:
        """Return the store's answer, or None if a stand-in is to answer."""
        if self._down and self.remote:
            self.remote._check_key(key)
            with self._state.lock:
                if self._is_resting():
                    return None
                self._next_try = real_seconds() + self._rest  # One caller tries for all.
        began = real_seconds()
        try:
            answer = operation(*args)
            if self._unfreed:
                self._free_slots()
                if isinstance(answer, (Refusal, Snapshot)):
                    answer = operation(*args)
        except StoreUnavailable as error:
            if slot_id:
                self._unfreed.append((key, slot_id))
            self._note_failure(key, error, real_seconds() - began)
            if self._mode == "raise":
                raise
            return None
        if self._down and self._set_down(False):
            log.warning("limiter %r: its store is back", self._audience.name)
        return answer

    def _free_slots(self) -> None:
        # One that fails while the store works is left to its lease.
        with suppress(IndexError, StoreUnavailable):
            while True:
                key, slot_id = self._unfreed.popleft()
                self._primary.settle(key, Settlement(slot_id, PAID, (), Ending.FAILED, slot_id))

    def _note_failure(self, key: Hashable, error: StoreUnavailable, took: float) -> None:
        rest = max(_LEAST_REST, _REST_PER_TIMEOUT * took)
        self._rest = max(rest, self._rest) if self._down else rest
        self._next_try = real_seconds() + self._rest
        if self._set_down(True):
            name, mode = self._audience.name, self._mode
            log.warning("limiter %r: following on_store_error=%r, as %s", name, mode, error)
        self._audience.tell("store_error", key)

    def _set_down(self, down: bool) -> bool:
        """Record the store's state, and say whether that is news."""
        with self._state.lock:
            was, self._down = self._down, down
            return was != down
