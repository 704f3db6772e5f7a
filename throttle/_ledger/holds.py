"""Cost that counts against a key's rates but has not been charged yet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .._model.charges import Rate
from .._model.timers import Timer, Timers


@dataclass(slots=True, eq=False)
class Held:
    """What all holds have of one rate, and how much of that belongs to running calls."""

    rate: Rate
    total: int = 0
    running: int = 0


class Holds:
    """A key's holds, with their sums kept up to date.

    A hold is a timer about (whether its call is running, its amounts by rate id).
    """

    __slots__ = ("timers", "by_rate")

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.by_rate: dict[str, Held] = {}

    def add(self, hold: Timer, rates: Iterable[Rate]) -> None:
        """Start counting a hold. `rates` include those of its amounts."""
        by_rate, (is_running, amounts) = self.by_rate, hold.about
        self.timers.add(hold)
        for rate in rates:
            held = by_rate.get(rate.id) or by_rate.setdefault(rate.id, Held(rate))
            held.rate, amount = rate, amounts.get(rate.id, 0)
            held.total += amount
            if is_running:
                held.running += amount

    def pop(self, call_id: int) -> Timer | None:
        """Stop counting a call's hold, and return it."""
        hold = self.timers.pop(call_id)
        if not self.timers.count:  # This also mends sums that an interrupt left wrong.
            for held in self.by_rate.values():
                held.total = held.running = 0
        elif hold:
            is_running, amounts = hold.about
            for rate_id, amount in amounts.items():
                self.by_rate[rate_id].total -= amount
                self.by_rate[rate_id].running -= amount if is_running else 0
        return hold

    def pop_ended(self, now: int) -> Timer | None:
        """Stop counting the earliest hold, if its time is up, and return it."""
        first = self.timers.first_ended(now)
        return first and self.pop(first.id)
