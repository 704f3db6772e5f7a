"""Running a batch of letters in one transaction, on any SQL database."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from ..._ledger.account import take_together
from ..._model.operations import Finish, Peek, Renew, Take
from ..._system.process import raise_if_from_signal
from ..letters import MEMORY, Address, BadRecord, Driver, Letter
from .rows import Rows, Writes, commit_writes
from .transaction import Transaction

T = TypeVar("T")

_BATCHES_PER_SWEEP = 16
_SWEEP = 32  # accounts, and one more for each that has been stored since the last sweep
_LISTING = 1000
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # what a corrupt row raises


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
        stored = {row[0]: row for row in found}
        opened: dict[bytes, tuple[Rows, int, str]] = {}

        def open_account(address: Address) -> tuple[Rows, int, str]:
            now = address.read_clock() if address.read_clock else store_time
            id_ = address.id
            try:
                rows = Rows(sql, id_, stored.get(id_), self.owner, self.lease, wanted[id_])
                if rows.written_at is not None and now < rows.written_at:
                    rows.account.rewind(now)
                rows.account.advance(now)
            except _DAMAGE as error:
                raise self._damaged(error) from self.corrupt("a row is corrupt: delete it")
            # Any limiter can tell when the store's own clock has expired a row, but not another's.
            opened[id_] = (rows, now, address.name if address.read_clock else "")
            return opened[id_]

        outcomes: list[Sequence[Any] | Exception] = []
        for letter in batch:
            try:
                levels = [opened.get(to.id) or open_account(to) for to, _ in letter.parts]
                outcomes.append(self._answer(letter, sender, levels))
            except self.errors:
                raise
            except Exception as error:  # A bad clock or row is the failure of one letter alone.
                raise_if_from_signal(error)
                outcomes.append(error)
        self._save(sql, list(opened.values()))
        return outcomes

    def _answer(
        self, letter: Letter, sender: int, levels: list[tuple[Rows, int, str]]
    ) -> Sequence[Any]:
        first = letter.parts[0][1]
        try:
            if type(first) is not Peek and _is_repeat(letter, sender, *levels[0][:2]):
                return letter.answers_to_a_repeat()
            steps: list[Any] = [
                (rows.account, operation, now)
                for (rows, now, _), (_, operation) in zip(levels, letter.parts, strict=True)
            ]
            if len(steps) > 1 and type(first) is Take:
                return take_together(steps)
            return [account.apply(operation, now) for account, operation, now in steps]
        except _DAMAGE as error:
            raise self._damaged(error) from self.corrupt("a row is corrupt: delete it")

    def _damaged(self, error: Exception) -> BadRecord:
        raise_if_from_signal(error)
        return BadRecord()

    def _save(self, sql: Transaction, opened: list[tuple[Rows, int, str]]) -> None:
        writes: Writes = {}
        clocks = {}
        for rows, now, clock in opened:
            if rows.account.changed:
                rows.save(clock, now, writes)
                clocks[clock] = now
                self._stored += 1
        commit_writes(sql, writes)
        if clocks and self._batches % _BATCHES_PER_SWEEP == 0:
            expired = (
                f"SELECT id FROM {{t}} WHERE clock = ? AND expires <= ? LIMIT ?{sql.skip_locked}"
            )
            values = [(clock, now, _SWEEP + self._stored) for clock, now in clocks.items()]
            sql.write(f"DELETE FROM {{t}} WHERE id IN ({expired})", values)
            self._stored = 0
        self._batches += bool(clocks)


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
