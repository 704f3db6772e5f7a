"""Limits for all that a `botocore` or `boto3` client sends."""

from __future__ import annotations

import re
import weakref
from contextvars import ContextVar
from typing import Any, TypeVar, Unpack

from .._api.limiter import RateLimiter
from .._engine.call import Call, run_rest
from .._model.errors import LimiterRuleInvalidError
from .._model.operations import FAILED, RETURNED
from .._model.route import Route, route_to
from ._limits import Limits, Options, already_limited
from ._routes import credential_of

__all__ = ["attach"]

_Client = TypeVar("_Client")
_MODEL = re.compile(r"/model/([^/]+)/")  # of Bedrock

_attached: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(
    client: _Client, limiter: RateLimiter | None = None, **options: Unpack[Options]
) -> _Client:
    """Limit a client, and return it. With no limiter, it learns.

    Each attempt pays, and botocore's own retries do the repeating. `key`, `route`, `cost` and
    `priority` may be functions of the prepared request. `max_wait` and `hold` are seconds.
    """
    events = getattr(getattr(client, "meta", None), "events", None)
    if events is None or type(events).__module__.startswith("aio") or hasattr(client, "__aenter__"):
        raise TypeError(
            f"client is a {type(client).__name__}: use a sync botocore or boto3 client, "
            "which for a resource is resource.meta.client"
        )
    if options.get("retries"):
        raise LimiterRuleInvalidError(
            "retries= would do nothing: set botocore's own, in its Config"
        )
    if client in _attached:
        raise already_limited()
    hooks = _Hooks(Limits("botocore", limiter, **options))
    events.register_first("before-send", hooks.before_send)
    events.register_first("response-received", hooks.after_reply)
    _attached.add(client)
    return client


class _Hooks:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._attempt: ContextVar[Call | None] = ContextVar("throttle_attempt", default=None)

    def before_send(self, request: Any, event_name: str, **_: Any) -> None:
        call = self._limits.call_for(request, lambda: _route_for(request, event_name))
        weakref.finalize(request, call.abandon)  # An interrupt or a bad reply skips the other hook.
        try:
            call.start()
        except BaseException:
            call.abandon(may_wait=True)
            raise
        self._attempt.set(call)

    def after_reply(self, parsed_response: Any, exception: Exception | None, **_: Any) -> None:
        if call := self._attempt.get():
            self._attempt.set(None)
            try:
                run_rest(call.end(FAILED if exception else RETURNED, exception or parsed_response))
            finally:
                call.abandon()


def _route_for(request: Any, operation: str) -> Route:
    model = _MODEL.search(request.url)
    return route_to(f"/{operation}", context=f"{credential_of(request, '')} {model and model[1]}")
