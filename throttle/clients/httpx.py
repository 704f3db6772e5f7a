"""Limits for all that an `httpx` client sends."""

from typing import TypeVar, Unpack

import httpx

from ._httpx import AsyncLimited, Body, SyncLimited, attach_to
from ._limits import Limit, Options

__all__ = ["AsyncTransport", "Transport", "attach"]

_LOWEST_VERSION = "0.25.1"

_Client = TypeVar("_Client", bound=httpx.Client | httpx.AsyncClient)


class _Body(Body, httpx.SyncByteStream, httpx.AsyncByteStream):
    pass


class Transport(SyncLimited, httpx.BaseTransport):
    """For `httpx.Client(transport=...)`, with the options of `attach`. `transport` sends.

    The client's `proxy=` and `mounts=` go round it.
    """

    _library, _lowest_version, _body = httpx, _LOWEST_VERSION, _Body


class AsyncTransport(AsyncLimited, httpx.AsyncBaseTransport):
    """The same as `Transport`, for `httpx.AsyncClient`."""

    _library, _lowest_version, _body = httpx, _LOWEST_VERSION, _Body


def attach(client: _Client, limiter: Limit = None, **options: Unpack[Options]) -> _Client:
    """Limit a client, with its proxies and mounts, and return it. With no limiter, it learns.

    `key`, `route`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are
    seconds, and `retries` is how often a refused request is repeated.
    """
    attach_to(
        client, {httpx.Client: Transport, httpx.AsyncClient: AsyncTransport}, limiter, options
    )
    return client
