"""Limiting a block of code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from ._call import Call
from ._errors import ThrottleError
from ._events import Cost
from ._operations import Ending
from ._runtimes import outcome_of, run_to_end


class Permit:
    """One call's admission, for one `with` or `async with`. `RateLimiter.permit` makes it."""

    __slots__ = ("_make_call", "_call")

    def __init__(self, make_call: Callable[[], Call]) -> None:
        self._make_call = make_call
        self._call: Call | None = None

    def settle(self, actual_cost: Cost) -> None:
        """Correct the estimate: refund what was not used, or charge the overrun as debt.

        `actual_cost` is the call's whole cost so far, as an int (requests) or by unit.
        A unit that it leaves out keeps its estimate.
        """
        if self._call is None or not self._call.is_admitted:
            raise ThrottleError("this permit has not been granted: settle inside its with block")
        self._call.correct(self._call.changes_for(actual_cost))

    def __enter__(self) -> Self:
        call = self._begin()
        try:
            run_to_end(call.start(is_async=False))
        except BaseException:
            call.end(Ending.FAILED)
            raise
        return self

    async def __aenter__(self) -> Self:
        call = self._begin()
        try:
            await call.start(is_async=True)
        except BaseException:
            call.end(Ending.FAILED)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        assert self._call is not None
        try:
            self._call.end(Ending.RETURNED if kind is None else Ending.FAILED)
        except KeyboardInterrupt:
            self._call.end(Ending.FAILED)
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        assert self._call is not None
        work = self._call.end(Ending.RETURNED if kind is None else Ending.FAILED)
        if work and (kind is None or issubclass(kind, Exception)):
            await outcome_of(work)

    def _begin(self) -> Call:
        if self._call is not None:
            raise ThrottleError("this permit has been used: call limiter.permit() for each block")
        self._call = self._make_call()
        return self._call

    def __repr__(self) -> str:
        granted = self._call is not None and self._call.is_admitted
        return f"<Permit {'granted' if granted else 'not granted'}>"
