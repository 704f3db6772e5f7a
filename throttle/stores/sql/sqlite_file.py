"""Format 2 of the SQLite file: making it, knowing it, and bringing format 1 up to it."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..._ledger.codec import decode
from ..._ledger.holds import Holds
from ..._ledger.sliding_window import SlidingWindow
from ..._model.charges import rate_for
from ..._model.timers import Timer
from ..._system.clock import wall_micros
from .parts import Parts
from .rows import Rows
from .transaction import SCHEMA, StoredAccount, Transaction, Writes, marks

_APPLICATION_ID = int.from_bytes(b"thro")
_VERSION = 2
_NAMES = {
    "t": "throttle",
    **{name: f"throttle_{name}" for name in ("parts", "expiry", "order", "alerts")},
    "bytes": "BLOB",
    "clustered": " WITHOUT ROWID",
}


@lru_cache(maxsize=256)
def _spelt(statement: str) -> str:
    return statement.format_map(_NAMES)


class SQLiteTransaction(Transaction):
    """The write lock on the file covers every account."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def lock(self, ids: Sequence[bytes]) -> tuple[list[StoredAccount], int]:
        rows = self.read(f"SELECT * FROM {{t}} WHERE id IN ({marks(ids)})", ids)
        return [StoredAccount(*row) for row in rows], wall_micros()

    def read(self, statement: str, values: Sequence[Any]) -> list[Any]:
        return self._connection.execute(_spelt(statement), values).fetchall()

    def write(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        self._connection.executemany(_spelt(statement), rows)

    def touch(self) -> None:
        """Make a write that changes nothing, but that other connections can notice."""
        self._connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")


def prepare(connection: sqlite3.Connection, path: str, may_create: bool) -> None:
    """Bring the file to today's format. Refuse, without writing, one that is not ours to write."""
    if (found := _version(connection)) != _VERSION:
        if not may_create:
            raise sqlite3.DatabaseError(
                f"the file has {f'format {found}' if found else 'no limiter'} in it"
            )
        connection.execute("PRAGMA page_size = 1024")  # A commit writes whole pages.
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            version = _version(connection)
            if version == 0:
                # Processes that still have a deleted file of this name open are using these.
                for suffix in ("-wal", "-shm"):
                    with suppress(FileNotFoundError):
                        os.remove(path + suffix)
            if version != _VERSION:
                for statement in SCHEMA:
                    connection.execute(_spelt(statement))
            if version == 1:
                _migrate(connection)
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {_VERSION}")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
    _version(connection)  # A read opens the log.


def _version(connection: sqlite3.Connection) -> int:
    ((application, version, tables),) = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    )
    if not (application or version or tables):
        return 0
    if application != _APPLICATION_ID:
        raise sqlite3.DatabaseError("the file is another program's: give throttle its own")
    if version not in (1, _VERSION):
        raise sqlite3.DatabaseError(
            f"the file has format {version}, and this release reads {_VERSION}: upgrade throttle"
        )
    return int(version)


def _migrate(connection: sqlite3.Connection) -> None:
    """Store every account anew. With its tables gone, a process of format 1 fails and says so."""
    sql = SQLiteTransaction(connection)
    old = connection.execute("SELECT id, limiter, digest, clock, state FROM accounts")
    for number, limiter, digest, clock, text in old:
        pages = "SELECT quota, number, items FROM pages WHERE account = ? ORDER BY number"
        rows = Rows(Parts(sql), b"%b\0%b" % (limiter.encode(), digest), None, 0, 0, 0)
        writes = Writes()
        with suppress(ValueError, LookupError, TypeError):  # It did not open before, either.
            state = json.loads(text)
            _fill(rows, state, sql.read(pages, (number,)))
            rows.save(clock, state["at"], writes)
        writes.run(sql)
    connection.execute("DROP TABLE pages")
    connection.execute("DROP TABLE accounts")


def _fill(rows: Rows, state: dict[str, Any], pages: list[Any]) -> None:
    account, meters = rows.account, []
    for rate_id, count, size, *fields in state["meters"]:
        rate = rate_for(rate_id, count, size)
        if rate.algorithm == "fixed_window":
            meters.append([rate_id, count, size, fields[0] - rate.window, *fields])
        elif rate.algorithm == "token_bucket":
            meters.append([rate_id, count, size, *fields])
        else:
            account.meters[rate_id] = meter = SlidingWindow(rate, 0)
            head, meter.base, meter.total, items, *paging = fields
            if paging:
                start, tail_start, _ = paging
                own = [
                    item for id_, _, page in pages if id_ == rate_id for item in json.loads(page)
                ]
                items, head = own + items, head + start - (tail_start - len(own))
            for at in range(head, len(items), 2):
                meter.log += (items[at], items[at + 1], 0)
    kept: dict[str, Any] = {name: state[name] for name in ("pause", "epoch") if name in state}
    decode({"meters": meters, **kept}, account, rows.logs, 0)
    if "holds" in state:
        account.holds = Holds(rows.timers("hold"))
        rates = [rate_for(*numbers) for numbers in state["held"]]
        for call_id, since, ends, is_running, amounts in state["holds"]:
            account.holds.add(Timer(ends, call_id, since, (is_running, amounts)), rates)
    account.slots = rows.timers("slot")
    for call_id, (since, ends) in state.get("slots", ()):
        account.slots.add(Timer(ends, call_id, since, None))
