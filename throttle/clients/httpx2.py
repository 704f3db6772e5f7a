"""Transports that limit all that an `httpx2` client sends."""

import httpx2

from ._httpx import AsyncLimited, Body, SyncLimited

__all__ = ["AsyncTransport", "Transport"]


class _Body(Body, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    pass


class Transport(SyncLimited, httpx2.BaseTransport):
    """For `httpx2.Client(transport=...)`. With no limiter, it learns each host's limit.

    `key`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are seconds.
    `transport` is the one that does the sending.
    """

    _library, _body = httpx2, _Body


class AsyncTransport(AsyncLimited, httpx2.AsyncBaseTransport):
    """The same as `Transport`, for `httpx2.AsyncClient`."""

    _library, _body = httpx2, _Body
