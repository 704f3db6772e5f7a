"""One limiter's accounts on a shared store, and what stands in for them while it is down."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._model.charges import Charges
from .._model.checks import SECOND
from .._model.errors import LimiterRuleInvalidError, StoreUnavailable
from .._model.events import log
from .._model.keys import digest_of
from .._model.operations import (
    PAID,
    UNTIL_RENEWED,
    Finish,
    Operation,
    Pause,
    Receipt,
    Refusal,
    Renew,
    Reset,
    Take,
    Verdict,
)
from .._system.clock import ClockLike, reader_of, real_seconds
from .._system.sleepers import Sleeper, run_to_end
from .base import NEEDS_IO, Accounts, OnFailure, OnStoreError, Part
from .letters import Address, Letter
from .link import Link
from .memory.accounts import MemoryAccounts, Unlimited, apply_in_memory
from .outbox import Outbox
from .shared_record import SharedRecord, record_id
from .upkeep import warn_of_lost_lease

_LATEST_TIME = 5 * 10**15  # so that a time plus the longest wait is exact in a double
_MOST_ADDRESSES = 256
_STAND_IN_RECHECK = SECOND // 4  # The store may be back by then.


class SharedAccounts(Accounts):
    """Sends operations through the link, and follows `on_store_error` when they fail."""

    needs_io = True

    def __init__(
        self,
        link: Link,
        name: str,
        clock: ClockLike | None,
        default_clock: ClockLike | None,
        mode: OnStoreError,
        on_failure: OnFailure,
    ) -> None:
        self.clock = default_clock if clock is None else clock
        self._link = link
        self._name = name
        self._read_clock = None if clock is None else _bounded_reader_of(clock)
        self._mode = mode
        self._on_failure = on_failure
        self._stand_in = MemoryAccounts(clock) if mode == "local" else Unlimited(None)
        address = Address(record_id(link, name), name, self._read_clock)
        record = SharedRecord(link, address, self.clock)
        self.record = self._record = link.records.setdefault((name, id(clock)), record)
        self._addresses: dict[Hashable, Address] = {}
        self._down: dict[Outbox, object] = {}  # as far as this limiter has logged

    def take(self, key: Hashable, charges: Charges, explain: bool = True) -> Verdict:
        if real_seconds() >= self._record.current_until:
            return None
        address, take = self._address_of(key), Take(charges)
        letter, outbox = Letter(((address, take),)), self._link.outbox_for(address.id)
        if outbox.outage or self._down or not outbox.carry_alone(letter):
            answers = run_to_end(self.run((Part(self, key, take),), False))
        elif letter.error:
            answers = self._after_failure((Part(self, key, take),), letter, outbox)
        else:
            answers = letter.answers
        if type(answers[0]) is Refusal:
            self._record.rejected += 1
        else:
            self._record.admitted += 1
        return answers[0]  # type: ignore[no-any-return]

    def at_once(self, key: Hashable, operation: Operation) -> Any:
        return NEEDS_IO

    async def run(
        self, parts: Sequence[Any], is_async: bool, meanwhile: Callable[[], None] | None = None
    ) -> Sequence[Any]:
        letter, outbox, slots_held = self._write(parts)
        if (outage := outbox.outage) and _have_stand_ins(parts) and not outbox.may_try():
            for accounts, key, _ in parts:
                if outbox not in accounts._down:
                    accounts._note_failure(key, outbox, self._link.as_raised(outage))
            if letter.must_arrive:
                outbox.post(letter)
            return self._stand_in_for(parts, letter, meanwhile)
        await outbox.deliver(letter, is_async, meanwhile)
        if letter.error:
            return self._after_failure(parts, letter, outbox)
        for (accounts, _, _), (address, operation), answer in zip(
            parts, letter.parts, letter.answers, strict=True
        ):
            if accounts._down and accounts._down.pop(outbox, None):
                log.warning("limiter %r: its store is back", address.name)
            if type(operation) is Take and operation.call_id and type(answer) is Receipt:
                if operation.max_in_flight:
                    self._link.leases.keep(address, operation.call_id, is_hold=False)
                if operation.hold == UNTIL_RENEWED:
                    self._link.leases.keep(address, operation.call_id, is_hold=True)
            elif address in slots_held and not answer[1]:
                warn_of_lost_lease(address.name)
        return letter.answers

    def post(self, parts: Sequence[Part]) -> None:
        letter, outbox, _ = self._write(parts)
        outbox.post(letter)

    def reset_all(self) -> None:
        self._stand_in.reset_all()
        link, outbox = self._link, self._link.outbox_for(b"")
        if self._mode != "raise" and not outbox.may_try():
            return
        try:
            outbox.flush()  # An account may be about to come into being.
            ids = (
                link.driver.id_of(self._name, each) for each in link.digests_under(self._name)[0]
            )
            link.run_all([(Address(id_, self._name, self._read_clock), Reset()) for id_ in ids])
        except StoreUnavailable as error:
            self._note_failure(None, outbox, error)
            if self._mode == "raise":
                raise

    def group_of(self, key: Hashable) -> Hashable:
        return self._link.driver.group_of(self._address_of(key).id)

    def fate_of(self, key: Hashable) -> Hashable:
        return self.group_of(key) if self._mode == "raise" else None

    def issuer_of(self, receipt: Receipt) -> Accounts:
        return self._stand_in if receipt.from_stand_in else self

    def watch(self, key: Hashable, sleeper: Sleeper, closely: bool = False) -> None:
        self._link.watcher.watch(self._address_of(key).id, sleeper, closely, self._record)

    def unwatch(self, key: Hashable, sleeper: Sleeper) -> None:
        self._link.watcher.unwatch(self._address_of(key).id, sleeper)

    def _address_of(self, key: Hashable) -> Address:
        # A call needs its address several times, and a key tends to come again.
        address = self._addresses.get(key) if key is None or type(key) is str else None
        if address is None:
            account_id = self._link.driver.id_of(self._name, digest_of(key))
            address = Address(account_id, self._name, self._read_clock)
            if len(self._addresses) >= _MOST_ADDRESSES:
                self._addresses = {}
            self._addresses[key] = address
        return address

    def _write(self, parts: Sequence[Any]) -> tuple[Letter, Outbox, list[Address]]:
        """Return the letter, its outbox, and where it frees a slot that is thought to be held."""
        addressed, slots_held, leases = [], [], self._link.leases
        for accounts, key, operation in parts:
            address = accounts._address_of(key)
            addressed.append((address, operation))
            if type(operation) is Take:
                continue
            if isinstance(operation, (Finish, Renew)):
                leases.drop(address, operation.call_id, is_hold=True)
                if isinstance(operation, Finish) and leases.drop(address, operation.slot_id, False):
                    slots_held.append(address)
            elif isinstance(operation, (Pause, Reset)):
                accounts._stand_in.at_once(key, operation)  # so that it holds in an outage too
        return Letter(addressed), self._link.outbox_for(addressed[0][0].id), slots_held

    def _after_failure(self, parts: Sequence[Any], letter: Letter, outbox: Outbox) -> Sequence[Any]:
        assert letter.error
        error = self._link.as_raised(letter.error)
        if not isinstance(error, StoreUnavailable):
            raise error
        for accounts, key, _ in parts:
            accounts._note_failure(key, outbox, error)
        if not _have_stand_ins(parts):
            raise error
        return self._stand_in_for(parts, letter, None)

    def _stand_in_for(
        self, parts: Sequence[Any], letter: Letter, meanwhile: Callable[[], None] | None
    ) -> Sequence[Any]:
        if meanwhile:
            meanwhile()
        if isinstance(parts[0].operation, (Finish, Renew, Pause, Reset)):
            return letter.answers_to_a_repeat()
        answers = apply_in_memory([Part(accounts._stand_in, *rest) for accounts, *rest in parts])
        return [_from_stand_in(answer) for answer in answers]

    def _note_failure(self, key: Hashable, outbox: Outbox, error: Exception) -> None:
        mine = object()
        if self._down.setdefault(outbox, mine) is mine:
            name, mode = self._name, self._mode
            log.warning("limiter %r: following on_store_error=%r, as %s", name, mode, error)
        self._on_failure(key)


def _have_stand_ins(parts: Sequence[Any]) -> bool:
    return all(accounts._mode != "raise" for accounts, _, _ in parts)


def _from_stand_in(answer: Any) -> Any:
    if isinstance(answer, Refusal):
        answer.recheck = _STAND_IN_RECHECK
    if isinstance(answer, Receipt) and answer is not PAID:
        return Receipt(answer.payers, answer.stamp, answer.epoch, answer.learning, True)
    return answer


def _bounded_reader_of(clock: ClockLike) -> Callable[[], int]:
    read = reader_of(clock)

    def checked() -> int:
        if abs(now := read()) > _LATEST_TIME:
            raise LimiterRuleInvalidError(
                f"the clock says {now / SECOND}: on a shared store, use a clock that gives "
                f"seconds, within {_LATEST_TIME // SECOND:,} of 0"
            )
        return now

    return checked
