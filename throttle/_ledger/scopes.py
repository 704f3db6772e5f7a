"""What a key has learned: a learner for the whole key, and one for each route or shared quota.

Here a learner hears of everything at once. Redis keeps a log instead, which a process plays to
the same `Scope`. Inside a scope, times are seconds since its `origin`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from .._learning import stored
from .._learning.learner import Learner
from .._model import causes
from .._model.allowance import UNLIMITED, Bucket, Gate
from .._model.checks import CALLS, REQUESTS, SECOND
from .._model.feedback import MAX_PAUSE
from .._model.operations import (
    ACCEPTED,
    DOUBTFUL,
    REFUSED,
    RUNNING_CALLS,
    TIME,
    WHOLE_KEY,
    Departure,
    Peek,
    Refusal,
    Reply,
    Snapshot,
    Take,
)
from .._model.results import Learned
from .timers import Timers

IDLE = 3600  # seconds without a call or a wait, after which a scope is forgotten
PROBE_GROWTH = 4
LONGEST_PROBE_GAP = 86_400  # seconds
_ROUNDING = 1e-6
MOST_SCOPES = 1024
MOST_REPORTED = 16  # scopes, in a status


class Scope:
    """The counters, the allowance and the learner of one scope."""

    __slots__ = (
        *("born", "origin", "active_at", "blocked_until", "sent", "accepted", "accepted_at"),
        *("blocked_at", "max_pause", "learner"),
    )

    def __init__(self, now: int, learner: Learner | None = None) -> None:
        self.born = self.origin = now
        self.active_at = self.blocked_at = self.blocked_until = self.accepted_at = 0.0
        self.max_pause = MAX_PAUSE
        self.sent: dict[str, int] = {CALLS: 0}
        self.accepted = 0
        self.learner = learner or Learner()

    def time(self, now: int) -> float:
        """Return its own time, which never steps back."""
        at = (now - self.origin) / SECOND
        if at < self.active_at:
            self.origin, at = now - round(self.active_at * SECOND), self.active_at
        return at

    def lasts_until(self) -> float:
        """Return when it can be forgotten."""
        opens = (gate.bucket.opens for gate in self.learner.gates if gate.bucket)
        return max(self.active_at, self.blocked_until, *opens) + IDLE

    def refusal(self, take: Take, ahead: Mapping[str, int], now: int) -> Refusal | None:
        """Return why a call may not go, leaving room for the costs `ahead`."""
        at, costs = self.time(now), take.charges.costs
        if ahead:
            ahead = {**ahead, CALLS: max(1, ahead.get(REQUESTS, 0))}
        due, cause, name, cautious_due = self.blocked_until, causes.RETRY_AFTER, "", 0.0
        for gate in self.learner.gates:
            own = gate.due(at, costs, ahead)
            if gate.cause == causes.CAUTION:
                cautious_due = own if own > cautious_due else cautious_due
            elif own > due:
                due, cause, name = own, gate.cause, gate.label
        if (wait := round((due - at) * SECOND)) <= 0 and take.is_patient:
            wait, cause = round((cautious_due - at) * SECOND), causes.CAUTION
        if wait <= 0:
            return None
        recheck, probe_at = 0, self._probe_at(take)
        if take.reports and probe_at < due:
            recheck = round((probe_at - at) * SECOND)
            if recheck <= 0:
                return None
        awaits_replies = cause != causes.RETRY_AFTER and self._flying(at)  # which may shorten it
        return Refusal(wait, None, RUNNING_CALLS if awaits_replies else TIME, recheck, cause, name)

    def _probe_at(self, take: Take) -> float:
        """Return when one call may go all the same, in case what the vendor said was wrong."""
        if take.waits_for_ever:
            return self.active_at + self.max_pause
        # Others are turned away, as a job that runs by the hour is, and need not each try.
        gap = min(PROBE_GROWTH * (self.active_at - self.accepted_at), LONGEST_PROBE_GAP)
        return self.active_at + max(self.max_pause, gap)

    def depart(self, scope: int, at: float, costs: Mapping[str, int], reports: bool) -> Departure:
        """Count a call that is leaving."""
        sent = self.sent = {**self.sent, CALLS: self.sent[CALLS] + 1}
        for unit in costs:
            sent[unit] = sent.get(unit, 0) + costs[unit]
        departure = Departure(scope, self.born, at, sent, self._flying(at), self.accepted)
        self.active_at = at
        self.learner.depart(at, costs, reports)
        return departure

    def hear(self, reply: Reply, at: float) -> None:
        """Take in a reply."""
        left = reply.departure
        if left is None:
            left = self.depart(reply.scope, at, reply.costs, True)
        elif left.born != self.born:  # It has been reset since.
            return
        self.active_at = at
        self.accepted += reply.outcome == ACCEPTED
        self.max_pause = reply.max_pause
        if reply.outcome == ACCEPTED:
            self.accepted_at = at
            if self.blocked_at + self.max_pause <= left.at + _ROUNDING:  # A probe has passed.
                self.blocked_until = min(self.blocked_until, at)
        if reply.wait and at + reply.wait > self.blocked_until:
            self.blocked_at, self.blocked_until = at, at + reply.wait
        self.learner.hear(reply, left, at, self.sent)

    def resume(self, at: float) -> None:
        """Stop waiting for what a refusal asked."""
        self.blocked_until = min(self.blocked_until, at)
        self.learner.resume(at)

    def encode(self) -> dict[str, Any]:
        """Return it as plain values."""
        gates = [gate.encode() for gate in self.learner.gates]
        counters = {name: getattr(self, name) for name in self.__slots__[:-1]}
        return counters | {"gates": gates, "state": stored.dump(self.learner)}

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> Scope:
        """Undo `encode`."""
        gates = map(Gate.decode, fields["gates"])
        scope = cls(0, stored.load(fields.get("state", ""), gates, fields["active_at"]))
        for name in cls.__slots__[:-1]:
            setattr(scope, name, fields.get(name, getattr(scope, name)))
        return scope

    def _flying(self, at: float) -> int:
        flights = self.learner.flights.log
        return int(flights.total(at)) if flights and flights.times else 0


class Scopes:
    """A key's scopes. Each is a timer, so that a store loads only those that a call draws on."""

    __slots__ = ("timers",)

    def __init__(self, timers: Timers) -> None:
        self.timers = timers

    def refusal(self, take: Take, ahead: Mapping[str, int], now: int) -> Refusal | None:
        """Return the longest wait among the scopes that a call draws on."""
        longest = None
        for number in take.scopes:
            scope = self._find(number, now)
            refusal = scope and scope.refusal(take, ahead, now)
            if refusal and (longest is None or _weight(refusal) > _weight(longest)):
                longest, refusal.scope = refusal, 0 if number == WHOLE_KEY else number
        return longest

    def depart(self, take: Take, now: int) -> Sequence[Departure]:
        """Count a call that is leaving. Return the notes that its reply will be read against."""
        departures = []
        for number in take.scopes:
            scope = self._find(number, now)
            if scope is None and number == WHOLE_KEY and take.reports:
                scope = Scope(now)
            if scope:
                at = scope.time(now)
                departures.append(scope.depart(number, at, take.charges.costs, take.reports))
                self.keep(number, scope, now)
        return departures if take.reports else ()

    def hear(self, replies: Sequence[Reply], now: int) -> None:
        """Take in a request's reply, as each scope is to hear it."""
        for reply in replies:
            scope = self._find(reply.scope, now)
            if scope is None and is_telling(reply):
                scope = Scope(now)
            if scope:
                scope.hear(reply, scope.time(now))
                self.keep(reply.scope, scope, now)

    def resume(self, now: int) -> None:
        """Stop waiting for what any refusal asked."""
        for number in [timer[1] for timer in self.timers]:
            if scope := self._find(number, now):
                scope.resume(scope.time(now))
                self.keep(number, scope, now)

    def rewind(self, now: int) -> None:
        """Take a backward step of the clock out of each scope's time."""
        for number in [timer[1] for timer in self.timers]:
            if scope := self._find(number, now):
                scope.time(now)
                self.keep(number, scope, now)

    def report(self, snapshot: Snapshot, peek: Peek, now: int) -> None:
        """Add what is believed to a snapshot."""
        numbers = {WHOLE_KEY: None} | {each[1]: None for each in islice(self.timers, MOST_REPORTED)}
        add_report(
            snapshot, [scope for each in numbers if (scope := self._find(each, now))], peek, now
        )

    def keep(self, number: int, scope: Scope, now: int) -> None:
        """Store a scope that has changed. Its timer has time to spare, and so is seldom moved."""
        timer = self.timers.get(number)
        if timer and timer[3] is scope and timer[0] > now + 2 * IDLE * SECOND:
            return
        if not self.timers.pop(number) and self.timers.count >= MOST_SCOPES:
            self.timers.pop(next(iter(self.timers))[1])
        hours = (scope.lasts_until() - scope.time(now)) // IDLE + 2
        self.timers.add((now + int(hours) * IDLE * SECOND, number, now, scope))

    def inherit(self, old: Any, now: int) -> bool:
        """Make an allowance of 0.2's learner, unless there is one. Say if it still counts."""
        try:
            scope = _inherited(old)
        except (LookupError, TypeError):
            return False
        is_current = scope.lasts_until() > scope.time(now)
        if is_current and not self.timers.get(WHOLE_KEY):
            self.keep(WHOLE_KEY, scope, now)
        return is_current

    def _find(self, number: int, now: int) -> Scope | None:
        timer = self.timers.get(number)
        if timer is None:
            return None
        scope: Scope = timer[3] if type(timer[3]) is Scope else Scope.decode(timer[3])
        at = (now - scope.origin) / SECOND
        return scope if at < scope.active_at + IDLE or at < scope.lasts_until() else None


def is_telling(reply: Reply) -> bool:
    """Say whether a reply is worth a scope that does not exist yet."""
    is_read = reply.quotas or reply.wait or reply.outcome in (ACCEPTED, REFUSED, DOUBTFUL)
    return bool(is_read and not reply.departure)


def add_report(snapshot: Snapshot, scopes: Sequence[Scope], peek: Peek, now: int) -> None:
    """Add to a snapshot what the scopes believe between them."""
    reports = [scope.learner.report(scope.time(now)) for scope in scopes]
    snapshot.learned = _together([each for each in reports if each])
    for scope in scopes if peek.calls else ():
        at = scope.time(now)
        due = scope.learner.due_after(
            peek.calls, peek.take.charges.costs, max(at, scope.blocked_until)
        )
        if due is not None or scope.blocked_until > at:
            wait = round((max(due or at, scope.blocked_until) - at) * SECOND)
            snapshot.learned_wait = max(snapshot.learned_wait or 0, wait)


def _together(found: Sequence[Learned]) -> Learned | None:
    if len(found) < 2:
        return found[0] if found else None
    limited = [each for each in found if each.quotas or each.rate or each.max_in_flight]
    return Learned(
        sum((each.quotas for each in found), ()),
        min((each.rate for each in found if each.rate), default=None),
        min((each.max_in_flight for each in found if each.max_in_flight), default=None),
        "; ".join(each.summary for each in limited or found[:1]),
    )


def _weight(refusal: Refusal) -> float:
    return refusal.wait - (UNLIMITED if refusal.cause == causes.CAUTION else 0)


def _inherited(old: Any) -> Scope:
    gates, pacer = [], old["pacer"]
    for quota in old["beliefs"]:
        level, limit, rate = quota["level"], quota["limit"], quota["rate"]
        bucket = Bucket(level, quota["at"], rate, limit)
        if not rate:
            rate = max(limit, 1) / max(quota["longest"], quota["window"], 1)
            bucket = Bucket(max(level, 0), quota["reset_at"], rate, max(limit - 1, 0), True)
        gates.append(
            Gate(causes.QUOTA, bucket, None, quota["name"], quota["unit"], quota["average"])
        )
    if pacer["plateau"] and pacer["rate"]:  # With no plateau, it had met no refusal.
        gates.append(Gate(causes.PACE, Bucket(0, old["active_at"], pacer["rate"], 1)))
    scope = Scope(old["origin"], stored.load("", gates, old["active_at"]))
    scope.active_at, scope.blocked_until = old["active_at"], pacer["blocked_until"]
    return scope
