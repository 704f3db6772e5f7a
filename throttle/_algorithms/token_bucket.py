"""A bucket that refills continuously."""

from .meter import Meter, Quota

MAX_MARKS = 64


class TokenBucket(Meter):
    """The bucket lacked `owed` at `stamp`.

    `owed` is in tokens times the window, so a microsecond repays exactly `rate` and nothing
    drifts. The bucket is full again no later than the rule of its latest charge would fill it,
    so forgetting it then changes no answer under a slower rule.

    `marks` bound refunds. A mark (stamp, low) says that since a charge at `stamp` the bucket has
    never lacked less than `low` tokens. Had the charge been smaller by more than that, the bucket
    would have overflowed, so to give back more would give away other calls' tokens.
    """

    __slots__ = ("owed", "stamp", "marks")

    def __init__(self, quota: Quota, now: int) -> None:
        self.quota = quota
        self.owed = 0
        self.stamp = now
        self.marks: tuple[tuple[int, int], ...] = ()

    def take(self, quota: Quota, now: int, cost: int, force: bool = False) -> bool:
        before = self._owed_at(quota, now)
        owed = before + cost * quota.window
        if owed > quota.size * quota.window and not force:
            return False
        if self.marks:
            self._lower_marks(before // quota.window)
        self.owed = owed
        self.stamp = now
        self.quota = quota
        return True

    def wait(self, quota: Quota, now: int, need: int) -> int:
        excess = self._owed_at(quota, now) + (need - quota.size) * quota.window
        if excess <= 0:
            return 0
        return min(_divide_up(excess, quota.rate), self.expiry(now) - now)

    def used(self, quota: Quota, now: int) -> int:
        return _divide_up(self._owed_at(quota, now), quota.window)

    def expect_refund(self, now: int) -> None:
        marks = self.marks
        if marks and marks[-1][0] == now:
            marks = marks[:-1]
        if len(marks) >= MAX_MARKS:
            marks = marks[::2]  # A charge then falls under an earlier, lower mark, which is safe.
        self.marks = (*marks, (now, self.owed // self.quota.window))

    def refund(self, now: int, stamp: int, amount: int) -> None:
        own = max((low for at, low in self.marks if at <= stamp), default=0)
        amount = min(amount, own)
        self.marks = tuple(
            (at, low - amount if low >= own else min(low, own - amount)) for at, low in self.marks
        )
        self.owed = max(0, self.owed - amount * self.quota.window)

    def expiry(self, now: int) -> int:
        return self.stamp + _divide_up(self.owed, self.quota.rate)

    def rewind(self, now: int) -> None:
        self.stamp = min(self.stamp, now)
        self.marks = ()

    def _owed_at(self, quota: Quota, now: int) -> int:
        elapsed = now - self.stamp
        if quota is not self.quota and self.owed <= elapsed * self.quota.rate:
            return 0
        owed = self.owed - elapsed * quota.rate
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
