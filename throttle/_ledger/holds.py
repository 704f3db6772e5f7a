"""Cost that counts against a key's rates but has not been charged yet."""

from __future__ import annotations

from .._model.charges import Rate
from .timers import Timer, Timers


class Held:
    """What all holds have of one rate, and how much of that belongs to running calls."""

    __slots__ = ("rate", "total", "running")

    def __init__(self, rate: Rate, total: int = 0, running: int = 0) -> None:
        self.rate = rate
        self.total = total
        self.running = running


class Holds:
    """A key's holds, with their sums kept up to date.

    A hold is a timer about (whether its call is running, its amounts by rate id).
    """

    __slots__ = ("timers", "by_rate")

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.by_rate: dict[str, Held] = {}

    def track(self, rate: Rate) -> None:
        """Note the current numbers of a rate that is about to be held."""
        if rate.id in self.by_rate:
            self.by_rate[rate.id].rate = rate
        else:
            self.by_rate[rate.id] = Held(rate)

    def add(self, hold: Timer) -> None:
        """Start counting a hold."""
        self.timers.add(hold)
        self._count(hold, 1)

    def pop(self, call_id: int) -> Timer | None:
        """Stop counting a call's hold, and return it."""
        return self._count(self.timers.pop(call_id), -1)

    def pop_ended(self, now: int) -> Timer | None:
        """Stop counting the earliest hold, if its time is up, and return it."""
        return self._count(self.timers.pop_ended(now), -1)

    def _count(self, hold: Timer | None, sign: int) -> Timer | None:
        if hold is not None:
            is_running, amounts = hold[3]
            for rate_id in amounts:
                held = self.by_rate[rate_id]
                held.total += sign * amounts[rate_id]
                if is_running:
                    held.running += sign * amounts[rate_id]
        return hold
