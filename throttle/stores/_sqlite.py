"""Accounts in a SQLite file, one transaction to an operation."""

from __future__ import annotations

import os
import sqlite3
import sysconfig
import time
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from random import SystemRandom
from typing import Any, TypeVar

from .._checks import Duration
from .._clock import ClockLike, real_seconds, wall_micros
from .._errors import LimiterRuleInvalidError
from .._ledger import Account
from .._locks import Guarded
from .._operations import Demand, Refusal, Settlement, Snapshot, Terms, Verdict
from ._base import Book
from ._keys import digest_of
from ._shared import SharedStore, shared_reader_of
from ._sqlite_format import Row, digests, prepare, sweep

T = TypeVar("T")

_WRITES_PER_SWEEP = 16
_RESETS_PER_TRANSACTION = 200
# Free-threaded Python leaves an object for the thread that made it to free. A cached statement
# would then outlive `close`, and that thread could hold SQLite's mutex across a fork.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 128
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_jitter = partial(SystemRandom().uniform, 0.0002, 0.002)  # A seeded one would repeat in forks.


class SQLiteStore(SharedStore):
    """Usage in a file, shared by the processes of one machine.

    Args:
        path: The file, on a local disk. It and its folder are created at first use.
        timeout: Seconds to wait for the file's lock.
        lease: Seconds after which a `max_in_flight` slot frees itself.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, timeout: Duration = 1, lease: Duration = 600
    ) -> None:
        text = os.fsdecode(path) if isinstance(path, (str, os.PathLike)) else ""
        if text in ("", ":memory:") or "\0" in text or "://" in text:
            shown = "a URL" if "://" in text else repr(path)
            raise LimiterRuleInvalidError(f"path is {shown}: use a file's, such as 'limits.db'")
        super().__init__(timeout, lease, concurrency=1)
        self._file = _File(os.path.abspath(os.path.expanduser(text)))
        weakref.finalize(self, self._file.close)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self._options().items())
        return f"SQLiteStore({self._file.path!r}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(SQLiteStore, self._file.path, **self._options()), ()

    def _identity(self) -> Hashable:
        return self._file.path

    def _open(self, name: str | None, clock: ClockLike | None) -> Book:
        assert name is not None
        return _SQLiteBook(self, name, clock)

    def _transact(self, work: Callable[..., T], *args: object) -> T:
        """Call `work(connection, *args)` with the file's write lock held."""
        queued = real_seconds()
        with self._file.lock:
            self._check_turn(queued)
            began = real_seconds()
            while True:
                try:
                    with self._file.connect() as connection:
                        connection.execute("BEGIN IMMEDIATE")
                        return work(connection, *args)
                except (sqlite3.Error, OSError) as error:
                    busy = getattr(error, "sqlite_errorcode", 0) & 0xFF in _BUSY
                    if not busy or real_seconds() > began + self._timeout:
                        self._file.close()  # The file may be replaced before the next try.
                        raise self._failed(error, began) from error
                # SQLite's own busy handler starves some processes, and ignores a race to WAL mode.
                time.sleep(_jitter())


class _File(Guarded):
    """The connection, opened on demand."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        super().__init__()

    def connect(self) -> sqlite3.Connection:
        if self._connection is None:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            connection = sqlite3.connect(
                self.path,
                timeout=0,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=_CACHED_STATEMENTS,
            )
            try:
                prepare(connection)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def close(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def before_fork(self) -> None:
        self.close()  # With one left open across a fork, the child's commits can vanish.


class _SQLiteBook(Book):
    def __init__(self, store: SQLiteStore, name: str, clock: ClockLike | None) -> None:
        self.clock = clock
        self.guard = store._file
        self.remote = self._store = store
        self._name = name
        self._read_clock = wall_micros if clock is None else shared_reader_of(clock)
        # Any limiter can tell when the wall clock's accounts expire, but not another clock's.
        self._clock_name = "" if clock is None else name
        self._writes = 0

    def take(
        self, key: Hashable, demand: Demand, terms: Terms | None = None, explain: bool = True
    ) -> Verdict:
        take = partial(Account.take, lease=self._store._lease)
        return self._on_key(key, take, demand, terms)

    def settle(self, key: Hashable, settlement: Settlement) -> int:
        return self._on_key(key, Account.settle, settlement)

    def peek(self, key: Hashable, demand: Demand) -> Snapshot:
        return self._on_key(key, Account.peek, demand)

    def pause(self, key: Hashable, length: int) -> None:
        self._on_key(key, Account.extend_pause, length)

    def reset(self, key: Hashable) -> None:
        self._store._transact(self._reset, [digest_of(key)])

    def reset_all(self) -> None:
        stored = self._store._transact(digests, self._name)
        for start in range(0, len(stored), _RESETS_PER_TRANSACTION):
            self._store._transact(self._reset, stored[start : start + _RESETS_PER_TRANSACTION])

    def _on_key(self, key: Hashable, operation: Callable[..., T], *args: object) -> T:
        answer: T = self._store._transact(self._apply, digest_of(key), operation, *args)
        return answer

    def _reset(self, connection: sqlite3.Connection, stored: list[bytes]) -> None:
        for digest in stored:
            self._apply(connection, digest, lambda account, now: account.reset())

    def _apply(
        self,
        connection: sqlite3.Connection,
        digest: bytes,
        operation: Callable[..., T],
        *args: object,
    ) -> T:
        now = self._read_clock()
        row = Row(connection, self._name, digest)
        account = row.account
        stepped_back = row.written_at is not None and now < row.written_at
        if stepped_back:
            account.rewind(now)
        account.advance(now)
        if account.slots:
            account.expire_leases(now)
        answer = operation(account, *args, now)
        if stepped_back or not isinstance(answer, (Refusal, Snapshot)):
            row.save(self._clock_name, now)
            if self._writes % _WRITES_PER_SWEEP == 0:
                sweep(connection, self._clock_name, now)
            self._writes += 1
        return answer
