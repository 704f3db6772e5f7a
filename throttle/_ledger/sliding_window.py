"""An exact log of charges."""

from bisect import bisect_right
from collections.abc import Callable

from .._model.charges import Rate
from .meter import Meter

WIDTH = 3  # numbers in an entry
SLICES = 64  # of a span, so that a long log is quickly summed up, and at most 2% late


class SlidingWindow(Meter):
    """`log` is flat entries of (stamp, running total, lift), one a charge whatever its cost.

    Entries before index `head` have expired, and add up to `base`. So what counts is
    `total - base`, and a wait is a search of the totals, not a walk.

    A refund leaves later entries alone, and lifts the earlier totals and the base instead. The
    lifts form a Fenwick tree over the entries' numbers, which count from 1 and include the
    `dropped` ones. No entry after number `lifted` has a lift.

    SQL stores pass a paged stand-in for the list: keep to the operations used here.
    """

    __slots__ = ("log", "head", "base", "total", "dropped", "lifted")

    def __init__(self, rate: Rate, now: int) -> None:
        self.rate = rate
        self.log: list[int] = []
        self.head = self.base = self.total = self.dropped = self.lifted = 0

    def take(self, rate: Rate, now: int, cost: int, force: bool = False) -> bool:
        total = self.total + cost
        # Expired entries are looked for only when their room is needed.
        if total - self.base > rate.size and not force:
            has_expired_entries = self.log[self.head] + rate.window <= now
            if not has_expired_entries or self.used(now) + cost > rate.size:
                return False
        if force and self.total > self.base and self.log[-WIDTH] == now:
            self.log[len(self.log) - 2] = total  # A batch's charges share one entry.
        else:
            self.log += (now, total, 0)  # in one step, so that an interrupt cannot split the entry
        self.total = total
        self.rate = rate
        return True

    def wait(self, rate: Rate, now: int, need: int) -> int:
        if self.total - self.base + need <= rate.size:
            return 0
        used = self.used(now)
        excess = used + need - rate.size
        if excess <= 0:
            return 0
        head, target = self.head, self.base + excess
        # The guess is the answer when costs are even, and otherwise a place to search from.
        at = head + (excess * ((len(self.log) - head) // WIDTH) - 1) // used * WIDTH
        if at > head and self._total_at(at - WIDTH) >= target:
            at = head
        if self._total_at(at) < target:
            at = self._first_above(target - 1, at, self._total_at)
        return self.log[at] + rate.window - now

    def used(self, now: int) -> int:
        log, head, cutoff = self.log, self.head, now - self.rate.window
        if head < len(log) and log[head] <= cutoff:
            head = self._first_above(cutoff, head + WIDTH, log.__getitem__)
            base = self._total_at(head - WIDTH)
            if 2 * head >= len(log):  # Waiting for half keeps the cost of deleting amortised O(1).
                del log[:head]
                self.dropped, head = self.dropped + head // WIDTH, 0
            self.base, self.head = base, head
        return self.total - self.base

    def refund(self, now: int, stamp: int, amount: int) -> None:
        self.used(now)
        log = self.log
        at = self._first_above(stamp - 1, self.head, log.__getitem__)
        while amount:  # Several charges may share the stamp.
            before = self._total_at(at - WIDTH) if at > self.head else self.base
            at = self._first_above(before, at, self._total_at)
            if at == len(log) or log[at] != stamp:
                return
            part = min(amount, self._total_at(at) - before)
            number = self.dropped + at // WIDTH  # of the entry before
            self.lifted = max(self.lifted, number)
            while (index := (number - self.dropped - 1) * WIDTH) >= self.head:
                log[index + 2] += part
                number &= number - 1
            self.base += part
            amount -= part

    def expiry(self, now: int) -> int:
        return self.log[-WIDTH] + self.rate.window if self.used(now) else now

    def step_back(self, now: int) -> None:
        for at in range(self._first_above(now, self.head, self.log.__getitem__), len(self.log), 3):
            self.log[at] = now

    def recent(self, now: int, span: int) -> list[tuple[int, int]]:
        self.used(now)
        log, found = self.log, []
        at = self._first_above(now - span, self.head, log.__getitem__)
        before = self._total_at(at - WIDTH) if at > self.head else self.base
        while at < len(log):
            at = self._first_above(log[at] + span // SLICES, at, log.__getitem__)
            total = self._total_at(at - WIDTH)
            found.append((log[at - WIDTH], total - before))
            before = total
        return found

    def scratch(self, now: int) -> Meter:
        # Everything logged so far expires no later than any new charge.
        return SlidingWindow(self.rate, now)

    def _total_at(self, index: int) -> int:
        total, number = self.log[index + 1], self.dropped + index // WIDTH + 1
        while number <= self.lifted:
            total += self.log[(number - self.dropped) * WIDTH - 1]
            number += number & -number
        return total

    def _first_above(self, value: int, low: int, read: Callable[[int], int]) -> int:
        """Search the entries from index `low`, in time logarithmic in the distance."""
        length, high, step = len(self.log), low, WIDTH
        while high < length and read(high) <= value:
            low, high, step = high + WIDTH, high + step, step * 2
        if low == high:
            return low
        return low + WIDTH * bisect_right(range(low, min(high, length), WIDTH), value, key=read)
