"""An exact log of charges."""

from bisect import bisect_right

from .meter import Meter, Quota


class SlidingWindow(Meter):
    """`log` is flat pairs of (stamp, running total), one pair a charge whatever its cost.

    Pairs before index `head` have expired, and add up to `base`. So what counts is
    `total - base`, and a wait is a search of the totals, not a walk.

    SQLite passes a paged stand-in for the list: keep to the operations used here.
    """

    __slots__ = ("log", "head", "base", "total")

    def __init__(self, quota: Quota, now: int) -> None:
        self.quota = quota
        self.log: list[int] = []
        self.head = self.base = self.total = 0

    def take(self, quota: Quota, now: int, cost: int, force: bool = False) -> bool:
        total = self.total + cost
        # Expired pairs are looked for only when their room is needed.
        if total - self.base > quota.size and not force:
            if self.log[self.head] + quota.window > now:
                return False
            self.trim(now)
            if total - self.base > quota.size:
                return False
        self.log += (now, total)  # in one step, so that an interrupt cannot split the pair
        self.total = total
        self.quota = quota
        return True

    def wait(self, quota: Quota, now: int, need: int) -> int:
        used = self.used(quota, now)
        excess = used + need - quota.size
        if excess <= 0:
            return 0
        log, first, target = self.log, self.head + 1, self.base + excess
        # The guess is the answer when costs are even, and otherwise a place to search from.
        at = first + (excess * ((len(log) - self.head) // 2) - 1) // used * 2
        if at > first and log[at - 2] >= target:
            at = first
        if log[at] < target:
            at = self._first_above(target - 1, at)
        return log[at - 1] + quota.window - now

    def used(self, quota: Quota, now: int) -> int:
        self.trim(now)
        return self.total - self.base

    def refund(self, now: int, stamp: int, amount: int) -> None:
        self.trim(now)
        log = self.log
        start = self._first_above(stamp - 1, self.head)
        end = self._first_above(stamp, start)
        if start == end:
            return
        before = log[start - 1] if start > self.head else self.base
        kept = max(before, log[end - 1] - amount)
        amount = log[end - 1] - kept
        for at in range(start + 1, len(log), 2):
            log[at] = min(log[at], kept) if at < end else log[at] - amount
        self.total -= amount

    def expiry(self, now: int) -> int:
        return self.log[-2] + self.quota.window if self.total > self.base else now

    def rewind(self, now: int) -> None:
        future = self._first_above(now, self.head)
        if future < len(self.log):
            del self.log[future:]
            self.log += (now, self.total)

    def trim(self, now: int) -> None:
        log, head, cutoff = self.log, self.head, now - self.quota.window
        if head == len(log) or log[head] > cutoff:
            return
        head = self._first_above(cutoff, head + 2)
        spent = 2 * head >= len(log)  # Waiting for half keeps the cost of deleting amortised O(1).
        self.base = log[head - 1]
        self.head = 0 if spent else head
        if spent:
            del log[:head]

    def scratch(self, now: int) -> Meter:
        # Everything logged so far expires no later than any new charge.
        return SlidingWindow(self.quota, now)

    def _first_above(self, value: int, low: int) -> int:
        """Search every second item from index `low`, in time logarithmic in the distance."""
        log, length = self.log, len(self.log)
        high, step = low, 2
        while high < length and log[high] <= value:
            low, high, step = high + 2, high + step, step * 2
        if low == high:
            return low
        return low + 2 * bisect_right(range(low, min(high, length), 2), value, key=log.__getitem__)
