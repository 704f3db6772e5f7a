"""Time that a wait moves, instead of sleeping through it."""

import math
import threading
from bisect import bisect_left, insort
from itertools import count

from ._checks import SECOND
from ._runtimes import Waiter

# How many turns of its loop a task lets go by without news, before it takes the loop to be idle.
_QUIET_TURNS = 16


class SimulatedClock:
    """The base of FixedClock and of frozen_time's clock. Its private names serve the package."""

    def __init__(self, micros: int) -> None:
        self._micros = micros
        self._news = 0
        self._moving = threading.RLock()
        self._tickets = count()
        self._sleepers: dict[object, list[tuple[int, int, Waiter]]] = {}  # by event loop

    def now(self) -> float:
        """Return the time in seconds."""
        return self._micros / SECOND

    def _read_micros(self) -> int:
        return self._micros

    def _move_by(self, micros: int) -> None:
        with self._moving:
            self._micros += micros

    def _stir(self) -> None:
        """Note that a waiter has just run, so that others may be about to."""
        self._news += 1

    async def _sleep_until(self, deadline: int, waiter: Waiter) -> None:
        """Move to `deadline`, after the waits in the same loop that end sooner, unless woken."""
        if waiter.loop is None:
            self._reach(deadline)
            return
        sleepers = self._sleepers.setdefault(waiter.loop, [])
        sleeper = (deadline, next(self._tickets), waiter)
        insort(sleepers, sleeper)
        try:
            quiet, news = 0, self._news
            while self._micros < deadline and not waiter.woken:
                if sleepers[0] is not sleeper:
                    await waiter.sleep(math.inf)
                elif quiet < _QUIET_TURNS:
                    await waiter.sleep(0)
                else:
                    self._reach(deadline)
                quiet, news = quiet + 1 if news == self._news else 0, self._news
        finally:
            del sleepers[bisect_left(sleepers, sleeper)]
            if sleepers:
                sleepers[0][2].nudge()
            else:
                del self._sleepers[waiter.loop]

    def _reach(self, deadline: int) -> None:
        with self._moving:
            self._move_by(max(0, deadline - self._micros))
