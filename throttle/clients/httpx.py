"""Transports that limit all that an `httpx` client sends."""

import httpx

from ._httpx import AsyncLimited, Body, SyncLimited

__all__ = ["AsyncTransport", "Transport"]


class _Body(Body, httpx.SyncByteStream, httpx.AsyncByteStream):
    pass


class Transport(SyncLimited, httpx.BaseTransport):
    """For `httpx.Client(transport=...)`. With no limiter, it learns each host's limit.

    `key`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are seconds.
    `transport` is the one that does the sending.
    """

    _library, _body = httpx, _Body


class AsyncTransport(AsyncLimited, httpx.AsyncBaseTransport):
    """The same as `Transport`, for `httpx.AsyncClient`."""

    _library, _body = httpx, _Body
