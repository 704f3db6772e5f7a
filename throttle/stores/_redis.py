"""Accounts in Redis or Valkey, one script call to an operation. The script is in _lua/."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Hashable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from .._checks import Duration, check_text
from .._clock import ClockLike, real_seconds
from .._errors import LimiterRuleInvalidError
from .._operations import (
    PAID,
    Blocker,
    Demand,
    Receipt,
    Refusal,
    Settlement,
    Snapshot,
    Terms,
    Verdict,
)
from ._base import Book
from ._keys import digest_of
from ._shared import SharedStore, shared_reader_of

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

_FORMAT = "v1"
_fields_of = attrgetter("id", "algorithm", "window", "rate", "size")


class RedisStore(SharedStore):
    """Usage in Redis, Valkey or a Redis Cluster, shared by any number of machines.

    Args:
        url_or_client: A URL, or a sync redis-py client of your own (for Sentinel, say).
        prefix: What every Redis key starts with.
        timeout: Seconds to wait for an answer.
        lease: Seconds after which a `max_in_flight` slot frees itself.
    """

    def __init__(
        self,
        url_or_client: str | Redis | RedisCluster,
        *,
        prefix: str = "throttle",
        timeout: Duration = 1,
        lease: Duration = 600,
    ) -> None:
        from ._redis_links import CHANNELS, link_to  # Only now is the extra needed.

        check_text(prefix, "prefix")
        if re.search(r"[{}*?\[\]\\]", prefix):
            raise LimiterRuleInvalidError(f"prefix is {prefix!r}: leave out {{ }} * ? [ ] and \\")
        super().__init__(timeout, lease, concurrency=CHANNELS)
        self._target = url_or_client
        self._prefix = prefix
        self._link, self._shown = link_to(url_or_client, self._timeout)
        weakref.finalize(self, self._link.close)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"RedisStore({self._shown}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._target, str):
            raise TypeError("a Redis client cannot be pickled: give the RedisStore a URL")
        return partial(RedisStore, self._target, **self._options()), ()

    def _options(self) -> dict[str, Any]:
        prefix = {} if self._prefix == "throttle" else {"prefix": self._prefix}
        return prefix | super()._options()

    def _identity(self) -> Hashable:
        return self._target if isinstance(self._target, str) else id(self._target), self._prefix

    def _open(self, name: str | None, clock: ClockLike | None) -> Book:
        assert name is not None
        return _RedisBook(self, name, clock)


class _RedisBook(Book):
    """Requests are JSON and replies are integers. _lua/main.lua describes both."""

    def __init__(self, store: RedisStore, name: str, clock: ClockLike | None) -> None:
        self.clock = real_seconds if clock is None else clock  # No freeze reaches the server.
        self.guard = store._link
        self.remote = self._store = store
        self._stem = f"{store._prefix}:{_FORMAT}:{quote(name, safe='')}:".encode()
        self._read_clock = None if clock is None else shared_reader_of(clock)

    def take(
        self, key: Hashable, demand: Demand, terms: Terms | None = None, explain: bool = True
    ) -> Verdict:
        arguments = _wire(demand)
        if terms:
            arguments += b",[%d,%d,%d,%d,%d]" % (*terms, self._store._lease)
        reply = self._run(self._name_of(key), b"take", arguments)
        if reply == 1:
            return PAID
        granted, *details = reply
        if not granted:
            return _refusal(demand, *details)
        stamp, epoch, *from_burst = details
        payers = [
            limit.burst if burst and limit.burst else limit.main
            for (limit, _), burst in zip(demand.charges, from_burst, strict=True)
        ]
        return Receipt(payers, stamp, epoch)

    def settle(self, key: Hashable, settlement: Settlement) -> int:
        call_id, receipt, changes, ending, slot_id = settlement
        by_quota = [(_fields_of(quota), change) for quota, change in changes]
        arguments = _json([call_id, receipt.stamp, receipt.epoch, by_quota, ending, slot_id])
        return int(self._run(self._name_of(key), b"settle", arguments))

    def peek(self, key: Hashable, demand: Demand) -> Snapshot:
        reply = self._run(self._name_of(key), b"peek", _wire(demand))
        wait, blamed, blocker, in_flight, paused_for, *usage = reply
        refusal = _refusal(demand, wait, blamed, blocker) if wait or blocker else None
        pairs = list(zip(usage[::2], usage[1::2], strict=True))
        return Snapshot(refusal, pairs, in_flight, paused_for)

    def pause(self, key: Hashable, length: int) -> None:
        self._run(self._name_of(key), b"pause", b"%d" % length)

    def reset(self, key: Hashable) -> None:
        self._run(self._name_of(key), b"reset", b"0")

    def reset_all(self) -> None:
        began = real_seconds()
        try:
            for name in self._store._link.scan(self._stem + b"{*}"):
                self._run(name, b"reset", b"0")
        except self._store._link.errors as error:
            raise self._store._failed(error, began) from error

    def _name_of(self, key: Hashable) -> bytes:
        # The braces keep a key and its record of replies on one node of a cluster.
        return b"%b{%b}" % (self._stem, digest_of(key).hex().encode())

    def _run(self, name: bytes, operation: bytes, arguments: bytes) -> Any:
        store = self._store
        link, began = store._link, real_seconds()
        idle = link.idle
        channel = idle.get()
        try:
            store._check_turn(began)
            now = b"%d" % self._read_clock() if self._read_clock else b"false"
            return link.run(channel, name, b'["%b",%b,%b]' % (operation, now, arguments))
        except link.errors as error:
            raise store._failed(error, began) from error
        finally:
            idle.put(channel)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _wire(demand: Demand) -> bytes:
    if demand.wire is None:
        charges = [
            (amount, _fields_of(limit.main), *([_fields_of(limit.burst)] if limit.burst else []))
            for limit, amount in demand.charges
        ]
        demand.wire = _json([demand.exempt, *charges])
    return demand.wire


def _refusal(demand: Demand, wait: int, blamed: int, blocker: int) -> Refusal:
    return Refusal(wait, demand.charges[blamed - 1][0].rule if blamed else None, Blocker(blocker))
