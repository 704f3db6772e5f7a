"""The fleet's line for one key: each process that waits leaves a ticket for its first caller.

A ticket lasts until its owner is due back. Nothing renews it meanwhile, so a long wait costs
nothing. When it gets in someone's way, or the account changes, its owner is alerted and has
`GRACE` to ask again. So one that is dead or stalled delays the others by no more than that.
The ticket of a call in a lane is nothing to the calls outside that lane.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .._model.checks import SECOND
from .._model.operations import Blocker, Refusal, Role, Take

GRACE = 3 * SECOND // 2
LONGEST_BLIND_WAIT = 3 * SECOND  # between the asks of a caller whose wait has no known end
LANE = ""  # among a ticket's costs: the lane that it waits in


@dataclass(slots=True, eq=False)
class Ticket:
    """One process's claim to go next."""

    call_id: int
    priority: int
    arrival: int
    costs: Mapping[str, int]
    slots: int
    expires: int
    is_alerted: bool = False

    def concerns(self, take: Take) -> bool:
        """Say whether `take` wants what this ticket waits for."""
        return self.costs.get(LANE, take.lane) == take.lane


class Tickets:
    """Tickets by owner, as process `me` sees them. The store tells the owners in `alerts`."""

    __slots__ = ("me", "by_owner", "alerts")

    def __init__(self, me: int) -> None:
        self.me = me
        self.by_owner: dict[int, Ticket] = {}
        self.alerts: list[int] = []

    def expire(self, now: int) -> None:
        """Drop the tickets whose owners have not come back."""
        self.by_owner = {owner: each for owner, each in self.by_owner.items() if each.expires > now}

    def ahead_of(self, take: Take, now: int) -> list[int]:
        """Return the owners of the tickets that are better than this call."""
        standing = take.standing
        rank = (-standing.priority, self._arrival(take, now), self.me)
        return [
            owner
            for owner, ticket in self.by_owner.items()
            if ticket.concerns(take)
            and (
                (-ticket.priority, ticket.arrival, owner) < rank
                if owner != self.me
                else ticket.priority >= standing.priority and not self._speaks_for(ticket, take)
            )
        ]

    def bars(self, owner: int, take: Take) -> bool:
        """Say whether a better ticket stops this call even where there is room for both."""
        if owner == self.me:
            return take.standing.role != Role.PASSES_BY
        return self.by_owner[owner].priority > take.standing.priority

    def leave(self, take: Take, refusal: Refusal, now: int) -> None:
        """Leave a ticket for a refused call, unless an earlier one of this process has."""
        own, standing = self.by_owner.get(self.me), take.standing
        if own and own.call_id != take.call_id:
            is_outranked = own.priority >= standing.priority and standing.role != Role.LEADS
            # A wait for the whole key comes before one in a lane.
            if (refusal.lane and LANE not in own.costs) or (is_outranked and own.concerns(take)):
                return
        is_exact = refusal.blocker == Blocker.TIME
        back = refusal.wait if is_exact else max(refusal.wait, LONGEST_BLIND_WAIT)
        self.by_owner[self.me] = Ticket(
            take.call_id,
            standing.priority,
            self._arrival(take, now),
            {**take.charges.costs, LANE: refusal.lane} if refusal.lane else take.charges.costs,
            min(take.max_in_flight, 1),
            now + back + GRACE,
        )

    def step_aside(self, take: Take, now: int) -> bool:
        """Remove this process's ticket if it is this call's, or the call leads its line."""
        own = self.by_owner.get(self.me)
        speaks = own and own.concerns(take) and self._speaks_for(own, take)
        return self.withdraw(own.call_id if own and speaks else take.call_id, now)

    def withdraw(self, call_id: int, now: int) -> bool:
        """Remove a call's ticket. Say whether it had one."""
        own = self.by_owner.get(self.me)
        if own is None or own.call_id != call_id:
            return False
        del self.by_owner[self.me]
        self.alert(self.by_owner, now)
        return True

    def alert(self, owners: Iterable[int], now: int) -> bool:
        """Have `owners` ask again soon, or lose their tickets. Say whether any had yet to hear."""
        unaware = [owner for owner in owners if not self.by_owner[owner].is_alerted]
        for owner in unaware:
            ticket = self.by_owner[owner]
            ticket.is_alerted, ticket.expires = True, min(ticket.expires, now + GRACE)
        self.alerts += unaware
        return bool(unaware)

    def _speaks_for(self, own: Ticket, take: Take) -> bool:
        return own.call_id == take.call_id or take.standing.role == Role.LEADS

    def _arrival(self, take: Take, now: int) -> int:
        own = self.by_owner.get(self.me)
        return own.arrival if own and own.call_id == take.call_id else now - take.standing.waited
