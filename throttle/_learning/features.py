"""What a call has in common with others. Features are as secret as keys, so all are digests."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import IntEnum
from hashlib import blake2b
from itertools import chain, islice
from typing import NamedTuple
from urllib.parse import urlsplit
from zlib import crc32

from .._model.keys import digest_of
from .tuning import MOST_FEATURES

# A feature is a kind, a name and a value in one number, which is exact in a double. The first two
# are its slot.
VALUES = 2**32
_NAMES = 2**13
NUMBERS = 2**48

_MOST_PARTS = 8  # of a path, and of a query
_LONGEST_URL = 2048

# A number, a UUID or a long token with a digit in it says which thing, and not which endpoint.
_ID = re.compile(r"(?<=/)(?:[0-9]+|(?=[^/]*[0-9])[\w-]{16,})(?![^/.])")
_DISCORD_RESOURCE = re.compile(r"/(?:channels|guilds|webhooks)/[0-9]{15,20}(?![^/])")
_URL = re.compile(r"(?:https?|wss?)://|/", re.IGNORECASE)


class Kind(IntEnum):
    """Where in a request a feature is."""

    METHOD = 0
    PATH_SEGMENT = 1
    QUERY_PARAMETER = 2
    HEADER = 3
    MODEL = 4
    PARAMETER = 5
    ROUTE = 6
    HOST = 7


class Features(NamedTuple):
    """A call's features, and three numbers for it as a whole.

    Calls with all the same features have one `signature`. They share a reported quota only within
    one `context`: a credential, a model and the like. `endpoint` leaves out the query and ids.
    """

    all: tuple[int, ...]
    signature: int
    context: int
    endpoint: int


def feature(kind: Kind, name: str | int, value: str) -> int:
    """Return the number of one feature."""
    label = name if isinstance(name, int) else crc32(_encoded(name))
    digest = blake2b(_encoded(f"{name} {value}"), digest_size=4).digest()
    return (kind * _NAMES + label % _NAMES) * VALUES + int.from_bytes(digest)


def features_of_url(
    url: str, method: str = "", context: str = "", others: Iterable[int] = ()
) -> Features:
    """Return those of a request. `others` are its features beyond the method and the URL."""
    try:
        _, host, path, query, _ = urlsplit(url[:_LONGEST_URL])
    except ValueError:
        host, path, query = "", url, ""
    host, segments = host.rpartition("@")[2].lower(), path.strip("/").split("/", _MOST_PARTS)
    pairs = [pair.partition("=") for pair in query.split("&", _MOST_PARTS) if pair]
    found = chain(
        [feature(Kind.METHOD, 0, method), feature(Kind.HOST, 0, host)],
        (feature(Kind.PATH_SEGMENT, at, segment) for at, segment in enumerate(segments, 1)),
        (feature(Kind.QUERY_PARAMETER, name, value) for name, _, value in pairs),
        others,
    )
    numbers = tuple(dict.fromkeys(islice(found, MOST_FEATURES)))
    resource = _DISCORD_RESOURCE.search(path)
    shared = f"{host} {resource and resource[0]} {context}"
    endpoint = number_for(f"{shared} {method} {_ID.sub('*', path).strip('/')}")
    return Features(numbers, number_for(str(sorted(numbers))), number_for(shared), endpoint)


def features_of_route(route: object) -> Features | None:
    """Return those of a user's value: a URL, or anything that can be a key."""
    if route is None or isinstance(route, Features):
        return route
    if type(route).__name__ == "URL" or (isinstance(route, str) and _URL.match(route)):
        return features_of_url(str(route))
    whole = number_for(digest_of(route, "route"))
    parts = route[:MOST_FEATURES] if isinstance(route, tuple) else (route,)
    numbers = (feature(Kind.ROUTE, at, digest_of(part).hex()) for at, part in enumerate(parts))
    return Features(tuple(numbers), whole, 0, whole)


def number_for(name: str | bytes) -> int:
    """Return a number that is the same in every process, exact in a double, and over 1."""
    data = _encoded(name) if isinstance(name, str) else name
    return int.from_bytes(blake2b(data, digest_size=6).digest()) + 2


def words_for(features: Iterable[int]) -> str:
    """Say which calls have these features, without showing a name or a value."""
    parts = []
    for kind, name in sorted(divmod(each // VALUES, _NAMES) for each in features):
        words = Kind(kind).name.lower().replace("_", " ")
        parts.append(f"{words} {name}" if kind == Kind.PATH_SEGMENT else words)
    return f"calls with a certain {' and '.join(dict.fromkeys(parts))}"


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
