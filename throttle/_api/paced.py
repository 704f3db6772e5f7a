"""`RateLimiter.each`: the items of an iterable, at the limiter's pace."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Hashable, Iterable, Iterator
from typing import Generic, Self, TypeVar

from .._engine.call import Call
from .._engine.config import NO_END
from .._engine.core import Core
from .._engine.level import levels_of
from .._model.checks import Cost, check_callback
from .._system.sleepers import run_to_end

T = TypeVar("T")

_WAITING = NO_END._replace(mode="block")


class Paced(Generic[T]):
    """An iterator, sync and async. It waits once it has an item, so its end costs nothing."""

    def __init__(
        self,
        core: Core,
        items: Iterable[T] | AsyncIterable[T],
        key: Hashable,
        cost: Cost | Callable[[T], Cost],
    ) -> None:
        core.check_key(key)
        if callable(cost):
            check_callback(cost, "cost")
        else:
            core.check_cost(cost)
        if not isinstance(items, (Iterable, AsyncIterable)):
            raise TypeError(f"items is a {type(items).__name__}: use an iterable, sync or async")
        self._core = core
        self._items = items
        self._key = key
        self._cost = cost
        self._source: Iterator[T] | AsyncIterator[T] | None = None
        self._next: list[T] = []  # It is kept, if the wait for it is cut short.

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        source = self._open(is_async=False)
        if not isinstance(source, Iterator):
            raise TypeError("these items are async: use async for")
        self._next = self._next or [next(source)]
        return run_to_end(self._admit(is_async=False))

    async def __anext__(self) -> T:
        source = self._open(is_async=True)
        if not self._next:
            try:
                item = await anext(source) if isinstance(source, AsyncIterator) else next(source)
            except StopIteration:
                raise StopAsyncIteration from None
            self._next = [item]
        return await self._admit(is_async=True)

    def _open(self, is_async: bool) -> Iterator[T] | AsyncIterator[T]:
        if self._source is None:
            items = self._items
            if isinstance(items, AsyncIterable) and (is_async or not isinstance(items, Iterable)):
                self._source = aiter(items)
            else:
                self._source = iter(items)
        return self._source

    async def _admit(self, is_async: bool) -> T:
        cost = self._cost(self._next[0]) if callable(self._cost) else self._cost
        with Call(levels_of(self._core, self._key, cost, None), cost, 0, _WAITING) as call:
            call.is_async = is_async
            await call.acquire()
        return self._next.pop()
