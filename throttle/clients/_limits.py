"""One request under a limiter, whichever client sends it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any
from urllib.parse import urlsplit

from .._api.limiter import RateLimiter, core_of
from .._api.registry import registry, track
from .._engine.call import Call
from .._engine.level import levels_of
from .._engine.terms import Terms
from .._model.checks import Cost, Duration, check_callback, priority_of
from .._model.errors import LimiterRuleInvalidError
from .._model.operations import RETURNED

Key = Hashable | Callable[[Any], Hashable]
CostOption = Cost | Callable[[Any], Cost]
Priority = int | Callable[[Any], int]

LONGEST_BODY = 65_536  # of a possible refusal, that is read ahead
_MAY_BE_REFUSALS = (400, 403, 418, 429, 503)
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")


def host_and_port(request: Any) -> Hashable:
    """The default key."""
    url = urlsplit(str(request.url))
    return url.hostname, url.port or (443 if url.scheme in ("https", "wss") else 80)


class Exchange(ABC):
    """What one client does differently. For a sync client, the coroutines never suspend."""

    is_async: bool
    request: Any

    @abstractmethod
    async def send(self) -> tuple[Any, int]:
        """Send the request. Return the response, as soon as it has its headers, and its status."""

    @abstractmethod
    async def read_ahead(self, response: Any) -> object:
        """Read a short body, and leave it for the caller. Return what the learner is to see."""

    @abstractmethod
    def rewind(self) -> bool:
        """Make the request ready to be sent again, if its body allows."""

    @abstractmethod
    async def discard(self, response: Any) -> None:
        """Close a response that the caller will not get."""

    @abstractmethod
    def end_with_body(self, response: Any, call: Call) -> None:
        """Have the call end when the body is closed, read or collected."""


class Limits:
    """The options that every transport takes."""

    def __init__(
        self,
        limiter: RateLimiter | None,
        key: Key,
        cost: CostOption,
        priority: Priority,
        max_wait: Duration | None,
        hold: Duration,
        retries: int,
    ) -> None:
        if limiter is not None and not isinstance(limiter, RateLimiter):
            raise LimiterRuleInvalidError(
                f"limiter is a {type(limiter).__name__}: use a RateLimiter, or None to learn"
            )
        self._limiter = limiter or RateLimiter(learn=True)
        # A request made while another's body is open is still a second request to the server.
        self._terms = Terms("block", max_wait, hold, retries=retries, nests=False)
        self._selectors: dict[str, Any] = {"key": key, "cost": cost, "priority": priority}
        for what, selector in self._selectors.items():
            if callable(selector):
                check_callback(selector, what)
        core = core_of(self._limiter)
        if not callable(key):
            core.home.check_key(key)
        if not callable(cost):
            core.check_cost(cost)
        if not callable(priority):
            priority_of(priority)
        track(registry, self._limiter)

    async def send(self, exchange: Exchange) -> Any:
        """Wait for room, send, and send again for as long as that is refused and may be."""
        request = exchange.request
        key, cost, priority = (
            selector(request) if callable(selector) else selector
            for selector in self._selectors.values()
        )
        levels = levels_of(core_of(self._limiter), key, cost, None)
        call = Call(levels, cost, priority_of(priority), self._terms)
        call.is_async, response = exchange.is_async, None
        try:
            if not call.starts_at_once():
                await call.wait_to_start()
            while True:
                response, status = await exchange.send()
                is_doubtful = status in _MAY_BE_REFUSALS and any(e.policy.reader for e in levels)
                seen = await exchange.read_ahead(response) if is_doubtful else response
                if work := call.end(RETURNED, seen, keeps_slot=True):
                    await work
                # After a 503, the server may have acted on the request.
                is_safe = status != 503 or request.method.upper() in _IDEMPOTENT
                if not (call.was_refused and is_safe and call.has_retries and exchange.rewind()):
                    break
                if work := call.leave(None):
                    await work
                if not await call.goes_again():
                    break
                await exchange.discard(response)
            if not call.is_over:
                exchange.end_with_body(response, call)
        except BaseException as error:
            try:
                if work := call.leave(type(error), error):
                    await work
            finally:
                call.abandon()
                if response is not None:
                    await exchange.discard(response)
            raise
        return response
