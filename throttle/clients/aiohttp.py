"""A middleware that limits all that an `aiohttp` session sends."""

from __future__ import annotations

import asyncio
from typing import Any, Unpack

from aiohttp import (
    BytesPayload,
    ClientHandlerType,
    ClientMiddlewareType,
    ClientRequest,
    MultipartWriter,
)
from wrapt import ObjectProxy

from .._api.limiter import RateLimiter
from .._engine.call import OVER, Call
from .._system.clock import real_seconds
from ._ahead import LONGEST_READ
from ._limits import Exchange, Limits, Options, end

__all__ = ["middleware"]

_LOOK = 0.002  # seconds between looks at how much of a body has come


def middleware(
    limiter: RateLimiter | None = None, **options: Unpack[Options]
) -> ClientMiddlewareType:
    """For `ClientSession(middlewares=[...])`. With no limiter, it learns each host's limits.

    `key`, `route`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are
    seconds. Time in line counts against the session's `total` timeout: set that to None, and use
    `sock_connect` and `sock_read`.
    """
    limits = Limits("aiohttp", limiter, **options)

    async def limited(request: ClientRequest, handler: ClientHandlerType) -> Any:
        return await limits.send(_AiohttpExchange(request, handler))

    return limited


class _Seen(ObjectProxy):  # type: ignore[type-arg]
    """A response, with the start of its body as if it had been read."""

    def __init__(self, response: Any, start: bytes) -> None:
        super().__init__(response)
        self._self_start = start

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return {"_body": self._self_start}


class _AiohttpExchange(Exchange):
    is_async = True

    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        self.request = request
        self.body = vars(request.body)["_value"] if isinstance(request.body, BytesPayload) else None
        self._handler = handler

    async def send(self) -> tuple[Any, int]:
        response = await self._handler(self.request)
        return response, response.status

    async def read_ahead(self, response: Any, most: int) -> object:
        # aiohttp fills a buffer of decoded bytes by itself, up to a mark. So this only looks.
        content, deadline = response.content, real_seconds() + LONGEST_READ
        while not (content.is_eof() or content.exception() or real_seconds() > deadline):
            if content.total_bytes >= min(most, content.get_read_buffer_limits()[1]):
                break
            await asyncio.sleep(_LOOK)
        return _Seen(response, b"".join(getattr(content, "_buffer", ()))[:most])

    def rewind(self) -> bool:
        body = self.request.body
        parts = [part for part, _, _ in body] if isinstance(body, MultipartWriter) else [body]
        return not any(part and part.consumed for part in parts)

    async def discard(self, response: Any) -> None:
        if response.cookies:
            jar = self.request.session.cookie_jar
            jar.update_cookies(response.cookies, response.url)
            self.request.update_cookies(jar.filter_cookies(response.url))
        response.close()

    async def end_with_body(self, response: Any, call: Call) -> None:
        if call.state == OVER or response.connection is None:  # All of the body has arrived.
            await end(call)
        else:  # That can only post the ending, which a normal exit waits for.
            response.connection.add_callback(call.abandon)
