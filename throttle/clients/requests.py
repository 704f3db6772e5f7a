"""An adapter that limits all that a `requests` session sends."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from .._api.limiter import RateLimiter
from .._engine.call import Call
from .._model.checks import Duration
from .._model.errors import LimiterRuleInvalidError
from .._system.sleepers import run_to_end
from ._limits import LONGEST_BODY, CostOption, Exchange, Key, Limits, Priority, host_and_port

__all__ = ["Adapter"]


class Adapter(HTTPAdapter):
    """For `session.mount(prefix, ...)`. With no limiter, it learns each host's limit.

    `key`, `cost` and `priority` may be functions of the request. `max_wait` and `hold` are seconds.
    Other keywords, such as `pool_maxsize`, go to `HTTPAdapter`.
    """

    __attrs__ = [*HTTPAdapter.__attrs__, "_limits"]  # noqa: RUF012  (what a pickle keeps)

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
        **pool_options: Any,
    ) -> None:
        if pool_options.get("max_retries"):
            raise LimiterRuleInvalidError(
                "max_retries would send requests that the limiter never sees: use retries="
            )
        self._limits = Limits(limiter, key, cost, priority, max_wait, hold, retries)
        super().__init__(**pool_options)

    def send(
        self, request: PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any
    ) -> Response:
        """Send one request under the limit."""
        exchange = _RequestsExchange(
            request, partial(super().send, request, stream, *args, **kwargs), stream
        )
        response: Response = run_to_end(self._limits.send(exchange))
        return response


class _RequestsExchange(Exchange):
    is_async = False

    def __init__(self, request: Any, send: Callable[[], Response], is_streamed: bool) -> None:
        self.request = request
        self._send = send
        self._is_streamed = is_streamed
        self._start: int | None = None
        with suppress(AttributeError, OSError):
            self._start = request.body.tell()

    async def send(self) -> tuple[Any, int]:
        response = self._send()
        return response, response.status_code

    async def read_ahead(self, response: Any) -> object:
        length = response.headers.get("Content-Length", "")
        is_short = length.isdecimal() and len(length) < 10 and int(length) <= LONGEST_BODY
        if is_short or not self._is_streamed:
            _ = response.content
        return response

    def rewind(self) -> bool:
        body = self.request.body
        if self._start is not None:
            with suppress(AttributeError, OSError):
                body.seek(self._start)
                return True
        return body is None or isinstance(body, (bytes, str))

    async def discard(self, response: Any) -> None:
        response.close()

    def end_with_body(self, response: Any, call: Call) -> None:
        if response.raw.closed:
            call.leave(None)
            return
        raw = weakref.ref(response.raw)  # A cycle would put off its collection.

        def then_end(method: Callable[[Any], None]) -> None:
            try:
                if (found := raw()) is not None:
                    method(found)
                    call.leave(None)
            finally:
                call.abandon()

        # urllib3 gives the connection back when the body has been read, or the response is closed.
        for name in ("release_conn", "close"):
            setattr(response.raw, name, partial(then_end, getattr(type(response.raw), name)))
        weakref.finalize(response.raw, call.abandon)
