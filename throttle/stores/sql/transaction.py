"""What the SQL stores need of a database, and the tables that they keep in it."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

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

StoredAccount = tuple[bytes, str, int, str]  # a row of the first table

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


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
