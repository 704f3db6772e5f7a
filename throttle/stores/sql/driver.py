"""Running a batch of letters in one transaction, on any SQL database."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from ..._ledger.account import take_together
from ..._model.operations import PAID, Finish, Peek, Renew, Take
from ..._system.clock import real_seconds
from ..._system.process import raise_if_from_signal
from ..letters import MEMORY, Address, BadRecord, Driver, Letter
from .rows import Rows, take_from_bare_meter
from .transaction import StoredAccount, Transaction, Writes

T = TypeVar("T")
Opened = tuple[Rows, int, str]  # an account, its time, and the name of its clock

_BATCHES_PER_SWEEP = 16
_SWEEP = 32  # accounts, and one more for each that has been stored since the last sweep
_LISTING = 1000
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # what a corrupt row raises


class Progress:
    """Tells a lock that is busy, because others keep working under it, from one that is stuck."""

    def __init__(self, patience: float) -> None:
        self._patience = patience  # seconds
        self._sign: object = None
        self._deadline = 0.0

    def has_stopped(self, sign: object) -> bool:
        """Say whether to give up. `sign` changes as others work, and is None if none is seen."""
        if not self._deadline or (sign is not None and sign != self._sign):
            self._sign, self._deadline = sign, real_seconds() + self._patience
        return real_seconds() > self._deadline


class SqlDriver(Driver):
    """The part of a SQL store that does not depend on the database."""

    batch_size = 250
    corrupt: Callable[[str], Exception]  # the database's own error for it

    def __init__(self, timeout: float, lease: int) -> None:
        super().__init__(timeout, lease)
        self._batches = self._stored = 0

    @abstractmethod
    def transact(self, work: Callable[[Transaction], T], writes: bool = True) -> T:
        """Run `work` in a transaction and commit it. It may be run again if nothing was."""

    def id_of(self, name: str, digest: bytes) -> bytes:
        return b"%b\0%b" % (name.encode(), digest)

    def run(self, batch: Sequence[Letter], sender: int) -> list[Sequence[Any] | Exception]:
        return self.transact(partial(self._run, batch, sender))

    def collect_alerts(self) -> list[bytes]:
        statement = "SELECT account FROM {parts} WHERE kind = 'alert' AND number = ? LIMIT ?"
        values = (self.owner, _LISTING)
        ids = [row[0] for row in self.transact(lambda sql: sql.read(statement, values), False)]

        def forget(sql: Transaction) -> None:
            sql.lock(ids)
            delete = "DELETE FROM {parts} WHERE account = ? AND kind = 'alert' AND number = ?"
            sql.write(delete, [(account_id, self.owner) for account_id in ids])

        if ids:
            self.transact(forget)
        return ids

    def ids_under(self, name: str) -> Iterator[list[bytes]]:
        statement = "SELECT id FROM {t} WHERE id > ? AND id < ? ORDER BY id LIMIT ?"
        values = [self.id_of(name, b""), name.encode() + b"\1", _LISTING]
        while rows := self.transact(lambda sql: sql.read(statement, values), False):
            yield [row[0] for row in rows]
            values[0] = rows[-1][0]

    def _run(
        self, batch: Sequence[Letter], sender: int, sql: Transaction
    ) -> list[Sequence[Any] | Exception]:
        wanted: dict[bytes, list[int]] = {}
        for letter in batch:
            for address, operation in letter.parts:
                call_ids = wanted.setdefault(address.id, [])
                if isinstance(operation, (Finish, Renew)):
                    call_ids.append(operation.call_id)
        found, store_time = sql.lock(list(wanted))
        times: dict[bytes, int] = {}
        writes = Writes()
        if found and len(batch) == 1 and (take := batch[0].plain_take()):
            to = batch[0].parts[0][0]
            now = times[to.id] = to.read_clock() if to.read_clock else store_time
            try:
                verdict = take_from_bare_meter(
                    sql, found[0], take.charges, _clock_of(to), now, writes
                )
            except _DAMAGE as error:
                return [self._damaged(error)]
            if verdict:
                self._commit(sql, writes, {_clock_of(to): now} if verdict is PAID else {})
                return [(verdict,)]

        stored = {row[0]: row for row in found}
        opened: dict[bytes, Opened] = {}
        outcomes: list[Sequence[Any] | Exception] = []
        for letter in batch:
            try:
                for to, _ in letter.parts:
                    if to.id not in times:
                        times[to.id] = to.read_clock() if to.read_clock else store_time
            except Exception as error:  # A bad clock or row is the failure of one letter alone.
                raise_if_from_signal(error)
                outcomes.append(error)
                continue
            try:
                for to, _ in letter.parts:
                    if to.id not in opened:
                        opened[to.id] = self._open(sql, to, stored.get(to.id), times[to.id], wanted)
                outcomes.append(_answer(letter, sender, [opened[to.id] for to, _ in letter.parts]))
            except _DAMAGE as error:
                outcomes.append(self._damaged(error))
        changed = [each for each in opened.values() if each[0].account.changed]
        for rows, now, clock in changed:
            rows.save(clock, now, writes)
        self._stored += len(changed)
        self._commit(sql, writes, {clock: now for _, now, clock in changed})
        return outcomes

    def _open(
        self,
        sql: Transaction,
        address: Address,
        stored: StoredAccount | None,
        now: int,
        wanted: dict[bytes, list[int]],
    ) -> Opened:
        rows = Rows(sql, address.id, stored, self.owner, self.lease, wanted[address.id])
        if rows.written_at is not None and now < rows.written_at:
            rows.account.rewind(now)
        rows.account.advance(now)
        rows.account.drop_spent_meters(now)
        return rows, now, _clock_of(address)

    def _damaged(self, error: Exception) -> BadRecord:
        raise_if_from_signal(error)
        return BadRecord.caused_by(self.corrupt("a row is corrupt: delete it"))

    def _commit(self, sql: Transaction, writes: Writes, clocks: dict[str, int]) -> None:
        """Make the changes, and now and then delete a few rows that have expired by `clocks`."""
        writes.run(sql)
        if clocks and self._batches % _BATCHES_PER_SWEEP == 0:
            expired = (
                "SELECT id FROM {t} WHERE clock = ? AND expires <= ? LIMIT ?" + sql.skip_locked
            )
            values = [(clock, now, _SWEEP + self._stored) for clock, now in clocks.items()]
            sql.write(f"DELETE FROM {{t}} WHERE id IN ({expired})", values)
            self._stored = 0
        self._batches += bool(clocks)


def _clock_of(address: Address) -> str:
    # Any limiter can tell when the store's own clock has expired a row, but not another's.
    return address.name if address.read_clock else ""


def _answer(letter: Letter, sender: int, levels: list[Opened]) -> Sequence[Any]:
    first = letter.parts[0][1]
    if type(first) is not Peek and _is_repeat(letter, sender, *levels[0][:2]):
        return letter.answers_to_a_repeat()
    steps: list[Any] = [
        (rows.account, operation, now)
        for (rows, now, _), (_, operation) in zip(levels, letter.parts, strict=True)
    ]
    if len(steps) > 1 and type(first) is Take:
        return take_together(steps)
    return [account.apply(operation, now) for account, operation, now in steps]


def _is_repeat(letter: Letter, sender: int, rows: Rows, now: int) -> bool:
    """Say whether the account has had this letter or a later one, and note it if it must."""
    must_note = type(letter.parts[0][1]) is Finish and letter.must_not_repeat
    if not (must_note or rows.has("sender")):
        return False
    senders = rows.timers("sender")
    while senders.pop_ended(now):
        pass
    latest = senders.get(sender)
    if latest and latest[3] >= letter.serial:
        return True
    if must_note:
        senders.pop(sender)
        senders.add((now + MEMORY, sender, now, letter.serial))
    return False
