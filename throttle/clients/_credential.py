"""Putting the member of a pool in a request's header, and in no request that should not have it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from .._model.errors import LimiterRuleInvalidError
from .._model.results import log

DEFAULT = ("Authorization", "Bearer {}")

_follows_redirect: ContextVar[bool] = ContextVar("throttle_redirected", default=False)


class Credential:
    """A header's name, and the pattern of its value."""

    def __init__(self, given: object, members: Sequence[Hashable], limiter: str | None) -> None:
        match given:
            case (str(name), str(pattern)) if name and pattern.count("{}") == 1:
                self.name, self._pattern = name, pattern
            case _:
                raise LimiterRuleInvalidError(
                    "credential is not a header's name and a value that has {} once: "
                    f"use a pair such as {DEFAULT}"
                )
        if not all(isinstance(each, str) and each.isascii() for each in members):
            raise LimiterRuleInvalidError(
                "a client sends the members of its pool in a header: make each an ASCII str"
            )
        self._limiter = limiter
        self._is_trusted: dict[tuple[str, str], bool] = {}  # by origin
        self._has_warned = False

    def is_for(self, request: Any) -> bool:
        """Say whether a request has the header, and its host is not just a redirect's target."""
        is_redirected, url = _follows_redirect.get(), urlsplit(str(request.url))
        # A client drops Authorization when it is redirected elsewhere, but not X-Api-Key.
        is_for = self.name in request.headers and self._is_trusted.setdefault(
            (url.scheme, url.netloc), not is_redirected
        )
        if not (is_for or is_redirected or self._has_warned):
            self._has_warned = True
            log.warning(
                "limiter %r: a request gets no member of the pool, since it has no %s header to "
                "replace or a redirect named its host: give the client one, or pass credential=",
                *(self._limiter, self.name),
            )
        return is_for

    def header_for(self, member: Hashable) -> tuple[str, str]:
        """Return the header's name and value."""
        return self.name, self._pattern.replace("{}", str(member))

    def note_status(self, status: int) -> None:
        """Note how a request of this thread or task was answered."""
        _follows_redirect.set(status in (301, 302, 303, 307, 308))
