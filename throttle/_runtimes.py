"""Sleeping and waking under threads, asyncio and trio: all that sync and async do not share.

The code that waits is written once, as coroutines. A thread's waiter blocks where a task's would
suspend, so for a thread `run_to_end` finishes such a coroutine in one step.
"""

from __future__ import annotations

import asyncio
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_THREAD_SLEEP = 1.0  # On Windows, Ctrl-C is noticed only between sleeps.


class Waiter(ABC):
    """One caller's means to sleep. `loop` is its event loop, or None for a thread."""

    __slots__ = ("loop", "woken")

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.woken = False

    def wake(self) -> None:
        """Say that what the caller waits for may have changed. Safe from any thread."""
        self.woken = True
        self.nudge()

    @abstractmethod
    def nudge(self) -> None:
        """End the current or the next sleep. Safe from any thread."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None:
        """Sleep until nudged, for at most `seconds`, which may be infinite."""

    def is_gone(self) -> bool:
        """Say whether the caller is known never to run again."""
        return False


class ThreadWaiter(Waiter):
    __slots__ = ("_nudges",)

    def __init__(self) -> None:
        super().__init__(None)
        self._nudges: SimpleQueue[None] = SimpleQueue()

    def nudge(self) -> None:
        if self._nudges.empty():
            self._nudges.put(None)

    async def sleep(self, seconds: float) -> None:
        try:
            self._nudges.get(timeout=min(seconds, _LONGEST_THREAD_SLEEP))
        except Empty:
            pass


class AsyncioWaiter(Waiter):
    __slots__ = ("_nudged", "_alarm")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.woken = self._nudged = False
        self._alarm: asyncio.Future[None] | None = None

    def nudge(self) -> None:
        self._nudged = True
        if asyncio._get_running_loop() is self.loop:
            self._ring()
            return
        try:
            self.loop.call_soon_threadsafe(self._ring)
        except RuntimeError:  # The loop is closed.
            pass

    async def sleep(self, seconds: float) -> None:
        if not seconds:
            await asyncio.sleep(0)
        elif not self._nudged:
            self._alarm = alarm = self.loop.create_future()
            timer = None if seconds == math.inf else self.loop.call_later(seconds, self._ring)
            try:
                await alarm
            finally:
                if timer:
                    timer.cancel()
        self._nudged = False

    def is_gone(self) -> bool:
        return bool(self.loop.is_closed())

    def _ring(self) -> None:
        if self._alarm is not None and not self._alarm.done():
            self._alarm.set_result(None)


class TrioWaiter(Waiter):
    __slots__ = ("_trio", "_alarm")

    def __init__(self, token: Any) -> None:
        super().__init__(token)
        self._trio = sys.modules["trio"]
        self._alarm = self._trio.Event()

    def nudge(self) -> None:
        try:
            self.loop.run_sync_soon(lambda: self._alarm.set())
        except self._trio.RunFinishedError:
            pass

    async def sleep(self, seconds: float) -> None:
        with self._trio.move_on_after(seconds):
            await self._alarm.wait()
        self._alarm = self._trio.Event()


def new_waiter(is_async: bool) -> Waiter:
    """Return a waiter for the calling task, or for the calling thread."""
    if not is_async:
        return ThreadWaiter()
    token = _from_trio("current_trio_token")
    return AsyncioWaiter(asyncio.get_running_loop()) if token is None else TrioWaiter(token)


def running_loop() -> object:
    """Return the event loop that runs in this thread, or None."""
    return _from_trio("current_trio_token") or asyncio._get_running_loop()


def running_task() -> object:
    """Return the task that is running in this thread, or None."""
    task = _from_trio("current_task")
    if task is None and (loop := asyncio._get_running_loop()) is not None:
        return asyncio.current_task(loop)
    return task


def _from_trio(function: str) -> object:
    # A program that has not imported trio is not running under it.
    try:
        return getattr(sys.modules["trio"].lowlevel, function)() if "trio" in sys.modules else None
    except (RuntimeError, AttributeError):
        return None


async def outcome_of(future: Future[T]) -> T:
    """Await another thread's work. Cancelling the caller leaves the work running."""
    waiter = new_waiter(is_async=True)
    future.add_done_callback(lambda _: waiter.nudge())
    while not future.done():
        await waiter.sleep(math.inf)
    return future.result()


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a thread's wait suspended")
