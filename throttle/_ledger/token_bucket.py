"""A bucket that refills continuously."""

from copy import copy

from .._model.charges import Rate
from .meter import Meter

MAX_MARKS = 64


class TokenBucket(Meter):
    """The bucket lacked `owed` at `stamp`.

    `owed` is in tokens times the window, so a microsecond repays exactly `count` and nothing
    drifts. It refills at the rate of the latest call that asked for it.

    `marks` bound refunds. A mark (stamp, low) says that since a charge at `stamp` the bucket has
    never lacked less than `low` tokens. Had the charge been smaller by more than that, the bucket
    would have overflowed, so to give back more would give away other calls' tokens.
    """

    __slots__ = ("owed", "stamp", "marks")

    def __init__(self, rate: Rate, now: int) -> None:
        self.rate = rate
        self.owed = 0
        self.stamp = now
        self.marks: tuple[tuple[int, int], ...] = ()

    def take(self, rate: Rate, now: int, cost: int, force: bool = False) -> bool:
        before = self._owed_at(now)
        owed = before + cost * rate.window
        if owed > rate.size * rate.window and not force:
            return False
        if self.marks:
            self._lower_marks(before // rate.window)
        self.owed = owed
        self.stamp = now
        self.rate = rate
        return True

    def wait(self, rate: Rate, now: int, need: int) -> int:
        excess = self._owed_at(now) + (need - rate.size) * rate.window
        if excess <= 0:
            return 0
        return _divide_up(excess, self.rate.count)

    def used(self, now: int) -> int:
        return _divide_up(self._owed_at(now), self.rate.window)

    def recent(self, now: int, span: int) -> list[tuple[int, int]]:
        return [(self.stamp, self.used(now))] if self.stamp > now - span else []

    def under(self, rate: Rate, now: int, age: int) -> Meter:
        if rate.count == self.rate.count:
            return self
        # The old rate holds until the change, which is now unless known to be earlier.
        changed = copy(self)
        changed.take(rate, now - age if now - age >= self.stamp else now, 0, force=True)
        return changed

    def expect_refund(self, now: int) -> None:
        marks = self.marks
        if marks and marks[-1][0] == now:
            marks = marks[:-1]
        if len(marks) >= MAX_MARKS:
            marks = marks[::2]  # A charge then falls under an earlier, lower mark, which is safe.
        self.marks = (*marks, (now, self.owed // self.rate.window))

    def refund(self, now: int, stamp: int, amount: int) -> None:
        own = max((low for at, low in self.marks if at <= stamp), default=0)
        amount = min(amount, own)
        self.marks = tuple(
            (at, low - amount if low >= own else min(low, own - amount)) for at, low in self.marks
        )
        self.owed = max(0, self.owed - amount * self.rate.window)

    def expiry(self, now: int) -> int:
        return self.stamp + _divide_up(self.owed, self.rate.count)

    def step_back(self, now: int) -> None:
        self.stamp = min(self.stamp, now)
        self.marks = ()

    def _owed_at(self, now: int) -> int:
        owed = self.owed - (now - self.stamp) * self.rate.count
        return owed if owed > 0 else 0

    def _lower_marks(self, lacking: int) -> None:
        kept = len(self.marks)
        while kept and self.marks[kept - 1][1] >= lacking:
            kept -= 1
        if kept < len(self.marks):
            merged = ((self.marks[kept][0], lacking),) if lacking else ()
            self.marks = self.marks[:kept] + merged


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
