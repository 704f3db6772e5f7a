"""Transports for httpx and httpx2, which have the same methods on separate classes."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Iterator
from copy import copy
from typing import Any, Self, Unpack

from .._api.limiter import RateLimiter
from .._api.rewinding import rewinder
from .._engine.call import OVER, Call
from .._model.errors import LimiterRuleInvalidError
from .._system.sleepers import run_to_end
from ._ahead import Ahead, slices_of, start_of
from ._limits import Exchange, Limits, Options, already_limited, end, not_set_again, with_cookies


class Body:
    """A response's stream, of which some may have been read `ahead`. Closing it ends the `call`."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.ahead: Ahead | None = None
        self.call: Call | None = None

    def __iter__(self) -> Iterator[bytes]:
        while self.ahead and (chunk := run_to_end(self.ahead.next())):
            yield chunk
        yield from () if self.ahead else self.stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self.ahead and (chunk := await self.ahead.next()):
            yield chunk
        if not self.ahead:
            async for chunk in self.stream:
                yield chunk

    def close(self) -> None:
        try:
            self.stream.close()
        finally:
            run_to_end(end(self.call))

    async def aclose(self) -> None:
        try:
            await self.stream.aclose()
        finally:
            await end(self.call)


class _HttpxExchange(Exchange):
    def __init__(self, request: Any, inner: Any, library: Any, body: type[Body], is_async: bool):
        self.request = request
        self.is_async = is_async
        self._inner = inner
        self._library = library
        self._body = body
        self._cookies: list[str] = []
        stream = request.stream
        self._is_in_memory = isinstance(stream, library.ByteStream)
        self.body = b"".join(stream) if self._is_in_memory else None
        if not self._is_in_memory:
            files = [getattr(field, "file", None) for field in getattr(stream, "fields", ())]
            self._rewind = rewinder(files or [vars(stream).get("_stream", iter(()))])

    async def send(self) -> tuple[Any, int]:
        inner, request = self._inner, self.request
        response = (
            await inner.handle_async_request(request)
            if self.is_async
            else inner.handle_request(request)
        )
        if self._cookies:
            kept = not_set_again(self._cookies, response.headers.get_list("set-cookie"))
            headers = [*(("set-cookie", each) for each in kept), *response.headers.raw]
            response.headers = self._library.Headers(headers)
        return response, response.status_code

    async def read_ahead(self, response: Any, most: int) -> object:
        if response.is_closed:  # A mock's has been read already.
            return response
        stream, is_async = response.stream, self.is_async
        chunks: Any = aiter(stream) if is_async else iter(stream)

        async def read_chunk() -> bytes:
            while (chunk := await anext(chunks, None) if is_async else next(chunks, None)) == b"":
                pass
            return chunk or b""

        body = response.stream = self._body(stream)
        body.ahead = Ahead(read_chunk, is_async)
        raw = await body.ahead.read(most)
        if body.ahead.is_whole:  # Its connection is free for others while the call waits.
            await stream.aclose() if is_async else stream.close()
        make, status, headers = self._library.Response, response.status_code, response.headers
        content = start_of(make(status, headers=headers, content=slices_of(raw)).iter_bytes(), most)
        plain = [each for each in headers.multi_items() if each[0] != "content-encoding"]
        return make(status, headers=plain, content=content, extensions=response.extensions)

    def rewind(self) -> bool:
        return self._is_in_memory or self._rewind()

    async def discard(self, response: Any) -> None:
        if cookies := response.headers.get_list("set-cookie"):
            headers, self._cookies = self.request.headers, cookies
            headers["cookie"] = with_cookies(headers.get("cookie"), cookies)
        await response.aclose() if self.is_async else response.close()

    async def end_with_body(self, response: Any, call: Call) -> None:
        if response.is_closed or call.state == OVER:
            await end(call)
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
        transport: Any = None,
        **options: Unpack[Options],
    ) -> None:
        library = self._library
        self._limits = Limits(library.__name__, limiter, **options)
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

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)


class AsyncLimited(_Limited):
    """The methods of an async transport."""

    _inner_kind, _inner_default = "AsyncBaseTransport", "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        """Send one request under the limit."""
        return await self._limits.send(self._exchange(request, is_async=True))

    async def aclose(self) -> None:
        """Close the transport inside."""
        await self._inner.aclose()

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._inner.__aexit__(*error)


def attach_to(
    client: object,
    kinds: dict[type, type[_Limited]],
    limiter: RateLimiter | None,
    options: Options,
) -> None:
    """Put a transport around each of a client's own. `kinds` has the class for each client's."""
    kind = next((own for theirs, own in kinds.items() if isinstance(client, theirs)), None)
    if kind is None:
        given, wanted = type(client), " or ".join(each.__name__ for each in kinds)
        library = next(iter(kinds)).__module__
        raise TypeError(
            f"client is a {given.__module__}.{given.__name__}: use a {library} {wanted}"
        )
    own = vars(client)  # httpx has no public way to a client's transports.
    if any(isinstance(each, _Limited) for each in (own["_transport"], *own["_mounts"].values())):
        raise already_limited()
    default = kind(limiter, transport=own["_transport"], **options)

    def around(inner: object) -> _Limited:
        twin = copy(default)
        twin._inner = inner
        return twin

    own["_mounts"] = {pattern: inner and around(inner) for pattern, inner in own["_mounts"].items()}
    own["_transport"] = default
