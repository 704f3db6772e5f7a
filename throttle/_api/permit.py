"""Limiting a block of code."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from .._engine.call import Call
from .._engine.callers import is_entering
from .._model.checks import Cost
from .._model.errors import ThrottleError
from .._system.sleepers import run_to_end, running_task


class _GuardedExit:
    """An `__exit__` that a signal cannot skip.

    A handler's exception can strike before a function's first line. But `with` keeps what it
    looked up for `__exit__` until the block is left, so its release is the cue to end the call.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, permit: Permit | None, owner: type) -> Callable[..., None]:
        if permit is None:
            return self._function
        leave = partial(self._function, permit)
        if permit._call is None:
            calls = permit._guarded = []
            calls.append(weakref.ref(leave, lambda _: [call.cancel() for call in calls[1:]]))
        return leave


class Permit:
    """One call's admission, for one `with` or `async with`. `RateLimiter.permit` makes it."""

    __slots__ = ("_new_call", "_call", "_guarded", "_is_granted")

    def __init__(self, new_call: Callable[[], Call]) -> None:
        self._new_call = new_call
        self._call: Call | None = None
        self._is_granted = False
        self._guarded: list[Any] = []  # a weak reference to the block's exit, and then the call

    @property
    def key(self) -> Any:
        """The key that the block is counted under: in a pool, the member to use."""
        return self._granted("read its key").key

    def settle(self, actual_cost: Cost) -> None:
        """Correct the estimate: refund what was not used, or charge the overrun as debt.

        `actual_cost` is the call's whole cost so far, as an int (requests) or by unit.
        A unit that it leaves out keeps its estimate.
        """
        self._granted("settle").settle(actual_cost)

    def observe(self, outcome: object) -> None:
        """Have a learning limiter read a response or an exception, as the decorator would."""
        call = self._granted("observe")
        if not any(level.policy.learning or level.core.pool for level in call.levels):
            raise ThrottleError("this limiter does not learn: give it learn=True, or drop observe")
        call.observe(outcome)

    def __enter__(self) -> Self:
        with self._begin() as call:
            run_to_end(call.acquire())
            call.bind_to(sys._getframe())
            self._is_granted = True
        return self

    async def __aenter__(self) -> Self:
        with self._begin() as call:
            call.is_async = True
            await call.acquire()
            call.bind_to(sys._getframe())
            self._is_granted = True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        with self._granted("leave") as call:
            run_to_end(call.finish_block(kind, error))
        self._guarded.clear()

    if not TYPE_CHECKING:
        __exit__ = _GuardedExit(__exit__)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: object
    ) -> None:
        with self._granted("leave") as call:
            await call.finish_block(kind, error)

    def __repr__(self) -> str:
        granted = self._call is not None and self._is_granted
        return f"<Permit {'granted' if granted else 'not granted'}>"

    def _begin(self) -> Call:
        if self._call is not None:
            raise ThrottleError("this permit has been used: call limiter.permit() for each block")
        self._call = self._new_call()
        if self._guarded and self._guarded[0]():
            self._guarded.append(self._call)
        return self._call

    def _granted(self, verb: str) -> Call:
        if self._call is None or not self._is_granted:
            raise ThrottleError(f"this permit has not been granted: {verb} inside its with block")
        return self._call


class OpenBlocks:
    """The permits of `with limiter:` blocks, which are told nothing when they end."""

    def __init__(self) -> None:
        self._by_frame: dict[FrameType, list[tuple[object, Permit]]] = {}

    def note(self, permit: Permit, frame: FrameType) -> Permit:
        """Keep the permit of a block that `frame` has entered, and return it."""
        self._by_frame.setdefault(frame, []).append((_caller(), permit))
        return permit

    def take(self, frame: FrameType) -> Permit:
        """Return the permit of the block that `frame` is leaving."""
        by_frame = self._by_frame
        if frame not in by_frame:  # An ExitStack, or a wrapper, enters and leaves in two frames.
            frame = self._likeliest_frame()
        _, permit = by_frame[frame].pop()
        if not by_frame[frame]:
            del by_frame[frame]
        return permit

    def _likeliest_frame(self) -> FrameType:
        """Return the latest that entered for another, in this thread or task if any did."""
        blocks = [(frame, each[-1:]) for frame, each in self._by_frame.copy().items()]
        own = [frame for frame, last in blocks for caller, _ in last if caller == _caller()]
        frames = own or [frame for frame, _ in blocks]
        if not frames:
            raise ThrottleError("this limiter was not entered: use it in a with statement")
        return ([each for each in frames if is_entering(each)] or frames)[-1]


def _caller() -> object:
    return running_task() or threading.get_ident()
