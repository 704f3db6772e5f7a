"""Reading time, as whole microseconds."""

import time
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Protocol, TypeVar

from ._checks import SECOND, instant
from ._errors import LimiterRuleInvalidError
from ._simulated import SimulatedClock

T = TypeVar("T")


class Clock(Protocol):
    """A source of time. Wherever one is taken, a function such as `time.time` does too."""

    def now(self) -> float:
        """Return the time in seconds, from any fixed origin."""


ClockLike = Clock | Callable[[], float]


def reader_of(clock: ClockLike) -> Callable[[], int]:
    """Return a function that reads `clock` in microseconds."""
    if isinstance(clock, SimulatedClock):
        return clock._read_micros
    read = getattr(clock, "now", clock)
    if not callable(read) or isinstance(clock, type):
        raise LimiterRuleInvalidError(
            f"clock is {clock!r}: use an object with now(), or a function, that returns seconds"
        )
    return lambda: instant(_read_from_depth(read), "the clock's time")


def wall_micros() -> int:
    """Read the time of day."""
    # Rounded, because freezegun derives time_ns from a float.
    return (_read_from_depth(time.time_ns) + 500) // 1000


def _monotonic_micros() -> int:
    return _read_from_depth(time.monotonic_ns) // 1000


def real_seconds(_read: Callable[[], float] = time.monotonic) -> float:
    """Read a clock that runs on under freezegun, which does not patch default arguments."""
    return _read()


def is_frozen() -> bool:
    """Say whether something has patched the default clock."""
    return type(time.monotonic_ns) is not BuiltinFunctionType


def _read_from_depth(read: Callable[[], T], frames: int = 4) -> T:
    # freezegun gives real time if one of the five nearest frames is from a module whose name
    # starts like one it ignores ("gi", "queue", "threading"). So all five must be ours.
    return _read_from_depth(read, frames - 1) if frames else read()


class Timeline:
    """A clock with its backward steps taken out. The owner's lock guards it.

    `native` is the real `time.monotonic_ns` for as long as nothing else has been read. That never
    steps back, so while it is not patched it can be read with no bookkeeping.
    """

    __slots__ = ("native", "_read", "_offset", "_latest")

    def __init__(self, clock: ClockLike | None) -> None:
        self.native = time.monotonic_ns if clock is None and not is_frozen() else None
        self._read = _monotonic_micros if clock is None else reader_of(clock)
        self._offset = 0
        self._latest = -(SECOND**4)

    def now(self) -> int:
        """Read the clock once, in microseconds."""
        if native := self.native:
            if native is time.monotonic_ns:
                return native() // 1000
            self._latest, self.native = native() // 1000, None
        now = self._read() + self._offset
        if now < self._latest:
            self._offset += self._latest - now
            return self._latest
        self._latest = now
        return now
