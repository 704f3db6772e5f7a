"""What the SQL stores need of a database, and the tables that they keep in it."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from operator import methodcaller
from typing import Any, NamedTuple

# In a statement, {t} stands for the table's name and ? for a value.
SCHEMA = (
    """CREATE TABLE {t} (
    id {bytes} PRIMARY KEY,
    clock TEXT NOT NULL,
    expires BIGINT NOT NULL,
    state TEXT NOT NULL
)""",
    "CREATE INDEX {expiry} ON {t} (clock, expires)",
    """CREATE TABLE {parts} (
    account {bytes} NOT NULL REFERENCES {t} ON DELETE CASCADE,
    kind TEXT NOT NULL,
    number BIGINT NOT NULL,
    ends BIGINT,
    data TEXT NOT NULL,
    PRIMARY KEY (account, kind, number)
){clustered}""",
    "CREATE INDEX {order} ON {parts} (account, kind, ends, number) WHERE ends IS NOT NULL",
    "CREATE INDEX {alerts} ON {parts} (number) WHERE kind = 'alert'",
)


class StoredAccount(NamedTuple):
    """A row of the first table."""

    id: bytes
    clock: str
    expires: int
    state: str


to_json = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=methodcaller("encode")
).encode


class Transaction(ABC):
    """One open transaction."""

    skip_locked = ""  # what makes a query pass over rows that others have locked

    @abstractmethod
    def lock(self, ids: Sequence[bytes]) -> tuple[list[StoredAccount], int]:
        """Lock accounts, stored or not. Return those that are stored, and then the time."""

    @abstractmethod
    def read(self, statement: str, values: Sequence[Any]) -> list[Any]:
        """Run a query."""

    @abstractmethod
    def write(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Run a statement for each row of values, by the next read or the commit."""


def marks(values: Sequence[object]) -> str:
    """Return a placeholder for each value."""
    return ",".join("?" * len(values))


_PUT = (
    "INSERT INTO {t} VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
    "SET clock = excluded.clock, expires = excluded.expires, state = excluded.state"
)
_UPDATE = "UPDATE {t} SET state = ? WHERE id = ?"
_DELETE = "DELETE FROM {t} WHERE id = ?"
_DELETE_PARTS = "DELETE FROM {parts} WHERE account = ? AND kind = ? AND number BETWEEN ? AND ?"
_PUT_PART = (
    "INSERT INTO {parts} VALUES (?, ?, ?, ?, ?) ON CONFLICT (account, kind, number) DO UPDATE "
    "SET ends = excluded.ends, data = excluded.data"
)
_IN_ORDER = (_PUT, _UPDATE, _DELETE, _DELETE_PARTS, _PUT_PART).index


class Writes:
    """A transaction's changes, gathered so that each statement runs once for all its rows."""

    def __init__(self) -> None:
        self._rows: defaultdict[str, list[Sequence[Any]]] = defaultdict(list)

    def put(
        self,
        id_: bytes,
        stored: StoredAccount | None,
        clock: str,
        now: int,
        expiry: int,
        state: Any,
    ) -> None:
        """Store an account's own row, to last until `expiry` by `clock`."""
        slack = (expiry - now) // 4  # lets most writes leave the index alone
        if stored and stored.clock == clock and expiry <= stored.expires <= expiry + 2 * slack:
            self._rows[_UPDATE].append((to_json(state), id_))
        else:
            self._rows[_PUT].append((id_, clock, expiry + slack, to_json(state)))

    def delete(self, account_id: bytes) -> None:
        """Delete an account, and all its parts with it."""
        self._rows[_DELETE].append((account_id,))

    def put_part(
        self, account_id: bytes, kind: str, number: int, ends: int | None, data: str
    ) -> None:
        """Store one part."""
        self._rows[_PUT_PART].append((account_id, kind, number, ends, data))

    def delete_parts(self, account_id: bytes, kind: str, first: int = 0, last: int = 2**62) -> None:
        """Delete the parts with numbers from `first` to `last`."""
        self._rows[_DELETE_PARTS].append((account_id, kind, first, last))

    def run(self, transaction: Transaction) -> None:
        """Make the changes."""
        for statement in sorted(self._rows, key=_IN_ORDER):
            transaction.write(statement, self._rows[statement])
