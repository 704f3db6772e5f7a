"""Format 1 of the SQLite file: its schema, and an account as rows. See docs/stores.md."""

from __future__ import annotations

import json
import sqlite3
from functools import lru_cache, partial
from typing import Any

from .._algorithms import METERS, FixedWindow, Meter, Quota, SlidingWindow, TokenBucket
from .._holds import Held, Hold, Holds
from .._ledger import Account
from ._paged_log import PAGE, PagedLog

_APPLICATION_ID = int.from_bytes(b"thro")
_VERSION = 1
_SCHEMA = (
    """CREATE TABLE accounts (
        id INTEGER PRIMARY KEY,
        limiter TEXT NOT NULL,
        digest BLOB NOT NULL,
        clock TEXT NOT NULL,
        expires INTEGER NOT NULL,
        state TEXT NOT NULL,
        UNIQUE (limiter, digest)
    )""",
    "CREATE INDEX accounts_by_expiry ON accounts (clock, expires)",
    """CREATE TABLE pages (
        account INTEGER NOT NULL REFERENCES accounts ON DELETE CASCADE,
        quota TEXT NOT NULL,
        number INTEGER NOT NULL,
        items TEXT NOT NULL,
        PRIMARY KEY (account, quota, number)
    ) WITHOUT ROWID""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
_SWEEP_BATCH = 32

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def prepare(connection: sqlite3.Connection) -> None:
    """Give an empty file the schema. Refuse, without writing, one that is not ours to write."""
    if _is_empty(connection):
        connection.execute("PRAGMA page_size = 1024")  # A commit writes whole pages.
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA if _is_empty(connection) else ():
                connection.execute(statement)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")


def _is_empty(connection: sqlite3.Connection) -> bool:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or tables):
        return True
    if application != _APPLICATION_ID:
        raise sqlite3.DatabaseError("the file is another program's: give throttle its own")
    if version != _VERSION:
        raise sqlite3.DatabaseError(
            f"the file has format {version}, and this release reads {_VERSION}: upgrade throttle"
        )
    return False


def sweep(connection: sqlite3.Connection, clock: str, now: int) -> None:
    """Delete a few of the accounts that have expired by `clock`."""
    connection.execute(
        "DELETE FROM accounts WHERE id IN "
        "(SELECT id FROM accounts WHERE clock = ? AND expires <= ? LIMIT ?)",
        (clock, now, _SWEEP_BATCH),
    )


def digests(connection: sqlite3.Connection, limiter: str) -> list[bytes]:
    """List the keys that a limiter has stored."""
    rows = connection.execute("SELECT digest FROM accounts WHERE limiter = ?", (limiter,))
    return [digest for (digest,) in rows]


class Row:
    """One key's account, loaded within a transaction. `written_at` is None if it is new."""

    __slots__ = (
        "account",
        "written_at",
        "_connection",
        "_key",
        "_id",
        "_clock",
        "_expires",
        "_pages",
    )

    def __init__(self, connection: sqlite3.Connection, limiter: str, digest: bytes) -> None:
        self.account = Account()
        self.written_at: int | None = None
        self._connection = connection
        self._key = (limiter, digest)
        self._pages: dict[str, range] = {}
        found = connection.execute(
            "SELECT id, clock, expires, state FROM accounts WHERE limiter = ? AND digest = ?",
            self._key,
        ).fetchone()
        self._id: int | None = None
        self._clock, self._expires = "", 0
        if found:
            self._id, self._clock, self._expires, state = found
            try:
                self._decode(json.loads(state))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise sqlite3.DatabaseError("a row is corrupt: delete the file") from error

    def save(self, clock: str, now: int) -> None:
        """Write the account, or delete it if nothing in it counts."""
        execute = self._connection.execute
        expiry = self.account.expiry(now)
        if expiry <= now:
            execute("DELETE FROM accounts WHERE id = ?", (self._id,))
            return
        logs: dict[str, PagedLog] = {}
        state = _to_json(self._encode(now, logs))
        slack = (expiry - now) // 4  # lets most writes leave the index alone
        if self._id and self._clock == clock and expiry <= self._expires <= expiry + 2 * slack:
            execute("UPDATE accounts SET state = ? WHERE id = ?", (state, self._id))
        elif self._id is None:
            values = (*self._key, clock, expiry + slack, state)
            self._id = execute(
                "INSERT INTO accounts VALUES (NULL, ?, ?, ?, ?, ?)", values
            ).lastrowid
        else:
            execute(
                "UPDATE accounts SET clock = ?, expires = ?, state = ? WHERE id = ?",
                (clock, expiry + slack, state, self._id),
            )
        if logs or self._pages:
            self._save_pages(logs)

    def _save_pages(self, logs: dict[str, PagedLog]) -> None:
        execute = self._connection.execute
        for quota_id, had in self._pages.items():
            kept = logs[quota_id].pages_in_use() if quota_id in logs else range(0)
            for start, stop in ((had.start, kept.start), (kept.stop, had.stop)):
                if start < stop:
                    execute(
                        "DELETE FROM pages "
                        "WHERE account = ? AND quota = ? AND number >= ? AND number < ?",
                        (self._id, quota_id, start, stop),
                    )
        for quota_id, log in logs.items():
            for number, items in log.changed.items():
                if number in log.pages_in_use():
                    values = (self._id, quota_id, number, _to_json(items))
                    execute("REPLACE INTO pages VALUES (?, ?, ?, ?)", values)

    def _encode(self, now: int, logs: dict[str, PagedLog]) -> dict[str, Any]:
        account = self.account
        meters = [
            [*_numbers(meter.quota), *self._encode_meter(meter, logs)]
            for meter in account.meters.values()
        ]
        state: dict[str, Any] = {"at": now, "meters": meters}
        if account.holds:
            state["held"] = [_numbers(held.quota) for held in account.holds.by_quota.values()]
            state["holds"] = [
                [h.call_id, h.since, h.ends, h.running, h.amounts] for h in account.holds
            ]
        if account.slots:
            state["slots"] = list(account.slots.items())
        if account.pause:
            state["pause"] = account.pause
        if account.epoch:
            state["epoch"] = account.epoch
        return state

    def _decode(self, state: dict[str, Any]) -> None:
        account = self.account
        self.written_at = int(state["at"])
        for quota_id, rate, size, *fields in state["meters"]:
            account.meters[quota_id] = self._decode_meter(_quota(quota_id, rate, size), fields)
        if "holds" in state:
            account.holds = Holds()
            account.holds.by_quota = {each[0]: Held(_quota(*each)) for each in state["held"]}
            for hold in state["holds"]:
                account.holds.add(Hold(*hold))
        if "slots" in state:
            account.slots = {call_id: (since, ends) for call_id, (since, ends) in state["slots"]}
        if "pause" in state:
            since, ends = state["pause"]
            account.pause = (since, ends)
        account.epoch = state.get("epoch", 0)

    def _encode_meter(self, meter: Meter, logs: dict[str, PagedLog]) -> tuple[Any, ...]:
        if isinstance(meter, TokenBucket):
            return meter.owed, meter.stamp, meter.marks
        if isinstance(meter, FixedWindow):
            return meter.closes, meter.count
        assert isinstance(meter, SlidingWindow)
        log: Any = meter.log
        if isinstance(log, list):
            if len(log) <= PAGE:
                return meter.head, meter.base, meter.total, log
            log = PagedLog(0, 0, log, partial(self._read_page, meter.quota.id))
        log.spill()
        logs[meter.quota.id] = log
        # Every operation looks at the oldest stamp, and this way most need no page.
        oldest = log[meter.head]
        return meter.head, meter.base, meter.total, log.tail, log.start, log.tail_start, oldest

    def _decode_meter(self, quota: Quota, fields: list[Any]) -> Meter:
        meter = METERS[quota.algorithm](quota, 0)
        if isinstance(meter, TokenBucket):
            meter.owed, meter.stamp, marks = fields
            meter.marks = tuple((at, low) for at, low in marks)
        elif isinstance(meter, FixedWindow):
            meter.closes, meter.count = fields
        elif isinstance(meter, SlidingWindow):
            meter.head, meter.base, meter.total, meter.log, *paging = fields
            if paging:
                start, tail_start, oldest = paging
                log = PagedLog(start, tail_start, meter.log, partial(self._read_page, quota.id))
                log.known[start + meter.head] = oldest
                self._pages[quota.id] = log.pages_in_use()
                meter.log = log  # type: ignore[assignment]
        return meter

    def _read_page(self, quota_id: str, number: int) -> list[int]:
        found = self._connection.execute(
            "SELECT items FROM pages WHERE account = ? AND quota = ? AND number = ?",
            (self._id, quota_id, number),
        ).fetchone()
        try:
            items: list[int] = json.loads(found[0])
        except (ValueError, TypeError) as error:
            raise sqlite3.DatabaseError("a page is corrupt: delete the file") from error
        return items


def _numbers(quota: Quota) -> tuple[str, int, int]:
    return quota.id, quota.rate, quota.size


@lru_cache(maxsize=1024)
def _quota(quota_id: str, rate: int, size: int) -> Quota:
    _, algorithm, window, _ = quota_id.split(":", 3)
    return Quota(quota_id, algorithm, int(window), rate, size)
