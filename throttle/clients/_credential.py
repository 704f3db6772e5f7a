"""Putting the member of a pool in a request's header, and in no request that should not have it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from .._engine.keys import Host
from .._model.errors import LimiterRuleInvalidError
from .._model.results import log
from ._routes import key_of_url

DEFAULT = ("Authorization", "Bearer {}")

_REDIRECTS = (301, 302, 303, 307, 308)

# The forms of a Location that every client reads alike. Any other may lead anywhere.
_PLAIN_PATH = re.compile(r"/([\w?#]|$)", re.ASCII)
_PLAIN_URL = re.compile(r"https?://[a-z0-9.-]+(:[0-9]+)?([/?#]|$)")


_Origin = tuple[str, Host]  # with the scheme first
_ANYWHERE: _Origin = ("", ("", 0))

# Where the last reply in this thread or task pointed. A client need not follow it.
_redirected_to: ContextVar[_Origin | None] = ContextVar("throttle_redirected_to", default=None)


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
        self._is_trusted: dict[_Origin, bool] = {}
        self._has_warned = False

    def is_for(self, request: Any) -> bool:
        """Say whether a request has the header, and its host is not just a redirect's target."""
        origin = _origin_of(request.url)
        is_redirected = _redirected_to.get() in (origin, _ANYWHERE)
        # A client drops Authorization when it is redirected elsewhere, but not X-Api-Key.
        is_trusted = self._is_trusted.setdefault(origin, not is_redirected)
        is_for = is_trusted and self.name in request.headers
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


def note_redirect(request: Any, response: Any, status: int) -> None:
    """Note which other origin a reply points this thread or task to, if any."""
    target = _target_of(response.headers.get("location", "")) if status in _REDIRECTS else None
    _redirected_to.set(target if target and target != _origin_of(request.url) else None)


def _target_of(location: str) -> _Origin | None:
    if plain := _PLAIN_URL.match(location):
        with suppress(ValueError):  # Its port is out of range.
            return _origin_of(plain[0])
    return None if _PLAIN_PATH.match(location) else _ANYWHERE


def _origin_of(url: object) -> _Origin:
    return urlsplit(text := str(url)).scheme, key_of_url(text)
