"""A counter whose window opens at the first charge."""

from .meter import Meter, Quota


class FixedWindow(Meter):
    """`count` has been spent in the window that ends at `closes`."""

    __slots__ = ("closes", "count")

    def __init__(self, quota: Quota, now: int) -> None:
        self.quota = quota
        self.closes = now
        self.count = 0

    def take(self, quota: Quota, now: int, cost: int, force: bool = False) -> bool:
        count = self.used(quota, now) + cost
        if count > quota.size and not force:
            return False
        if now >= self.closes:
            self.closes = now + quota.window
        self.count = count
        self.quota = quota
        return True

    def wait(self, quota: Quota, now: int, need: int) -> int:
        return 0 if self.used(quota, now) + need <= quota.size else self.closes - now

    def used(self, quota: Quota, now: int) -> int:
        return self.count if now < self.closes else 0

    def refund(self, now: int, stamp: int, amount: int) -> None:
        if stamp >= self.closes - self.quota.window:
            self.count = max(0, self.count - amount)

    def expiry(self, now: int) -> int:
        return self.closes

    def rewind(self, now: int) -> None:
        self.closes = min(self.closes, now + self.quota.window)
