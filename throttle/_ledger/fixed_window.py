"""A counter whose window opens at the first charge."""

from .._model.charges import Rate
from .meter import Meter


class FixedWindow(Meter):
    """`count` has been spent from `opened` on, in the window that ends at `closes`."""

    __slots__ = ("opened", "closes", "count")

    def __init__(self, rate: Rate, now: int) -> None:
        self.rate = rate
        self.opened = self.closes = now
        self.count = 0

    def open(self, now: int, closes: int) -> None:
        """Begin a window. One that follows a calendar is told when it closes."""
        self.opened, self.closes, self.count = now, closes, 0

    def take(self, rate: Rate, now: int, cost: int, force: bool = False) -> bool:
        if self.used(now) + cost > rate.size and not force:
            return False
        if now >= self.closes:
            self.open(now, now + rate.window)
        self.count += cost
        self.rate = rate
        return True

    def wait(self, rate: Rate, now: int, need: int) -> int:
        return 0 if self.used(now) + need <= rate.size else self.closes - now

    def used(self, now: int) -> int:
        return self.count if now < self.closes else 0

    def refund(self, now: int, stamp: int, amount: int) -> None:
        if stamp >= self.opened:
            self.count = max(0, self.count - amount)

    def expiry(self, now: int) -> int:
        return self.closes

    def step_back(self, now: int) -> None:
        if self.opened > now:
            self.opened, self.closes = now, now + self.closes - self.opened
