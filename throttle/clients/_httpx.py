"""Transports for httpx and httpx2, which have the same methods on separate classes."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .._api.limiter import RateLimiter
from .._engine.call import Call
from .._model.checks import Duration
from .._model.errors import LimiterRuleInvalidError
from .._system.sleepers import run_to_end
from ._limits import LONGEST_BODY, CostOption, Exchange, Key, Limits, Priority, host_and_port


class Body:
    """A response's stream: the chunks that were read `ahead`, and then the `rest`."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.ahead: list[bytes] = []
        self.rest: Any = stream
        self.call: Call | None = None

    def __iter__(self) -> Iterator[bytes]:
        yield from self.ahead
        yield from self.rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self.ahead:
            yield chunk
        if self.rest:
            async for chunk in self.rest:
                yield chunk

    def close(self) -> None:
        try:
            self.stream.close()
            if self.call:
                self.call.leave(None)
        finally:
            self._abandon()

    async def aclose(self) -> None:
        try:
            await self.stream.aclose()
            if self.call and (work := self.call.leave(None)):
                await work
        finally:
            self._abandon()

    def _abandon(self) -> None:
        if self.call:
            self.call.abandon()


class _HttpxExchange(Exchange):
    def __init__(self, request: Any, inner: Any, library: Any, body: type[Body], is_async: bool):
        self.request = request
        self.is_async = is_async
        self._inner = inner
        self._library = library
        self._body = body

    async def send(self) -> tuple[Any, int]:
        inner, request = self._inner, self.request
        response = (
            await inner.handle_async_request(request)
            if self.is_async
            else inner.handle_request(request)
        )
        return response, response.status_code

    async def read_ahead(self, response: Any) -> object:
        if response.is_closed:  # A mock's has been read already.
            return response
        body = response.stream = self._body(response.stream)
        body.rest, size = aiter(body.stream) if self.is_async else iter(body.stream), 0
        while size <= LONGEST_BODY:
            chunk = await anext(body.rest, None) if self.is_async else next(body.rest, None)
            if chunk is None:  # Its connection is free for others while the call waits to go again.
                body.rest = ()
                await body.aclose() if self.is_async else body.close()
                break
            body.ahead.append(chunk)
            size += len(chunk)
        try:
            raw = b"".join(body.ahead)
            return self._library.Response(
                response.status_code, headers=response.headers, content=raw
            )
        except self._library.DecodingError:
            return response

    def rewind(self) -> bool:
        return isinstance(self.request.stream, self._library.ByteStream)

    async def discard(self, response: Any) -> None:
        await response.aclose() if self.is_async else response.close()

    def end_with_body(self, response: Any, call: Call) -> None:
        if response.is_closed:
            call.abandon()
            return
        if not isinstance(response.stream, Body):
            response.stream = self._body(response.stream)
        response.stream.call = call
        weakref.finalize(response.stream, call.abandon)


class _Limited:
    _library: Any
    _body: type[Body]
    _inner_kind: str
    _inner_default: str

    def __init__(
        self,
        limiter: RateLimiter | None = None,
        *,
        key: Key = host_and_port,
        cost: CostOption = 1,
        priority: Priority = 0,
        max_wait: Duration | None = None,
        hold: Duration = 5,
        retries: int = 5,
        transport: Any = None,
    ) -> None:
        self._limits = Limits(limiter, key, cost, priority, max_wait, hold, retries)
        library = self._library
        if transport is not None and not isinstance(transport, getattr(library, self._inner_kind)):
            raise LimiterRuleInvalidError(
                f"transport is a {type(transport).__module__}.{type(transport).__name__}: "
                f"use one like {library.__name__}.{self._inner_default}()"
            )
        self._inner = transport or getattr(library, self._inner_default)()

    def _exchange(self, request: Any, is_async: bool) -> Exchange:
        return _HttpxExchange(request, self._inner, self._library, self._body, is_async)


class SyncLimited(_Limited):
    """The methods of a sync transport."""

    _inner_kind, _inner_default = "BaseTransport", "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        """Send one request under the limit."""
        return run_to_end(self._limits.send(self._exchange(request, is_async=False)))

    def close(self) -> None:
        """Close the transport inside."""
        self._inner.close()


class AsyncLimited(_Limited):
    """The methods of an async transport."""

    _inner_kind, _inner_default = "AsyncBaseTransport", "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        """Send one request under the limit."""
        return await self._limits.send(self._exchange(request, is_async=True))

    async def aclose(self) -> None:
        """Close the transport inside."""
        await self._inner.aclose()
