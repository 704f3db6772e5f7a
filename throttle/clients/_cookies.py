"""The cookies of a refusal that the caller never sees, because its request is repeated."""

from __future__ import annotations

from collections.abc import Sequence
from email.message import Message
from http.cookiejar import CookieJar
from types import SimpleNamespace
from typing import Any
from urllib.request import Request


def cookie_after(jar: CookieJar, url: str, header: str | None, set_cookies: Sequence[str]) -> str:
    """Give the jar a refusal's cookies, and return the Cookie header for the repeat."""
    headers = Message()
    for each in set_cookies:
        headers["Set-Cookie"] = each
    response: Any = SimpleNamespace(info=lambda: headers)
    before = _header_from(jar, url)
    jar.extract_cookies(response, Request(url))
    return with_changes(header, before, _header_from(jar, url))


def with_changes(header: str | None, before: str, after: str) -> str:
    """Return a Cookie header that follows a change in the jar, and keeps the caller's own."""
    old, new = _pairs_in(before), _pairs_in(after)
    changed = {_name_of(pair) for pair in {*old} ^ {*new}}
    kept = [pair for pair in _pairs_in(header) if _name_of(pair) not in changed]
    return "; ".join(kept + [pair for pair in new if _name_of(pair) in changed])


def not_set_again(earlier: Sequence[str], latest: Sequence[str]) -> list[str]:
    """Return the `earlier` Set-Cookie headers that the `latest` do not replace."""
    return [each for each in earlier if _name_of(each) not in map(_name_of, latest)]


def _header_from(jar: CookieJar, url: str) -> str:
    jar.add_cookie_header(request := Request(url))
    return request.get_header("Cookie", "")


def _pairs_in(header: str | None) -> list[str]:
    return [pair.strip() for pair in (header or "").split(";") if pair.strip()]


def _name_of(cookie: str) -> str:
    return cookie.partition("=")[0].strip()
