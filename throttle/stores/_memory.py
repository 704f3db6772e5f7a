"""Accounts in this process's memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

from .._algorithms import METERS, Meter
from .._checks import SECOND
from .._clock import ClockLike, Timeline
from .._ledger import Account
from .._locks import Guarded
from .._operations import PAID, Demand, Refusal, Settlement, Snapshot, Terms, Verdict
from ._base import Book, Store, check_hashable
from ._generations import Generations

T = TypeVar("T")

_MINUTE = 60 * SECOND
_UNEXPLAINED = Refusal(0, None)


class MemoryStore(Store):
    """Usage in this process. Limiters with one name on one MemoryStore share their quota."""

    def __init__(self) -> None:
        self._books: dict[Hashable, MemoryBook] = {}

    def _open(self, name: str | None, clock: ClockLike | None) -> MemoryBook:
        book = MemoryBook(clock)
        if name is None:
            return book
        book.changes_unseen = True
        return self._books.setdefault(name, book)

    def __repr__(self) -> str:
        return "MemoryStore()"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MemoryStore cannot leave its process: use a SQLite or Redis store")


class Replayed:
    """A key whose time comes from its caller's timestamps."""

    __slots__ = ("record", "latest", "touched")

    quota = False  # as on Account

    def __init__(self, latest: int, touched: int) -> None:
        self.record: Meter | Account | None = None
        self.latest = latest
        self.touched = touched

    def take(self, demand: Demand) -> Verdict:
        """Decide at the latest timestamp."""
        record: Any = self.record
        if record is not None and record.quota is demand.sole:
            if record.take(demand.sole, self.latest, demand.amount):
                record.trim(self.latest)  # No sweep does, since it does not know this key's time.
                return PAID
            return _refusal(record, demand, self.latest)
        account = _as_account(record, self.latest)
        verdict = account.take(demand, None, self.latest)
        self.record = _compact(account)
        return verdict


# A key with one meter and nothing else is kept as that meter alone, which is smaller and faster.
Record = Meter | Account | Replayed


class MemoryBook(Book, Guarded):
    """One limiter's records. Once a period, calls take turns to sweep out those that expired."""

    def __init__(self, clock: ClockLike | None) -> None:
        Guarded.__init__(self)
        self.clock = clock
        self._timeline = Timeline(clock)
        self._records: Generations[Record] = Generations()
        self._span = 0  # the longest window seen
        self._has_slots = False
        self._sweep_at = self._next_period = self._newest = self._touched = -(SECOND**4)

    @property
    def guard(self) -> Guarded:  # type: ignore[override]
        return self

    def after_fork(self) -> None:
        # The parent's calls will not end here, so their slots would never come free.
        for _, record in self._records if self._has_slots else ():
            if isinstance(record, Account):
                record.slots = {}

    def take(
        self, key: Hashable, demand: Demand, terms: Terms | None = None, explain: bool = True
    ) -> Verdict:
        lock = self.lock
        try:  # `with` would add an eighth to a decision.
            lock.acquire()
            read = time.monotonic_ns  # Timeline.now's first step, without the cost of a call
            now = read() // 1000 if read is self._timeline.native else self._timeline.now()
            try:
                record: Any = self._records.recent[key]
            except (KeyError, TypeError):
                record = None
            if record is None:
                record = self._first_record(key, demand, terms, now)
            quota = demand.sole
            verdict: Verdict
            if record is None or record.quota is not quota or terms is not None:
                verdict = self._change(key, now, Account.take, demand, terms)
            elif record.take(quota, now, demand.amount):
                verdict = PAID
            elif explain:
                verdict = _refusal(record, demand, now)
            else:
                verdict = _UNEXPLAINED
            if now >= self._sweep_at:
                self._sweep(now)
            return verdict
        finally:
            try:
                lock.release()
            except RuntimeError:  # Ctrl-C came before the lock did.
                pass

    def take_at(self, key: Hashable, demand: Demand, timestamp: int) -> Verdict:
        """Decide at the caller's timestamp, or at the key's latest if that is later."""
        with self.lock:
            now = self._timeline.now()
            if demand.span > self._span:
                self._span = demand.span
            if now > self._touched:
                self._touched = now + SECOND  # Coarse, so that many keys share one int.
            replayed = self._find(key, now)
            if not isinstance(replayed, Replayed):
                if replayed is not None and self._is_alive(replayed, now):
                    raise _mixed_time()
                replayed = self._records.recent[key] = Replayed(timestamp, self._touched)
            replayed.touched = self._touched
            if timestamp > replayed.latest:
                replayed.latest = timestamp
            if timestamp > self._newest:
                self._newest = timestamp
            verdict = replayed.take(demand)
            if now >= self._sweep_at:
                self._sweep(now)
            return verdict

    def settle(self, key: Hashable, settlement: Settlement) -> int:
        with self.lock:
            return self._change(key, self._timeline.now(), Account.settle, settlement)

    def peek(self, key: Hashable, demand: Demand) -> Snapshot:
        with self.lock:
            now = self._timeline.now()
            record = self._find(key, now)
            if isinstance(record, Replayed):
                now, record = record.latest, record.record
            return _as_account(record, now).peek(demand, now)

    def pause(self, key: Hashable, length: int) -> None:
        with self.lock:
            now = self._timeline.now()
            self._change(key, now, Account.extend_pause, length)
            if now >= self._sweep_at:
                self._sweep(now)

    def reset(self, key: Hashable) -> None:
        with self.lock:
            self._records.revive(key)
            self._keep_slots(key, self._records.recent.pop(key, None))

    def reset_all(self) -> None:
        with self.lock:
            old, self._records = self._records, Generations()
            for key, record in old if self._has_slots else ():
                self._keep_slots(key, record)

    def _keep_slots(self, key: Hashable, record: Record | None) -> None:
        if isinstance(record, Account) and record.slots:
            record.reset()
            self._records.recent[key] = record

    def _find(self, key: Hashable, now: int) -> Record | None:
        record = self._records.recent.get(key)
        if record is None:
            if self._records.is_crowded:
                self._sweep_at = now
            if isinstance(record := self._records.revive(key), Meter):
                record.trim(now)  # The sweep may not reach it now.
        return record

    def _first_record(
        self, key: Hashable, demand: Demand, terms: Terms | None, now: int
    ) -> Record | None:
        check_hashable(key)
        if demand.span > self._span:
            self._span = demand.span
        record, quota = self._find(key, now), demand.sole
        if record is None and quota is not None and terms is None:
            record = self._records.recent[key] = METERS[quota.algorithm](quota, now)
        return record

    def _change(self, key: Hashable, now: int, operation: Callable[..., T], *args: object) -> T:
        record = self._find(key, now)
        if isinstance(record, Replayed):
            raise _mixed_time()
        account = _as_account(record, now)
        result = operation(account, *args, now)
        if account.slots:
            self._has_slots = True
        if (kept := _compact(account)) is not None:
            self._records.recent[key] = kept
        else:
            self._records.recent.pop(key, None)
        return result

    def _sweep(self, now: int) -> None:
        records = self._records
        if not records.is_sweeping and now >= self._next_period:
            records.begin_pass(idle_too=True)
            self._next_period = now + min(max(self._span, SECOND), _MINUTE)
        elif not records.is_sweeping and records.is_crowded:
            records.begin_pass(idle_too=False)
        records.sweep(self._is_alive, now)
        self._sweep_at = now if records.is_sweeping else self._next_period

    def _is_alive(self, record: Record, now: int) -> bool:
        if isinstance(record, Replayed):
            expiry = record.record.expiry(record.latest) if record.record else record.latest
            behind = max(expiry, record.latest + self._span) <= self._newest
            return not behind or now < record.touched + self._span + _MINUTE
        if isinstance(record, Account):
            record.advance(now)
        elif record.expiry(now) > now:
            record.trim(now)
        return record.expiry(now) > now


def _refusal(meter: Meter, demand: Demand, now: int) -> Refusal:
    return Refusal(meter.wait(meter.quota, now, demand.amount), demand.charges[0][0].rule)


def _as_account(record: Meter | Account | None, now: int) -> Account:
    if isinstance(record, Account):
        account = record
    else:
        account = Account()
        if record is not None:
            account.meters[record.quota.id] = record
    account.advance(now)
    return account


def _compact(account: Account) -> Meter | Account | None:
    if account.holds or account.slots or account.pause or len(account.meters) > 1:
        return account
    meter = next(iter(account.meters.values()), None)
    return account if meter and account.epoch else meter


def _mixed_time() -> ValueError:
    return ValueError(
        "this key has been used both with timestamps and with the limiter's clock: "
        "keep to one of them, or reset the key first"
    )
