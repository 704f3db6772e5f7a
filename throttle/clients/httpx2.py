"""Limits for all that an `httpx2` client sends."""

from typing import TypeVar, Unpack

import httpx2

from ._httpx import AsyncLimited, Body, SyncLimited, attach_to
from ._limits import Limit, Options

__all__ = ["AsyncTransport", "Transport", "attach"]

_LOWEST_VERSION = "2.0.0"

_Client = TypeVar("_Client", bound=httpx2.Client | httpx2.AsyncClient)


class _Body(Body, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    pass


class Transport(SyncLimited, httpx2.BaseTransport):
    """For `httpx2.Client(transport=...)`, with the options of `attach`. `transport` sends.

    The client's `proxy=` and `mounts=` go round it.
    """

    _library, _lowest_version, _body = httpx2, _LOWEST_VERSION, _Body


class AsyncTransport(AsyncLimited, httpx2.AsyncBaseTransport):
    """The same as `Transport`, for `httpx2.AsyncClient`."""

    _library, _lowest_version, _body = httpx2, _LOWEST_VERSION, _Body


def attach(client: _Client, limiter: Limit = None, **options: Unpack[Options]) -> _Client:
    """Limit a client, with its proxies and mounts, and return it. With no limiter, it learns.

    `key`, `route`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are
    seconds, and `retries` is how often a refused request is repeated.
    """
    attach_to(
        client, {httpx2.Client: Transport, httpx2.AsyncClient: AsyncTransport}, limiter, options
    )
    return client
