"""Cost that counts against a key's quotas but has not been charged yet."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ._algorithms import Quota


@dataclass(slots=True, eq=False, repr=False)
class Hold:
    """One call's cost by quota id, to be charged at `ends`, or sooner if it returns."""

    call_id: int
    since: int
    ends: int
    running: bool
    amounts: dict[str, int]


@dataclass(slots=True, eq=False, repr=False)
class Held:
    """What all holds have of one quota, and how much of it belongs to running calls."""

    quota: Quota
    total: int = 0
    running: int = 0


class Holds:
    """A key's holds in order of ending, with their sums kept up to date."""

    __slots__ = ("by_id", "by_quota", "_order")

    def __init__(self) -> None:
        self.by_id: dict[int, Hold] = {}
        self.by_quota: dict[str, Held] = {}
        self._order: list[tuple[int, int]] = []

    def __bool__(self) -> bool:
        return bool(self._order)

    def __iter__(self) -> Iterator[Hold]:
        return (self.by_id[call_id] for _, call_id in self._order)

    def add(self, hold: Hold, quotas: Iterable[Quota] = ()) -> None:
        """Start counting `hold`. `quotas` are the current numbers for its amounts."""
        for quota in quotas:
            self.by_quota.setdefault(quota.id, Held(quota)).quota = quota
        self.by_id[hold.call_id] = hold
        insort(self._order, (hold.ends, hold.call_id))
        self._count(hold, 1)

    def remove(self, hold: Hold) -> None:
        """Stop counting `hold`. To change one, remove it and add it again."""
        entry = (hold.ends, hold.call_id)
        at = bisect_left(self._order, entry)
        if self._order[at : at + 1] == [entry]:  # An interrupt may have left it half added.
            del self._order[at]
            self._count(hold, -1)
        del self.by_id[hold.call_id]

    def first_ended(self, now: int) -> Hold | None:
        """Return the earliest hold whose time is up."""
        if self._order and self._order[0][0] <= now:
            return self.by_id[self._order[0][1]]
        return None

    def last_end(self) -> int:
        """Return when the last hold ends. There must be one."""
        return self._order[-1][0]

    def _count(self, hold: Hold, sign: int) -> None:
        for quota_id, amount in hold.amounts.items():
            held = self.by_quota[quota_id]
            held.total += sign * amount
            if hold.running:
                held.running += sign * amount
