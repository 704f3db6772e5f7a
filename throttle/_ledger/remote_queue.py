"""The queue of processes for one key. Each has one entry in it, for its first waiting call.

An entry lasts until its owner is due back. Nothing renews it meanwhile, so a long wait costs
nothing. When it gets in someone's way, or the account changes, its owner is notified and has
`GRACE` to ask again. So one that is dead or stalled delays the others by no more than that.
A waiter in a subqueue is nothing to the calls outside that subqueue.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .._model.checks import SECOND
from .._model.operations import Acquire, Blocker, Rejection, Role

GRACE = 3 * SECOND // 2
LONGEST_BLIND_WAIT = 3 * SECOND  # between the asks of a caller whose wait has no known end
SUBQUEUE = ""  # among a waiter's costs: the subqueue that it waits in


@dataclass(slots=True, eq=False)
class RemoteWaiter:
    """One process's claim to go next. The names of its fields are stored."""

    call_id: int
    priority: int
    arrival: int
    costs: Mapping[str, int]
    slots: int
    expires: int
    is_alerted: bool = False

    def concerns(self, acquire: Acquire) -> bool:
        """Say whether `acquire` wants what this waiter waits for."""
        return self.costs.get(SUBQUEUE, acquire.subqueue) == acquire.subqueue


class RemoteQueue:
    """Waiters by owner, as process `me` sees them. The store sends the `notifications`."""

    __slots__ = ("me", "by_owner", "notifications")

    def __init__(self, me: int) -> None:
        self.me = me
        self.by_owner: dict[int, RemoteWaiter] = {}
        self.notifications: list[int] = []

    def expire(self, now: int) -> None:
        """Drop the waiters whose owners have not come back."""
        self.by_owner = {owner: each for owner, each in self.by_owner.items() if each.expires > now}

    def ahead_of(self, acquire: Acquire, now: int) -> list[int]:
        """Return the owners of the waiters that are better than this call."""
        position = acquire.position
        rank = (-position.priority, self._arrival(acquire, now), self.me)
        return [
            owner
            for owner, waiter in self.by_owner.items()
            if waiter.concerns(acquire)
            and (
                (-waiter.priority, waiter.arrival, owner) < rank
                if owner != self.me
                else waiter.priority >= position.priority and not self._speaks_for(waiter, acquire)
            )
        ]

    def bars(self, owner: int, acquire: Acquire) -> bool:
        """Say whether a better waiter stops this call even where there is room for both."""
        if owner == self.me:
            return acquire.position.role != Role.PASSES_BY
        return self.by_owner[owner].priority > acquire.position.priority

    def leave(self, acquire: Acquire, rejection: Rejection, now: int) -> None:
        """Enter a rejected call, unless an earlier one of this process has."""
        own, position = self.by_owner.get(self.me), acquire.position
        if own and own.call_id != acquire.call_id:
            is_outranked = own.priority >= position.priority and position.role != Role.LEADS
            # A wait for the whole key comes before one in a subqueue.
            if (rejection.subqueue and SUBQUEUE not in own.costs) or (
                is_outranked and own.concerns(acquire)
            ):
                return
        is_exact = rejection.blocker == Blocker.TIME
        back = rejection.wait if is_exact else max(rejection.wait, LONGEST_BLIND_WAIT)
        self.by_owner[self.me] = RemoteWaiter(
            acquire.call_id,
            position.priority,
            self._arrival(acquire, now),
            {**acquire.charges.costs, SUBQUEUE: rejection.subqueue}
            if rejection.subqueue
            else acquire.charges.costs,
            min(acquire.max_in_flight, 1),
            now + back + GRACE,
        )

    def step_aside(self, acquire: Acquire, now: int) -> bool:
        """Remove this process's entry if it is this call's, or the call leads its queue."""
        own = self.by_owner.get(self.me)
        speaks = own and own.concerns(acquire) and self._speaks_for(own, acquire)
        return self.withdraw(own.call_id if own and speaks else acquire.call_id, now)

    def withdraw(self, call_id: int, now: int) -> bool:
        """Remove a call's entry. Say whether it had one."""
        own = self.by_owner.get(self.me)
        if own is None or own.call_id != call_id:
            return False
        del self.by_owner[self.me]
        self.notify(self.by_owner, now)
        return True

    def notify(self, owners: Iterable[int], now: int) -> bool:
        """Have `owners` ask again soon, or lose their entries. Say whether any had yet to hear."""
        unaware = [owner for owner in owners if not self.by_owner[owner].is_alerted]
        for owner in unaware:
            waiter = self.by_owner[owner]
            waiter.is_alerted, waiter.expires = True, min(waiter.expires, now + GRACE)
        self.notifications += unaware
        return bool(unaware)

    def _speaks_for(self, own: RemoteWaiter, acquire: Acquire) -> bool:
        return own.call_id == acquire.call_id or acquire.position.role == Role.LEADS

    def _arrival(self, acquire: Acquire, now: int) -> int:
        own = self.by_owner.get(self.me)
        return (
            own.arrival if own and own.call_id == acquire.call_id else now - acquire.position.waited
        )
