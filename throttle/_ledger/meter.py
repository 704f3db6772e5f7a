"""What every algorithm provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from copy import copy

from .._model.charges import Rate


class Meter(ABC):
    """One key's usage of one rate. `now` never decreases, except through `step_back`."""

    __slots__ = ("rate",)

    def __init__(self, rate: Rate, now: int) -> None:
        self.rate = rate  # as of the latest charge

    @abstractmethod
    def take(self, rate: Rate, now: int, cost: int, force: bool = False) -> bool:
        """Charge a positive `cost` if it fits, or regardless with `force`."""

    @abstractmethod
    def wait(self, rate: Rate, now: int, need: int) -> int:
        """Return the time until `need`, at most `rate.size`, fits."""

    @abstractmethod
    def used(self, now: int) -> int:
        """Return what counts now, rounded up."""

    @abstractmethod
    def refund(self, now: int, stamp: int, amount: int) -> None:
        """Give back up to `amount` of a charge made at `stamp`, as far as it still counts."""

    @abstractmethod
    def expiry(self, now: int) -> int:
        """Return the time from which nothing counts, and free the memory of what does not now."""

    @abstractmethod
    def step_back(self, now: int) -> None:
        """Move charges that lie after `now` back to `now`."""

    def recent(self, now: int, span: int) -> list[tuple[int, int]]:
        """Return when and how much was charged in the last `span`. If in doubt, it is later."""
        return [(now, self.used(now))]

    def expect_refund(self, now: int) -> None:  # noqa: B027
        """Note that the charge just made may be refunded."""

    def under(self, rate: Rate, now: int, age: int) -> Meter:
        """Return this meter, or a copy if `rate`, in force for `age`, makes it go another way."""
        return self

    def scratch(self, now: int) -> Meter:
        """Return a meter to try charges on, to learn when the last of them will have drained."""
        return copy(self)
