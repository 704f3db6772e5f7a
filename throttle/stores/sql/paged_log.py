"""A long sliding-window log, of which an operation loads only the pages it touches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Self

from ..._ledger.sliding_window import WIDTH

PAGE = 16 * WIDTH  # items


class PagedLog:
    """The list operations that SlidingWindow uses.

    Items have fixed positions, of which `start` is the first in use. Those from `tail_start` on
    are in `tail`, and page n has those from n * PAGE. `known` has items by position that are
    kept outside their page as well.
    """

    __slots__ = ("start", "tail_start", "tail", "changed", "known", "_pages", "_read")

    def __init__(
        self, start: int, tail_start: int, tail: list[int], read: Callable[[int], list[int]]
    ) -> None:
        self.start = start
        self.tail_start = tail_start
        self.tail = tail
        self.changed: dict[int, list[int]] = {}
        self.known: dict[int, int] = {}
        self._pages: dict[int, list[int]] = {}
        self._read = read

    def __len__(self) -> int:
        return self.tail_start + len(self.tail) - self.start

    def __getitem__(self, index: int) -> int:
        if index < 0:  # The latest entry is always in the tail.
            return self.tail[index]
        position = self.start + index
        if position >= self.tail_start:
            return self.tail[position - self.tail_start]
        if position in self.known:
            return self.known[position]
        return self._page(position // PAGE)[position % PAGE]

    def __setitem__(self, index: int, value: int) -> None:
        position = self.start + index
        self.known.pop(position, None)
        if position >= self.tail_start:
            self.tail[position - self.tail_start] = value
        else:
            page = self.changed[position // PAGE] = self._page(position // PAGE)
            page[position % PAGE] = value

    def __iadd__(self, items: Iterable[int]) -> Self:
        self.tail += items
        return self

    def __delitem__(self, prefix: slice) -> None:
        self.start += prefix.stop

    def spill(self) -> None:
        """Move whole pages out of the tail, leaving it the latest entry."""
        while len(self.tail) > PAGE:
            number = self.tail_start // PAGE
            self.changed[number] = self._pages[number] = self.tail[:PAGE]
            del self.tail[:PAGE]
            self.tail_start += PAGE

    def pages_in_use(self) -> range:
        """Return the numbers of the pages to keep."""
        return range(self.start // PAGE, self.tail_start // PAGE)

    def _page(self, number: int) -> list[int]:
        if number not in self._pages:
            self._pages[number] = self._read(number)
        return self._pages[number]
