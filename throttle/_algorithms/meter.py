"""What every algorithm provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass


@dataclass(slots=True, eq=False, repr=False)
class Quota:
    """The numbers of one rule, or of its burst.

    Usage is filed under `id`, which leaves out `rate` and `size` so that it outlives a change
    to them. `rate` comes back per `window` microseconds; `size` is the most that fits at once.
    """

    id: str
    algorithm: str
    window: int
    rate: int
    size: int


class Meter(ABC):
    """One key's usage of one quota. `now` never decreases, except through `rewind`."""

    __slots__ = ("quota",)

    def __init__(self, quota: Quota, now: int) -> None:
        self.quota = quota  # as of the latest charge

    @abstractmethod
    def take(self, quota: Quota, now: int, cost: int, force: bool = False) -> bool:
        """Charge a positive `cost` if it fits, or regardless with `force`."""

    @abstractmethod
    def wait(self, quota: Quota, now: int, need: int) -> int:
        """Return the time until `need`, at most `quota.size`, fits."""

    @abstractmethod
    def used(self, quota: Quota, now: int) -> int:
        """Return what counts now, rounded up."""

    @abstractmethod
    def refund(self, now: int, stamp: int, amount: int) -> None:
        """Give back up to `amount` of a charge made at `stamp`, as far as it still counts."""

    @abstractmethod
    def expiry(self, now: int) -> int:
        """Return the time from which nothing counts."""

    @abstractmethod
    def rewind(self, now: int) -> None:
        """Move charges that lie after `now` back to `now`."""

    def expect_refund(self, now: int) -> None:  # noqa: B027
        """Note that the charge just made may be refunded."""

    def trim(self, now: int) -> None:  # noqa: B027
        """Free the memory of what no longer counts."""

    def scratch(self, now: int) -> Meter:
        """Return a meter to try charges on, to learn when the last of them will have drained."""
        return copy(self)
