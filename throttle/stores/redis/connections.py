"""Three ways to a Redis server: our own connections, a user's client, and a cluster's nodes."""

from __future__ import annotations

import select
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError, ClusterDownError, NoScriptError, TryAgainError
from redis.retry import Retry

from ..._system.clock import real_seconds
from ..._system.process import raise_if_from_signal
from .driver import RedisDriver, ScriptArguments
from .wire import SCRIPT, SHA


class _Sent:
    """Calls on their way. `replies` are set once they have been read."""

    def __init__(self, calls: Sequence[ScriptArguments]) -> None:
        self.calls = calls
        self.replies: list[Any] | None = None


class DirectDriver(RedisDriver):
    """Our own connection to one server. Nothing is sent twice without our knowing."""

    depth = 32  # enough that callers of a distant server seldom wait for another batch's answer
    _is_stale: bool  # whether to connect again, once nothing is on its way

    def __init__(self, settings: dict[str, Any], prefix: str, timeout: float, lease: int) -> None:
        super().__init__(prefix, timeout, lease)
        self._pool = redis.ConnectionPool(**settings, retry=Retry(NoBackoff(), 0))
        self._client = redis.Redis(connection_pool=self._pool)
        self._begin_afresh()  # which also checks the settings
        self.when_collected(self._pool.disconnect)

    def after_fork(self) -> None:
        super().after_fork()
        self._disconnect()  # In a child, redis-py leaves the parent's session as it is.
        self._begin_afresh()

    def call(self, calls: Sequence[ScriptArguments]) -> Callable[[], list[Any]]:
        # Client methods would cost more than the script does, and add nothing that is needed.
        try:
            if not self._unread and (self._is_stale or _has_been_closed(self._connection)):
                self._connection.disconnect()
                self._connection.connect()
                self._is_stale = False
        except self.errors as error:
            vars(error)["was_unsent"] = True
            raise
        return partial(self._receive, self._send(calls, with_script=False))

    def has_answer(self, patience: float) -> bool:
        try:
            return len(self._unread) < self._unclaimed or bool(self._connection.can_read(patience))
        except self.errors:
            self.give_up()
            return True

    def give_up(self) -> None:
        self._unread.clear()
        self._unclaimed, self._is_stale = 0, True

    def reconnect(self) -> None:
        self._is_stale = True
        self._pool.disconnect(inuse_connections=False)

    def client(self) -> Any:
        return self._client

    def close(self) -> None:
        if not self._unclaimed:  # Otherwise it is in use.
            disconnect = self._disconnect
            self._begin_afresh()
            disconnect()
        self._pool.disconnect(inuse_connections=False)

    def _begin_afresh(self) -> None:
        self._connection: Any = self._pool.connection_class(**self._pool.connection_kwargs)
        self._disconnect = self.when_collected(self._connection.disconnect)
        self._unread: deque[_Sent] = deque()
        self.give_up()

    def _send(self, calls: Sequence[ScriptArguments], with_script: bool) -> _Sent:
        packed = [b"".join(map(_packed, calls[with_script:]))]
        if with_script:
            keys, arguments = calls[0]
            packed[:0] = self._connection.pack_command("EVAL", SCRIPT, len(keys), *keys, *arguments)
        self._unread.append(sent := _Sent(calls))
        self._unclaimed += 1
        try:
            self._connection.send_packed_command(packed, check_health=False)
        except BaseException:
            self.give_up()
            raise
        return sent

    def _receive(self, sent: _Sent) -> list[Any]:
        try:
            while sent.replies is None:
                if not self._unread:
                    raise redis.TimeoutError(
                        f"the connection was lost, or gave no answer in {self.timeout} s"
                    )
                first = self._unread[0]
                first.replies = [_reply(self._connection.read_response) for _ in first.calls]
                self._unread.popleft()
        except BaseException:
            self.give_up()
            raise
        self._unclaimed -= 1
        replies = sent.replies
        if NoScriptError in map(type, replies):
            missed = [at for at, reply in enumerate(replies) if isinstance(reply, NoScriptError)]
            again = self._send([sent.calls[at] for at in missed], with_script=True)
            for at, reply in zip(missed, self._receive(again), strict=True):
                replies[at] = reply
        return replies


class ClientDriver(RedisDriver):
    """Through a user's client, which may retry, and may take its time."""

    timed_out = redis.TimeoutError
    may_repeat = True

    def __init__(self, client: Any, prefix: str, timeout: float, lease: int) -> None:
        super().__init__(prefix, timeout, lease)
        self._client = client

    def call(self, calls: Sequence[ScriptArguments]) -> Callable[[], list[Any]]:
        return partial(self._run, calls)

    def reconnect(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)

    def client(self) -> Any:
        return self._client

    def close(self) -> None:
        pass

    def _run(self, calls: Sequence[ScriptArguments]) -> list[Any]:
        return self._on_server(self.client(), calls)

    def _on_server(self, server: Any, calls: Sequence[ScriptArguments]) -> list[Any]:
        def together() -> list[Any]:
            with server.pipeline(transaction=False) as pipeline:
                for keys, arguments in calls:
                    pipeline.evalsha(SHA, len(keys), *keys, *arguments)
                replies: list[Any] = pipeline.execute(raise_on_error=False)
            return replies

        replies = self._when_pool_has_room(together) if len(calls) > 1 else [NoScriptError()]
        return [
            self._alone(server, call)
            if isinstance(reply, NoScriptError)
            else _without_command(reply)
            for call, reply in zip(calls, replies, strict=True)
        ]

    def _alone(self, client: Any, call: ScriptArguments) -> Any:
        def evaluate() -> Any:
            keys, arguments = call
            reply = _reply(client.evalsha, SHA, len(keys), *keys, *arguments)
            if isinstance(reply, NoScriptError):
                reply = _reply(client.eval, SCRIPT, len(keys), *keys, *arguments)
            return reply

        return self._when_pool_has_room(evaluate)

    def _when_pool_has_room(self, work: Callable[[], Any]) -> Any:
        deadline = real_seconds() + self.timeout
        while True:
            try:
                return work()
            except redis.ConnectionError as error:
                # A full pool is no outage. Older releases say so only in the message.
                is_full = "MaxConnections" in type(error).__name__ or "Too many" in str(error)
                if not is_full or real_seconds() > deadline:
                    raise
                time.sleep(0.001)


class ClusterDriver(ClientDriver):
    """Through a cluster client, which is made at first use if there are only `settings` for it."""

    is_cluster = True

    def __init__(self, client_or_settings: Any, prefix: str, timeout: float, lease: int) -> None:
        self._settings = client_or_settings if isinstance(client_or_settings, dict) else None
        super().__init__(None if self._settings else client_or_settings, prefix, timeout, lease)

    def reconnect(self) -> None:
        pass  # The client follows the cluster's own word on who is primary.

    def _run(self, calls: Sequence[ScriptArguments]) -> list[Any]:
        client = self.client()
        replies: dict[int, Any] = {}
        by_node: dict[Hashable, list[int]] = {}
        for at, (keys, _) in enumerate(calls):
            by_node.setdefault(self.node_of(keys[0]), []).append(at)
        for name, numbers in by_node.items():
            node = client.get_node(node_name=name) if name and len(numbers) > 1 else None
            try:
                server = node and client.get_redis_connection(node)
                found = self._on_server(server, [calls[at] for at in numbers]) if node else []
                replies |= dict(zip(numbers, found, strict=False))
            except self.errors:
                pass  # The cluster client finds out whether the node has been replaced.
        # It also follows a key that has moved, or is moving.
        return [
            replies[at]
            if at in replies and not isinstance(replies[at], _REDIRECTIONS)
            else self._alone(client, call)
            for at, call in enumerate(calls)
        ]

    def client(self) -> Any:
        if self._client is None and self._settings:
            made = redis.RedisCluster(**self._settings, retry=Retry(NoBackoff(), 2))
            self._client = self._client or made
            self.when_collected(made.disconnect_connection_pools)
        return self._client

    def servers(self) -> list[Any]:
        client = self.client()
        return [client.get_redis_connection(node) for node in client.get_primaries()]

    def node_of(self, account_id: bytes) -> Hashable:
        try:
            return str(self._client.get_node_from_key(account_id).name)
        except (*self.errors, AttributeError):  # There is no client yet, or no node has the slot.
            return None

    def group_of(self, account_id: bytes) -> Hashable:
        return self, account_id

    def after_fork(self) -> None:
        super().after_fork()
        self._client = None if self._settings else self._client

    def close(self) -> None:
        if self._settings and self._client is not None:
            self._client.disconnect_connection_pools()


_REDIRECTIONS = (AskError, ClusterDownError, TryAgainError)  # MovedError is an AskError.


def _packed(call: ScriptArguments) -> bytes:
    """Return the command as RESP. Packing it through redis-py adds a fifth to a plain call."""
    keys, arguments = call
    fields = keys + arguments
    return _frame(len(keys), *map(len, fields)) % fields


@lru_cache(maxsize=64)
def _frame(keys: int, *lengths: int) -> bytes:
    """Return the command, with a placeholder for each key and argument."""
    known = (b"EVALSHA", SHA.encode(), b"%d" % keys)
    head = b"".join(b"$%d\r\n%b\r\n" % (len(each), each) for each in known)
    rest = b"".join(b"$%d\r\n%%b\r\n" % length for length in lengths)
    return b"*%d\r\n%b%b" % (len(known) + len(lengths), head, rest)


def _reply(read: Callable[..., Any], *args: object) -> Any:
    try:
        return read(*args)
    except redis.ResponseError as error:
        return error


def _without_command(reply: Any) -> Any:
    if isinstance(reply, Exception):  # A pipeline puts the whole request in the message.
        reply.args = (str(reply).rpartition("caused error: ")[2],)
    return reply


def _has_been_closed(idle_connection: Any) -> bool:
    try:
        # Asking redis-py takes as long as the script does, so see first if there is any need.
        if not select.select([vars(idle_connection)["_sock"]], (), (), 0)[0]:
            return False
    except (TypeError, ValueError):  # It is not connected, or its number is too high to select.
        pass
    try:
        return bool(idle_connection.can_read())
    except RedisDriver.errors as error:
        raise_if_from_signal(error)
        return True
