"""Making a call's files ready to be sent again."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import islice
from typing import Any

_PLAIN = frozenset((str, bytes, int, float, bool, type(None)))
_DEPTH = 3  # as in files={"name": ("a.txt", file)}
_MOST_ITEMS = 1000  # of one list or dict


def rewinder(values: Iterable[object]) -> Callable[[], bool]:
    """Note where the files among `values` stand. Return a function that puts them back there.

    That says whether it could, which it cannot if there is a pipe, a generator or the like.
    """
    starts = [(stream, _position_of(stream)) for stream in _streams_in(values, _DEPTH)]

    def rewind() -> bool:
        if any(start is None for _, start in starts):
            return False
        try:
            for stream, start in starts:
                stream.seek(start)
        except (AttributeError, OSError, ValueError):
            return False
        return True

    return rewind


def _streams_in(values: Iterable[object], depth: int) -> Iterator[Any]:
    for value in values:
        kind = type(value)  # The instance may be a proxy, or a client that has every attribute.
        if kind in _PLAIN:
            continue
        if isinstance(value, (dict, list, tuple)):
            items = value.values() if isinstance(value, dict) else value
            yield from _streams_in(islice(items, _MOST_ITEMS), depth - 1) if depth else ()
        elif issubclass(kind, (Iterator, AsyncIterator)) or _is_file(value):
            yield value


def _is_file(value: object) -> bool:
    # An API client's own `read` method does not make it one.
    kind = type(value)
    return (hasattr(kind, "read") and hasattr(kind, "seek")) or (
        kind.__module__ == "tempfile" and hasattr(value, "read")
    )


def _position_of(stream: Any) -> int | None:
    try:
        position = stream.tell()
    except (AttributeError, OSError, ValueError):
        return None
    if not isinstance(position, int):  # An async file's, which cannot be awaited here.
        getattr(position, "close", int)()
        return None
    return position
