"""A middleware that limits all that an `aiohttp` session sends."""

from __future__ import annotations

from typing import Any

from aiohttp import BytesPayload, ClientHandlerType, ClientMiddlewareType, ClientRequest

from .._api.limiter import RateLimiter
from .._engine.call import Call
from .._model.checks import Duration
from ._limits import LONGEST_BODY, CostOption, Exchange, Key, Limits, Priority, host_and_port

__all__ = ["middleware"]


def middleware(
    limiter: RateLimiter | None = None,
    *,
    key: Key = host_and_port,
    cost: CostOption = 1,
    priority: Priority = 0,
    max_wait: Duration | None = None,
    hold: Duration = 5,
    retries: int = 5,
) -> ClientMiddlewareType:
    """For `ClientSession(middlewares=[...])`. With no limiter, it learns each host's limit.

    `key`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are seconds.
    Time in line counts against the session's `total` timeout: set that to None, and use
    `sock_connect` and `sock_read`.
    """
    limits = Limits(limiter, key, cost, priority, max_wait, hold, retries)

    async def limited(request: ClientRequest, handler: ClientHandlerType) -> Any:
        return await limits.send(_AiohttpExchange(request, handler))

    return limited


class _AiohttpExchange(Exchange):
    is_async = True

    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        self.request = request
        self._handler = handler

    async def send(self) -> tuple[Any, int]:
        response = await self._handler(self.request)
        return response, response.status

    async def read_ahead(self, response: Any) -> object:
        length = response.content_length
        if response.status in (429, 503) if length is None else length <= LONGEST_BODY:
            await response.read()
        return response

    def rewind(self) -> bool:
        return not self.request.body or isinstance(self.request.body, (bytes, BytesPayload))

    async def discard(self, response: Any) -> None:
        response.close()

    def end_with_body(self, response: Any, call: Call) -> None:
        if response.connection is None:  # All of the body has arrived.
            call.abandon()
        else:
            response.connection.add_callback(call.abandon)
