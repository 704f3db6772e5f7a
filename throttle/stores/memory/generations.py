"""Entries by key, swept a little at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

R = TypeVar("R")

_BATCH = 128
_SHARDS = 61
_MOST_RECENT = 170_000  # A larger dict takes milliseconds to grow or to free.


class Generations(Generic[R]):
    """`recent` has the entries used since the latest pass began. The rest are idle, in shards.

    A pass empties `recent` and then each shard, and files what is still alive in new shards. So
    dicts, which never shrink, are replaced, and no sweep makes a large one grow and stall.
    """

    __slots__ = ("recent", "_emptying", "_idle", "_unswept")

    def __init__(self) -> None:
        self.recent: dict[Hashable, R] = {}
        self._emptying: dict[Hashable, R] = {}
        self._idle: dict[int, dict[Hashable, R]] = {}
        self._unswept: list[int] = []

    def __iter__(self) -> Iterator[tuple[Hashable, R]]:
        for entries in (self.recent, self._emptying, *self._idle.values()):
            yield from entries.items()

    def revive(self, key: Hashable) -> R | None:
        """Move an idle key's entry to `recent`, and return it."""
        entries = self._emptying if key in self._emptying else self._idle.get(hash(key) % _SHARDS)
        if not entries or key not in entries:
            return None
        entry = self.recent[key] = entries[key]
        del entries[key]
        return entry

    @property
    def is_sweeping(self) -> bool:
        return bool(self._emptying or self._unswept)

    @property
    def is_crowded(self) -> bool:
        return len(self.recent) > _MOST_RECENT

    def begin_pass(self, idle_too: bool) -> None:
        """Give `sweep` the recent entries to look at. The pass before must be over."""
        self._emptying, self.recent = self.recent, {}
        self._unswept = list(self._idle) if idle_too else []

    def sweep(self, what_is_left: Callable[[R, int], R | None], now: int) -> None:
        """Look at one batch."""
        for _ in range(_BATCH):
            if not self._emptying:
                self._emptying = self._idle.pop(self._unswept.pop(), {}) if self._unswept else {}
                if not self.is_sweeping:
                    return
                continue
            key, entry = self._emptying.popitem()
            left: R | None = entry  # in case the check is interrupted
            try:
                left = what_is_left(entry, now)
            finally:
                if left is not None:
                    self._idle.setdefault(hash(key) % _SHARDS, {})[key] = left
        if not self._emptying:
            self._emptying = {}
