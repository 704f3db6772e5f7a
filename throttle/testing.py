"""Clocks for tests, on which a wait takes no real time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Any

from ._checks import SECOND, Duration, instant
from ._sandbox import sandboxed
from ._simulated import SimulatedClock

__all__ = ["FixedClock", "frozen_time"]


class FixedClock(SimulatedClock):
    """A clock for `clock=` that starts at `start` seconds. Only `advance` and waits move it."""

    def __init__(self, start: Duration = 0) -> None:
        super().__init__(instant(start, "start"))

    def advance(self, seconds: Duration) -> None:
        """Move the clock by `seconds`; backwards if negative."""
        self._move_by(instant(seconds, "seconds"))

    def __repr__(self) -> str:
        return f"FixedClock({self.now()})"


class _FrozenTime(SimulatedClock):
    """What `frozen_time` yields."""

    def __init__(self, freezer: Any) -> None:
        super().__init__(0)
        self._freezer = freezer

    @property
    def elapsed(self) -> float:
        """The seconds that ticks and waits have added since the block began."""
        return self._micros / SECOND

    def tick(self, seconds: Duration = 1) -> None:
        """Move time on by `seconds`."""
        self._move_by(instant(seconds, "seconds"))

    def _move_by(self, micros: int) -> None:
        with self._moving:
            self._freezer.tick(timedelta(microseconds=micros))
            self._micros += micros

    def __repr__(self) -> str:
        return f"<frozen time, {self.elapsed} s elapsed>"


@contextmanager
def frozen_time(start: str | date | None = None) -> Iterator[_FrozenTime]:
    """Freeze time at `start` (by default, now), and turn limiters' waits into instant moves.

    For the block, every limiter on a default clock starts empty and in memory; shared stores are
    not touched. Yields an object with `tick(seconds)` and `elapsed` (seconds).
    """
    try:
        from freezegun import freeze_time
    except ImportError as error:
        raise ImportError(
            "frozen_time needs the 'testing' extra: pip install freezegun", name="freezegun"
        ) from error
    # Unless its timer is left alone, pytest reports simulated time as tests' durations.
    with freeze_time(start, real_asyncio=True, ignore=["_pytest.timing"]) as freezer:
        clock = _FrozenTime(freezer)
        with sandboxed(clock):
            yield clock
