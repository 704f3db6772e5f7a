"""One limiter's accounts in memory, and the store that shares them by name."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NoReturn, TypeGuard

from ..._ledger.account import Account, take_together
from ..._ledger.algorithms import METERS
from ..._ledger.meter import Meter
from ..._ledger.usage import Host
from ..._model.charges import Charges
from ..._model.checks import SECOND
from ..._model.errors import LimiterRuleInvalidError
from ..._model.keys import check_hashable
from ..._model.operations import PAID, Operation, Peek, Refusal, Reset, Take, Verdict
from ..._system.clock import ClockLike, Timeline, uptime_ns
from ..._system.locks import Guarded
from ..._system.process import raise_if_from_signal
from ..base import Accounts, OnFailure, OnStoreError, Part, Store
from ..record import Record
from .generations import Generations

_MINUTE = 60 * SECOND
_LONG_AGO = -(SECOND**4)
_UNEXPLAINED = Refusal(0, None)


class MemoryStore(Store):
    """Usage in this process. Limiters with one name on one MemoryStore share their quota."""

    def __init__(self) -> None:
        self._by_name: dict[str, MemoryAccounts] = {}

    def _open(
        self, name: str, clock: ClockLike | None, mode: OnStoreError, on_failure: OnFailure
    ) -> MemoryAccounts:
        accounts = self._by_name.setdefault(name, MemoryAccounts(clock))
        if clock is not None and clock != accounts.clock:
            raise LimiterRuleInvalidError(
                f"clock is {clock!r}, but {name!r} already has another on this MemoryStore: "
                "give the limiters of one name the same clock"
            )
        return accounts

    def __repr__(self) -> str:
        return "MemoryStore()"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MemoryStore cannot leave its process: use a SQLite or Redis store")


class _MemoryAccount(Account):
    __slots__ = ()

    rate = False  # Never a call's rate, so that `take` passes it by as it would another meter.


class Replayed:
    """A key whose time comes from its caller's timestamps."""

    __slots__ = ("record", "latest", "touched")

    rate = False  # as on _MemoryAccount

    def __init__(self, latest: int, touched: int) -> None:
        self.record: Meter | Account | None = None
        self.latest = latest
        self.touched = touched


# A key with one meter and nothing else is kept as that meter alone, which is smaller and faster.
Kept = Meter | Account | Replayed

_UNIX_TIME = Host()  # Timestamps are taken to be Unix time.


class _MemoryHost(Host):
    __slots__ = ("unix_offset",)

    def __init__(self, timeline: Timeline) -> None:
        self.unix_offset = timeline.unix_offset  # type: ignore[method-assign]


class MemoryAccounts(Accounts, Guarded):
    """Records by key. Once a period, calls take turns to sweep out those that have expired."""

    def __init__(self, clock: ClockLike | None) -> None:
        Guarded.__init__(self, borrowed=True)
        self.clock = clock
        self.record = Record(clock)
        self._timeline = Timeline(clock)
        self._host = _MemoryHost(self._timeline)
        self._records: Generations[Kept] = Generations()
        self._span = 0  # the longest window seen
        self._has_accounts = False
        self._sweep_at = self._next_period = self._newest = self._touched = _LONG_AGO

    def after_fork(self) -> None:
        # The parent's calls will not end here, so their slots and holds would never come free.
        if self._has_accounts:
            for _, record in self._records:
                if isinstance(record, Account):
                    record.slots = None
                    record.land_endless_holds(self._timeline.now())

    def take(self, key: Hashable, charges: Charges, explain: bool = True) -> Verdict:
        # The benchmark's targets need the tenth that each of two tricks here saves: the lock is
        # taken without `with`, and the clock is read as `Timeline.now` would, without the call.
        rate, lock = charges.sole, self.lock
        try:
            lock.acquire()
            try:
                meter: Any = self._records.recent[key]
            except (KeyError, TypeError):
                meter = None
            if meter is None or meter.rate is not rate:
                meter = self._bare_meter(key, charges)
            if meter is not None:
                is_real = time.perf_counter_ns is self._timeline.native
                now = uptime_ns() // 1000 if is_real else self._timeline.now()
                verdict: Verdict = PAID
                if not meter.take(rate, now, charges.amount):
                    verdict = _refusal(meter, charges, now) if explain else _UNEXPLAINED
                if now >= self._sweep_at:
                    self._sweep(now)
                return verdict
        finally:
            try:
                lock.release()
            except RuntimeError as error:  # An interrupt came before the lock did, or is this.
                raise_if_from_signal(error)
        return self.at_once(key, Take(charges))  # type: ignore[no-any-return]

    def take_at(self, key: Hashable, charges: Charges, timestamp: int) -> Verdict:
        """Decide at the caller's timestamp, or at the key's latest if that is later."""
        check_hashable(key)
        with self.lock:
            now = self._timeline.now()
            self._span, self._newest = max(self._span, charges.span), max(self._newest, timestamp)
            if now > self._touched:
                self._touched = now + SECOND  # Coarse, so that many keys share one int.
            replayed = self._find(key)
            if not isinstance(replayed, Replayed):
                if replayed is not None and self._what_is_left(replayed, now):
                    raise _mixed_time()
                replayed = self._records.recent[key] = Replayed(timestamp, self._touched)
            replayed.touched, replayed.latest = self._touched, max(replayed.latest, timestamp)
            record: Any = replayed.record
            at = replayed.latest
            verdict: Verdict = PAID
            if not (record and record.rate is charges.sole):
                account = _as_account(record, _UNIX_TIME, at)
                verdict = account.apply(Take(charges), at)
                replayed.record = _compact(account, at)
            elif not record.take(record.rate, at, charges.amount):
                verdict = _refusal(record, charges, at)
            if now >= self._sweep_at:
                self._sweep(now)
            return verdict

    def at_once(self, key: Hashable, operation: Operation) -> Any:
        with self.lock:
            account = found = self._records.recent.get(key)
            if type(account) is _MemoryAccount:
                is_real = time.perf_counter_ns is self._timeline.native
                now = uptime_ns() // 1000 if is_real else self._timeline.now()
                account.advance(now)
            elif _is_plain(operation, account):
                return self.take(key, operation.charges)
            elif type(operation) is Peek:
                return self._peek(key, operation, self._timeline.now())
            else:
                account = self._account(key, operation, now := self._timeline.now())
            answer = account.apply(operation, now)
            # A key that comes again, and needs its whole account, is left for the sweep to shrink.
            if answer is PAID and (found is None or operation.charges.sole):  # type: ignore[union-attr]
                self._records.recent[key] = _compact(account, now) or account
            if now >= self._sweep_at:
                self._sweep(now)
            return answer

    async def run(
        self, parts: Sequence[Part], is_async: bool, meanwhile: Callable[[], None] | None = None
    ) -> Sequence[Any]:
        answers = apply_in_memory(parts)
        if meanwhile:
            meanwhile()
        return answers

    def post(self, parts: Sequence[Part]) -> None:
        apply_in_memory(parts)

    def reset_all(self) -> None:
        with self.lock:
            old, self._records = self._records, Generations()
            if self._has_accounts:
                for key, record in old:
                    if isinstance(record, Account) and record.slots and record.slots.count:
                        record.reset()
                        self._records.recent[key] = record

    def _find(self, key: Hashable) -> Kept | None:
        record = self._records.recent.get(key)
        if record is None:
            if self._records.is_crowded:
                self._sweep_at = _LONG_AGO
            record = self._records.revive(key)
        return record

    def _bare_meter(self, key: Hashable, charges: Charges) -> Meter | None:
        """Return the key's meter, a new one if need be, if that alone can decide."""
        check_hashable(key)
        record, rate = self._find(key), charges.sole
        if record is None and rate is not None:
            self._span = max(self._span, charges.span)
            record = self._records.recent[key] = METERS[rate.algorithm](rate, _LONG_AGO)
        return record if isinstance(record, Meter) and record.rate is rate else None

    def _account(self, key: Hashable, operation: Operation, now: int) -> Account:
        record = self._find(key)
        if isinstance(record, Replayed):
            if not isinstance(operation, Reset):
                raise _mixed_time()
            record = None
        if isinstance(operation, Take):
            self._span = max(self._span, operation.charges.span)
        self._has_accounts = True
        account = self._records.recent[key] = _as_account(record, self._host, now)
        return account

    def _peek(self, key: Hashable, peek: Peek, now: int) -> Any:
        record = self._find(key)
        if isinstance(record, Replayed):
            return _as_account(record.record, _UNIX_TIME, record.latest).apply(peek, record.latest)
        return _as_account(record, self._host, now).apply(peek, now)

    def _sweep(self, now: int) -> None:
        records = self._records
        if not records.is_sweeping and now >= self._next_period:
            records.begin_pass(idle_too=True)
            self._next_period = now + min(max(self._span, SECOND), _MINUTE)
        elif not records.is_sweeping and records.is_crowded:
            records.begin_pass(idle_too=False)
        records.sweep(self._what_is_left, now)
        self._sweep_at = now if records.is_sweeping else self._next_period

    def _what_is_left(self, record: Kept, now: int) -> Kept | None:
        if isinstance(record, Replayed):
            expiry = record.record.expiry(record.latest) if record.record else record.latest
            behind = max(expiry, record.latest + self._span) <= self._newest
            return None if behind and now >= record.touched + self._span + _MINUTE else record
        if isinstance(record, Account):
            record.advance(now)
            return _compact(record, now)
        return record if record.expiry(now) > now else None


class Unlimited(MemoryAccounts):
    """Accounts that are always empty, and so let every call pass."""

    def take(self, key: Hashable, charges: Charges, explain: bool = True) -> Verdict:
        check_hashable(key)
        return PAID

    def take_at(self, key: Hashable, charges: Charges, timestamp: int) -> Verdict:
        return PAID

    def at_once(self, key: Hashable, operation: Operation) -> Any:
        return Account(_UNIX_TIME).apply(operation, 0)

    def _account(self, key: Hashable, operation: Operation, now: int) -> Account:
        return Account(_UNIX_TIME)


def apply_in_memory(parts: Sequence[Any]) -> list[Any]:
    """Run parts whose accounts are all in memory."""
    if len(parts) == 1 or not isinstance(parts[0].operation, Take):
        return [accounts.at_once(key, operation) for accounts, key, operation in parts]
    with ExitStack() as locks:
        levels, in_order = [], sorted((part.accounts for part in parts), key=attrgetter("rank"))
        for accounts in in_order:
            locks.enter_context(accounts.lock)
        for accounts, key, take in parts:
            now = accounts._timeline.now()
            levels.append((accounts._account(key, take, now), take, now))
        verdicts = take_together(levels)
        for (accounts, _, _), (_, _, now) in zip(parts, levels, strict=True):
            if now >= accounts._sweep_at:
                accounts._sweep(now)
        return verdicts


def _refusal(meter: Meter, charges: Charges, now: int) -> Refusal:
    return Refusal(meter.wait(meter.rate, now, charges.amount), charges.items[0][0])


def _is_plain(operation: Operation, record: Kept | None) -> TypeGuard[Take]:
    """Say whether it is a take that the key's bare meter can decide."""
    if type(operation) is not Take or operation.call_id or operation.standing.ahead:
        return False
    return record is not None and record.rate is operation.charges.sole  # type: ignore[union-attr]


def _as_account(record: Meter | Account | None, host: Host, now: int) -> Account:
    if isinstance(record, Account):
        account = record
    else:
        account = _MemoryAccount(host)
        if record is not None:
            account.meters[record.rate.id] = record
    account.advance(now)
    return account


def _compact(account: Account, now: int) -> Meter | Account | None:
    account.drop_spent_meters(now)
    has_calls = (account.holds and account.holds.timers.count) or (
        account.slots and account.slots.count
    )
    has_learned = any(timers.count for timers in account.learning_timers())
    if has_calls or account.pause or has_learned or len(account.meters) > 1:
        return account
    meter = next(iter(account.meters.values()), None)
    return account if meter and (account.epoch or account.counted) else meter


def _mixed_time() -> ValueError:
    return ValueError(
        "this key has been used both with timestamps and with the limiter's clock: "
        "keep to one of them, or reset the key first"
    )
