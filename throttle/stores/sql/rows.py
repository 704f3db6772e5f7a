"""One account as rows: its own, and one for each timer, page of a log and alert."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._ledger.account import Account
from ..._ledger.codec import Archive, decode, encode
from ..._ledger.tickets import Tickets
from .paged_log import PAGE, PagedLog
from .row_timers import RowTimers, as_row
from .transaction import StoredAccount, Transaction, to_json

_UPSERT = (
    "INSERT INTO {t} VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
    "SET clock = excluded.clock, expires = excluded.expires, state = excluded.state"
)
_UPDATE = "UPDATE {t} SET state = ? WHERE id = ?"
_DELETE = "DELETE FROM {t} WHERE id = ?"
_DELETE_PARTS = "DELETE FROM {parts} WHERE account = ? AND kind = ? AND number BETWEEN ? AND ?"
_UPSERT_PART = (
    "INSERT INTO {parts} VALUES (?, ?, ?, ?, ?) ON CONFLICT (account, kind, number) DO UPDATE "
    "SET ends = excluded.ends, data = excluded.data"
)
_IN_ORDER = (_UPSERT, _UPDATE, _DELETE, _DELETE_PARTS, _UPSERT_PART)
_ALL = (0, 2**62)

Writes = dict[str, list[Sequence[Any]]]  # rows of values, by statement


def commit_writes(transaction: Transaction, writes: Writes) -> None:
    """Run what `Rows.save` has gathered, each statement once."""
    for statement in _IN_ORDER:
        if statement in writes:
            transaction.write(statement, writes[statement])


class Rows(Archive):
    """One account within a transaction, as of `now`. `wanted` are the batch's call ids."""

    def __init__(
        self,
        transaction: Transaction,
        account_id: bytes,
        stored: StoredAccount | None,
        owner: int,
        lease: int,
        wanted: Sequence[int] = (),
    ) -> None:
        self.lease = lease
        self.account = account = Account(self)
        self.written_at: int | None = None
        self._transaction = transaction
        self._id = account_id
        self._stored = stored
        self._wanted = wanted
        self._summaries: dict[str, list[int]] = {}
        self._timers: dict[str, RowTimers] = {}
        self._pages_had: dict[str, range] = {}
        self._logs: dict[str, PagedLog] = {}
        account.tickets = self._tickets = Tickets(owner)
        if stored:
            state = json.loads(stored[3])
            self.written_at, self._summaries = int(state["at"]), state.get("timers", {})
            decode(state, account, self)
        self._owners_had = list(self._tickets.by_owner)

    def timers(self, kind: str) -> RowTimers:
        if kind not in self._timers:
            summary = self._summaries.pop(kind, (0, 0, 0))
            self._timers[kind] = RowTimers(summary, partial(self._read, kind), self._wanted)
        return self._timers[kind]

    def has(self, kind: str) -> bool:
        """Say whether there may be timers of a kind."""
        return kind in self._summaries or kind in self._timers

    def dump_log(self, rate_id: str, log: Any) -> Any:
        if isinstance(log, list):
            if len(log) <= PAGE:
                return [log]
            log = PagedLog(0, 0, log, partial(self._read_page, rate_id))
        log.spill()
        self._logs[rate_id] = log
        # Every operation looks at the oldest stamp, and this way most need no page.
        return [log.tail, log.start, log.tail_start, log[0] if len(log) else 0]

    def load_log(self, rate_id: str, dumped: Any) -> Any:
        if len(dumped) == 1:
            return dumped[0]
        tail, start, tail_start, oldest = dumped
        log = PagedLog(start, tail_start, tail, partial(self._read_page, rate_id))
        log.known[start] = oldest
        self._pages_had[rate_id] = log.pages_in_use()
        return log

    def save(self, clock: str, now: int, writes: Writes) -> None:
        """Add what stores the account to `writes`, or what deletes it if nothing in it counts."""
        expiry, stored = self.account.expiry(now), self._stored
        summaries: dict[str, Any] = self._summaries
        for kind, timers in self._timers.items():
            if timers.count:
                summaries[kind] = timers.summary()
                expiry = max(expiry, timers.latest())
        if expiry <= now:
            if stored:
                writes.setdefault(_DELETE, []).append((self._id,))
            return
        state = encode(self.account, self)
        state["at"] = now
        if summaries:
            state["timers"] = summaries
        slack = (expiry - now) // 4  # lets most writes leave the index alone
        if stored and stored[1] == clock and expiry <= stored[2] <= expiry + 2 * slack:
            writes.setdefault(_UPDATE, []).append((to_json(state), self._id))
        else:
            writes.setdefault(_UPSERT, []).append((self._id, clock, expiry + slack, to_json(state)))
        gone, kept = self._changed_parts()
        if gone:
            writes.setdefault(_DELETE_PARTS, []).extend((self._id, *each) for each in gone)
        if kept:
            writes.setdefault(_UPSERT_PART, []).extend((self._id, *each) for each in kept)

    def _changed_parts(self) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
        """Return (kind, first number, last) of the parts to delete, and the parts to store."""
        gone: list[tuple[Any, ...]] = []
        kept: list[tuple[Any, ...]] = []
        for rate_id, had in self._pages_had.items():
            in_use = self._logs[rate_id].pages_in_use() if rate_id in self._logs else range(0)
            for start, stop in ((had.start, in_use.start), (in_use.stop, had.stop)):
                if start < stop:
                    gone.append((rate_id, start, stop - 1))
        for rate_id, log in self._logs.items():
            for number, items in log.changed.items():
                if number in log.pages_in_use():
                    kept.append((rate_id, number, None, to_json(items)))
        for kind, timers in self._timers.items():
            if timers.is_cleared:
                gone.append((kind, *_ALL))
            for call_id, timer in timers.changed.items():
                if timer:
                    kept.append((kind, *as_row(timer)))
                else:
                    gone.append((kind, call_id, call_id))
        waiting = self._tickets.by_owner
        for owner in self._owners_had:
            if owner not in waiting:
                gone.append(("alert", owner, owner))
        for owner in self._tickets.alerts:
            if owner in waiting:
                kept.append(("alert", owner, None, ""))
        return gone, kept

    def _read(self, kind: str, statement: str, values: Sequence[Any]) -> list[Any]:
        return self._transaction.read(statement, (self._id, kind, *values))

    def _read_page(self, rate_id: str, number: int) -> list[int]:
        statement = "SELECT data FROM {parts} WHERE account = ? AND kind = ? AND number = ?"
        items: list[int] = json.loads(self._read(rate_id, statement, (number,))[0][0])
        return items
