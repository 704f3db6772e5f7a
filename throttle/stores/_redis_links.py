"""Running the script on a Redis server: at most once, and within the timeout."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from hashlib import sha1
from importlib.resources import files
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from .._errors import LimiterRuleInvalidError
from .._locks import Guarded
from ._urls import REDIS_SCHEMES
from ._workers import Workers

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.exceptions import NoScriptError, RedisClusterException
    from redis.retry import Retry
except ImportError as error:
    raise ImportError(
        "a Redis store needs the 'redis' extra: pip install redis", name="redis"
    ) from error

CHANNELS = 16  # operations under way at once

_SCRIPT = "".join(
    (files(__package__) / "_lua" / f"{part}.lua").read_text("utf-8")
    for part in ("pages", "algorithms", "ledger", "main")
)
_SHA = sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_EVALSHA = b"*5\r\n$7\r\nEVALSHA\r\n$40\r\n%b\r\n$1\r\n1\r\n" % _SHA.encode()


class Link(Guarded, ABC):
    """The way to a server. Take a channel from `idle` for each `run`, and put it back."""

    errors = (redis.RedisError, RedisClusterException, OSError)

    def __init__(self) -> None:
        super().__init__()
        self.after_fork()

    def after_fork(self) -> None:
        self.idle: SimpleQueue[Any] = SimpleQueue()
        for channel in self._new_channels():
            self.idle.put(channel)

    @abstractmethod
    def _new_channels(self) -> list[Any]: ...

    @abstractmethod
    def run(self, channel: Any, key: bytes, request: bytes) -> Any:
        """Run the script on one key."""

    @abstractmethod
    def client(self) -> Any:
        """Return a redis-py client."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections that are ours."""

    def scan(self, pattern: bytes) -> Iterator[bytes]:
        """Yield the keys that match."""
        for key in self.client().scan_iter(match=pattern, count=1000):
            yield key.encode() if isinstance(key, str) else key


class DirectLink(Link):
    """Our own connections to one server. Nothing is ever sent twice, so nothing counts twice."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        super().__init__()

    def _new_channels(self) -> list[Any]:
        pool = redis.ConnectionPool.from_url(self._url, **_settings(self._timeout))
        pool.connection_kwargs["retry"] = Retry(NoBackoff(), 0)
        self._client = redis.Redis(connection_pool=pool)
        self._connections: list[Any] = [pool.connection_class(**pool.connection_kwargs)]
        self._spare = self._connections.copy()
        return [None] * CHANNELS  # only a count: reusing the latest connection keeps them few

    def run(self, channel: Any, key: bytes, request: bytes) -> Any:
        # Client methods would cost more than the script does, and add nothing that is needed.
        connection = self._spare_connection()
        try:
            connection.connect()
            if _has_been_closed(connection):
                connection.disconnect()
            command = b"%b$%d\r\n%b\r\n$%d\r\n%b\r\n"
            command %= (_EVALSHA, len(key), key, len(request), request)
            connection.send_packed_command([command], check_health=False)
            try:
                return connection.read_response()
            except NoScriptError:
                connection.send_command("EVAL", _SCRIPT, 1, key, request)
                return connection.read_response()
        except BaseException:
            connection.disconnect()  # A reply may still be on its way.
            raise
        finally:
            self._spare.append(connection)

    def _spare_connection(self) -> Any:
        try:
            return self._spare.pop()
        except IndexError:
            pool = self._client.connection_pool
            self._connections.append(connection := pool.connection_class(**pool.connection_kwargs))
            return connection

    def client(self) -> Any:
        return self._client

    def close(self) -> None:
        for connection in self._connections:
            connection.disconnect()
        self._client.connection_pool.disconnect()


class ClientLink(Link):
    """Through a redis-py client, which may retry, and may take its time.

    So each request has a serial on its channel, by which the script knows a repeat, and runs in
    a worker thread that the caller can stop waiting for.
    """

    def __init__(self, client_or_cluster_url: Any, timeout: float) -> None:
        self._url = client_or_cluster_url if isinstance(client_or_cluster_url, str) else None
        self._client = None if self._url else client_or_cluster_url
        self._timeout = timeout
        self._workers = Workers(CHANNELS)
        super().__init__()

    def _new_channels(self) -> list[Any]:
        if self._url:
            self._client = None
        return [[uuid.uuid4().hex[:16].encode(), 0] for _ in range(CHANNELS)]

    def run(self, channel: Any, key: bytes, request: bytes) -> Any:
        channel[1] += 1
        arguments = (2, key, b"%b:%b" % (key, channel[0]), request, channel[1])
        answer = self._workers.submit(self._evaluate, arguments)
        try:
            return answer.result(self._timeout)
        except TimeoutError:
            raise redis.TimeoutError(f"no answer in {self._timeout} s") from None
        finally:
            answer.cancel()

    def _evaluate(self, arguments: tuple[Any, ...]) -> Any:
        for _ in range(int(self._timeout * 1000)):
            try:
                try:
                    return self.client().evalsha(_SHA, *arguments)
                except NoScriptError:
                    return self.client().eval(_SCRIPT, *arguments)
            except redis.ConnectionError as error:
                # A full pool is no outage. Older releases say so only in the message.
                if "MaxConnections" not in type(error).__name__ and "Too many" not in str(error):
                    raise
                time.sleep(0.001)
        raise redis.TimeoutError("the client's pool stayed full")

    def client(self) -> Any:
        if self._client is None and self._url:
            with self.lock:  # Making one connects, so it waits for first use.
                self._client = self._client or redis.RedisCluster.from_url(
                    self._url, retry=Retry(NoBackoff(), 2), **_settings(self._timeout)
                )
        return self._client

    def close(self) -> None:
        if self._url and self._client is not None:
            self._client.disconnect_connection_pools()


def link_to(url_or_client: object, timeout: float) -> tuple[Link, str]:
    """Return a link, and how to show where it leads without a password. Does no I/O."""
    if isinstance(url_or_client, (redis.Redis, redis.RedisCluster)):
        return ClientLink(url_or_client, timeout), f"<{type(url_or_client).__name__} client>"
    if not isinstance(url_or_client, str):
        kind = type(url_or_client)
        raise TypeError(
            f"RedisStore was given a {kind.__module__}.{kind.__name__}: use a URL or a sync "
            "redis.Redis or redis.RedisCluster, which serves async callers too"
        )
    try:
        parts = urlsplit(url_or_client)
        database = parts.path.strip("/")
        if parts.scheme not in REDIS_SCHEMES or not (database or "0").isdecimal():
            raise ValueError
        scheme = "rediss" if parts.scheme == "rediss" else "redis"
        url = f"{scheme}:{url_or_client.partition(':')[2]}"
        link: Link = DirectLink(url, timeout)  # which also checks the URL's options
        if parts.scheme == "redis+cluster":
            link = ClientLink(url, timeout)
        return link, repr(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
    except (ValueError, TypeError, redis.RedisError):
        # The parser's own message may quote part of a password.
        raise LimiterRuleInvalidError(
            "the Redis URL is malformed: use redis://[[user]:password@]host[:port][/db] (or "
            "rediss, valkey, redis+cluster), and percent-encode the password"
        ) from None


def _has_been_closed(idle_connection: Any) -> bool:
    try:
        return bool(idle_connection.can_read())
    except Link.errors:
        return True


def _settings(timeout: float) -> dict[str, Any]:
    return {"socket_timeout": timeout, "socket_connect_timeout": timeout, "protocol": 2}
