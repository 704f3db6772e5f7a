"""Format 2 of the SQLite file: making it, knowing it, and bringing format 1 up to it."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..._system.clock import wall_micros
from .migrations import state_from_sqlite_1
from .parts import Parts
from .rows import Rows
from .transaction import SCHEMA, StoredAccount, Transaction, Writes, marks, to_json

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
        pages = "SELECT quota, items FROM pages WHERE account = ? ORDER BY number"
        id_, writes = b"%b\0%b" % (limiter.encode(), digest), Writes()
        with suppress(ValueError, LookupError, TypeError):  # It did not open before, either.
            state = state_from_sqlite_1(json.loads(text), sql.read(pages, (number,)))
            unsaved = StoredAccount(id_, "\0", 0, to_json(state))  # under no clock's name
            Rows(Parts(sql), id_, unsaved, 0, 0, 0).save(clock, state["at"], writes)
        writes.run(sql)
    connection.execute("DROP TABLE pages")
    connection.execute("DROP TABLE accounts")
