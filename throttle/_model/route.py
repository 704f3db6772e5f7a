"""What kind of request a call is. A route is as secret as a key, so it keeps only digests."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from .keys import digest_of, hashed

_MOST_STEPS = 8  # of a path, that a new route can inherit by
_LONGEST_PATH = 2048

# A number, a UUID or a long token with a digit in it says which thing, and not which endpoint.
_ID = re.compile(r"(?<=/)(?:[0-9]+|(?=[^/]*[0-9])[\w-]{16,})(?![^/.])")
_DISCORD_RESOURCE = re.compile(r"/(?:channels|guilds|webhooks)/[0-9]{15,20}(?![^/])")
_URL = re.compile(r"(?:https?|wss?)://|/", re.IGNORECASE)


class Route(NamedTuple):
    """Routes can share a quota only within one `context`: a credential, a model and the like."""

    scope: int  # its own
    context: int
    steps: tuple[int, ...]


def scope_named(name: bytes) -> int:
    """Return a number that is the same in every process, exact in a double, and no `WHOLE_KEY`."""
    return int.from_bytes(hashed(name, 6)) + 2


def route_to(url: str, method: str = "", context: str = "") -> Route:
    """Return the route of a request. Its query is no part of it."""
    try:
        _, host, path, _, _ = urlsplit(url[:_LONGEST_PATH])
    except ValueError:
        host, path = "", url
    resource = _DISCORD_RESOURCE.search(path)
    shared = f"{host.rpartition('@')[2].lower()} {resource and resource[0]} {context}"
    path = _ID.sub("*", path).strip("/")
    steps = (*path.split("/", _MOST_STEPS), method)
    return Route(_scope(f"{shared} {method} {path}"), _scope(shared), tuple(map(hash, steps)))


def route_of(value: object) -> Route | None:
    """Return the route that a user's value stands for: a URL, or anything that can be a key."""
    if value is None or isinstance(value, Route):
        return value
    if type(value).__name__ == "URL" or (isinstance(value, str) and _URL.match(value)):
        return route_to(str(value))
    return Route(scope_named(digest_of(value, "route")), 0, ())


def _scope(text: str) -> int:
    return scope_named(text.encode("utf-8", "surrogatepass"))
