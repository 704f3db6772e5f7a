"""Limiting a block of code."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from .._engine.call import Call
from .._engine.config import CallOptions
from .._engine.level import Level
from .._model.checks import Cost
from .._model.errors import ThrottleError
from .._system.sleepers import run_to_end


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

    __slots__ = ("_request", "_call", "_guarded", "_is_granted")

    def __init__(
        self, levels: list[Level], cost: Cost, priority: int, options: CallOptions
    ) -> None:
        self._request = (levels, cost, priority, options)
        self._call: Call | None = None
        self._is_granted = False
        self._guarded: list[Any] = []  # a weak reference to the block's exit, and then the call

    def settle(self, actual_cost: Cost) -> None:
        """Correct the estimate: refund what was not used, or charge the overrun as debt.

        `actual_cost` is the call's whole cost so far, as an int (requests) or by unit.
        A unit that it leaves out keeps its estimate.
        """
        self._granted("settle").settle(actual_cost)

    def observe(self, outcome: object) -> None:
        """Have a learning limiter read a response or an exception, as the decorator would."""
        call = self._granted("observe")
        if not any(level.policy.learning for level in call.levels):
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
        for level in self._request[0]:
            level.follow_backend()
        self._call = Call(*self._request)
        if self._guarded and self._guarded[0]():
            self._guarded.append(self._call)
        return self._call

    def _granted(self, verb: str) -> Call:
        if self._call is None or not self._is_granted:
            raise ThrottleError(f"this permit has not been granted: {verb} inside its with block")
        return self._call
