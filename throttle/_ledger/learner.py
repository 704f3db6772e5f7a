"""What one key has learned from its vendor's replies.

Quotas that the replies show become beliefs. Refusals that no belief explains go to the pacer.
Inside, times are seconds since the learner began, and totals are by unit, with `CALLS` for the
number of calls.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from .._model.checks import REQUESTS, SECOND
from .._model.feedback import Feedback
from .._model.operations import CANCELLED, Finish, Take
from .._model.results import Learned
from .belief import CALLS, Belief, Reply
from .pacer import Pacer
from .timers import Timers

MOST_BELIEFS = 8
LONGEST_NAME = 64
FLIGHT = 30 * SECOND  # after which a call with no reply is taken to have arrived
IDLE = 3600  # seconds without a call, after which all is forgotten


class Learner:
    """`flights` are the calls on their way: those that have been `sent` and not `answered`."""

    __slots__ = ("flights", "id", "origin", "active_at", "sent", "answered", "pacer", "beliefs")

    def __init__(self, flights: Timers, identity: int, now: int) -> None:
        self.flights = flights
        self.id = identity
        self.origin = now
        self.active_at = 0.0
        self.sent: dict[str, int] = {CALLS: 0}
        self.answered: dict[str, int] = {CALLS: 0}
        self.pacer = Pacer()
        self.beliefs: list[Belief] = []

    def advance(self, now: int) -> bool:
        """Give up on replies that are overdue. Say whether there is anything to remember."""
        flights = self.flights
        while flights.count and flights.soonest <= now and (flight := flights.pop_ended(now)):
            self._land(flight[3], is_unread=True)
        return self.active_at + IDLE > (now - self.origin) / SECOND or self.expiry() > now

    def wait(self, costs: Mapping[str, int], ahead: Mapping[str, int], now: int) -> int:
        """Return the microseconds until a call may go, leaving room for the costs `ahead`."""
        at, flying = (now - self.origin) / SECOND, self.flights.count
        calls_ahead = max(1, ahead.get(REQUESTS, 0)) if ahead else 0
        wait = self.pacer.wait(at, calls_ahead, flying)
        for belief in self.beliefs:
            cost = belief.cost_of(costs, 1)
            others = belief.cost_of(ahead, calls_ahead) if ahead else 0
            if cost > 0 and (own := belief.wait(at, cost, others, flying)) > wait:
                wait = own
        return math.ceil(wait * SECOND - 0.001) if wait > 0 else 0

    def send(self, take: Take, now: int) -> list[object] | None:
        """Count a call that is leaving. Return the note that its reply will be read against."""
        at = self.active_at = (now - self.origin) / SECOND
        costs, sent = {**take.charges.costs, CALLS: 1}, self.sent
        for unit in costs:
            sent[unit] = sent.get(unit, 0) + costs[unit]
        self.pacer.send(at)
        for belief in self.beliefs:
            belief.send(at, belief.cost_of(costs, 1))
        if not take.reports:
            self._land(costs, is_unread=True)
            return None
        self.flights.add((now + FLIGHT, take.call_id, now, costs))
        return [self.id, at, costs, sent.copy(), self.answered.copy()]

    def hear(self, finish: Finish, now: int) -> None:
        """Count a call as answered, and learn from its reply if there is one."""
        feedback, note = finish.feedback, finish.receipt.departure
        flight = self.flights.pop(finish.call_id) if self.flights.count else None
        is_readable = feedback is not None and note and note[0] == self.id
        if flight:
            self._land(flight[3], not is_readable and finish.ending != CANCELLED)
        if feedback and is_readable:
            at = self.active_at = (now - self.origin) / SECOND
            _, left_at, costs, sent, answered = note
            refused = feedback.refused
            reply = Reply(at, left_at, costs, sent, answered, self.sent, self.answered, refused)
            self._learn(feedback, reply)

    def resume(self, now: int) -> None:
        """Stop waiting for what a refusal asked."""
        at = (now - self.origin) / SECOND
        self.pacer.blocked_until = min(self.pacer.blocked_until, at)

    def rewind(self, now: int) -> None:
        """Take a backward step of the clock out of the learner's time."""
        self.origin = min(self.origin, now - math.ceil(self.active_at * SECOND))
        self.flights.rewind(now)

    def expiry(self) -> int:
        """Return the time from which it can be forgotten."""
        latest = max(self.active_at, self.pacer.blocked_until, self.pacer.next_at)
        for belief in self.beliefs:
            latest = max(latest, belief.reset_at)
        return self.origin + math.ceil((latest + IDLE) * SECOND)

    def report(self, now: int) -> Learned | None:
        """Return what is believed, if any reply has been heard."""
        if not self.pacer.has_heard:
            return None
        at = (now - self.origin) / SECOND
        return Learned(tuple(belief.report(at) for belief in self.beliefs), self.pacer.report())

    def _land(self, costs: Mapping[str, int], is_unread: bool) -> None:
        answered = self.answered
        for unit in costs:
            answered[unit] = answered.get(unit, 0) + costs[unit]
        for belief in self.beliefs if is_unread else ():
            belief.least -= belief.cost_of(costs, 1)

    def _learn(self, feedback: Feedback, reply: Reply) -> None:
        unmentioned, is_explained = self.beliefs, False
        self.beliefs = []
        for quota in feedback.quotas[:MOST_BELIEFS]:
            name, unit = quota.name[:LONGEST_NAME], quota.unit[:LONGEST_NAME]
            belief = _find(unmentioned, name, unit)
            if belief:
                unmentioned.remove(belief)
            elif _find(self.beliefs, name, unit):
                continue
            self.beliefs.append(belief := belief or Belief(name, unit))
            if belief.hear(quota, reply):
                is_explained = True
                if feedback.retry_after:
                    belief.obey(reply.at + feedback.retry_after)
        for belief in unmentioned:
            belief.least -= belief.cost_of(reply.costs, 1)
            if reply.left_at < belief.reset_at and len(self.beliefs) < MOST_BELIEFS:
                self.beliefs.append(belief)
        number = reply.sent_then[CALLS]
        if feedback.refused:
            asked = feedback.retry_after or 0
            self.pacer.refused(
                reply.at, reply.left_at, number, self.sent[CALLS], asked, is_explained
            )
        else:
            self.pacer.accepted(reply.at, reply.left_at, number, bool(feedback.quotas))
            if feedback.retry_after:
                self.pacer.blocked_until = max(
                    self.pacer.blocked_until, reply.at + feedback.retry_after
                )


def _find(beliefs: list[Belief], name: str, unit: str) -> Belief | None:
    for belief in beliefs:
        if belief.name == name and belief.unit == unit:
            return belief
    return None
