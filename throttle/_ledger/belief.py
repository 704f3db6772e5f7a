"""One quota that a vendor reports, used as flow control. Times are seconds."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter

from .._model.checks import MAX_COUNT, REQUESTS
from .._model.feedback import Quota

CALLS = ""  # No unit has this name.

ROUNDING = 2.0  # by which a reset can be late, in whole seconds against a Date in whole seconds
PROBE = 1.0  # after which a probe that has no reply yet is followed by another
JITTER = 0.05  # by which one request usually gains on another on the way
DELAY = 0.5  # by which it does now and then
SHORT_WINDOW = 30  # up to which the rounding of a reset is worth probing for
MARKS = 40  # that are kept of such a window, about

# How a quota comes back, as far as is known.
AT_RESET, MAYBE_WEIGHTED, WEIGHTED, NOT_WEIGHTED, REFILLING = range(5)


@dataclass(slots=True)
class Reply:
    """When a reply came, and the totals when its call left and now. Both count the call itself."""

    at: float
    left_at: float
    costs: Mapping[str, int]
    sent_then: Mapping[str, int]
    answered_then: Mapping[str, int]
    sent: Mapping[str, int]
    answered: Mapping[str, int]
    is_refusal: bool


@dataclass(slots=True)
class Belief:
    """What may still be sent under one quota, and how that comes back."""

    name: str
    unit: str
    kind: int = AT_RESET
    limit: float = 0.0
    window: float = 0.0  # as stated, or else the longest reset

    level: float = 0.0  # what may be sent, as of `at`
    at: float = 0.0
    rate: float = 0.0  # at which the level rises, if it does so gradually
    least: float = 0.0  # what was surely left after all the calls that have been answered
    margin: float = 0.0  # left for rivals
    spent: float = 0.0

    reset_at: float = 0.0
    probe_at: float = 0.0  # for another call, if no reply has come since the last one left
    longest: float = 0.0  # reset ever given, which bounds every wait
    is_dated: bool = False  # whether replies say when it resets
    is_rounded: bool = False  # to whole seconds
    has_cycled: bool = False  # whether a new window has been seen to begin
    has_grown: bool = False  # in this window
    grown_with: int = 0  # the number of the latest call to find more than was expected
    doubted_at: float = 0.0  # when it became MAYBE_WEIGHTED

    # Of the latest call to leave that has been answered.
    number: int = 0
    left_at: float = 0.0
    heard_at: float = 0.0
    remaining: float = 0.0

    # A rounded reset comes late. Our own calls show sooner when the oldest stops counting.
    marks: list[list[float]] = field(default_factory=list)  # [when, what of `spent` was answered]
    lifetime: float = 0.0  # for which a call counts: a guess that rises when it proves too short

    average: float = 0.0  # what a call costs, if calls do not say
    samples: float = 0.0

    def cost_of(self, costs: Mapping[str, int], calls: float) -> float:
        """Return what `calls` with these `costs` between them take of this quota."""
        return costs[self.unit] if self.unit in costs else calls * self.average

    def wait(self, at: float, cost: float, others: float, flying: int) -> float:
        """Return the time until `cost` fits beside what `others` wait for."""
        if self.kind == MAYBE_WEIGHTED and flying and self.probe_at > at:
            return self.probe_at - at
        if self.rate:
            need = min(cost + others + self._spare(cost, flying), self.limit)
            due = at + (need - self._level_at(at)) / self.rate
        else:
            due = self._due_in_window(at, cost, others)
        if due <= at:
            return 0.0
        # Whatever was said, one call goes by then to find out.
        last = self.reset_at if self.kind == REFILLING else self.heard_at + self.longest
        return min(due, max(last, self.probe_at)) - at

    def send(self, at: float, cost: float) -> None:
        """Count a call that is leaving."""
        self.level, self.at, self.probe_at = self._level_at(at) - cost, at, at + PROBE
        self.spent += cost

    def hear(self, quota: Quota, reply: Reply) -> bool:
        """Take in what a reply said. Say whether this quota explains its refusal."""
        number = reply.sent_then[CALLS]
        is_latest, was_limit = number > self.number, self.limit
        if number == reply.sent[CALLS]:
            self.probe_at = 0.0
        if is_latest:
            self.limit = quota.limit or self.limit
            if quota.remaining > self.limit:
                self.limit = quota.remaining
            if (reset_after := _reset_after(quota)) > self.longest:
                self.longest = reset_after
            if self.unit not in reply.costs and not reply.is_refusal:
                self._weigh_calls(quota, reply)
        cost = self.cost_of(reply.costs, 1)
        is_dated = quota.reset_after is not None or quota.window is not None
        explains = reply.is_refusal and is_dated and self._is_short(quota, cost)
        if explains and self.kind == MAYBE_WEIGHTED:
            self.kind = NOT_WEIGHTED
        elif explains and self.limit == was_limit:
            self.margin = min(self.margin + cost, self.limit / 5)
        elif self.margin:
            self.margin *= 1 - min(1.0, cost / (30 * max(self.limit, 1)))
            self.margin = self.margin if self.margin > cost / 10 else 0.0

        if is_latest and quota.refills and quota.limit and quota.reset_after is not None:
            self._hear_of_refill(quota, reply, cost)
        elif self.kind != REFILLING or is_latest:
            self._hear_of_window(quota, reply, cost, is_latest)
        if is_latest:
            self.number, self.left_at, self.remaining = number, reply.left_at, quota.remaining
            self.is_dated, self.heard_at = is_dated, reply.at
        return explains

    def obey(self, retry_at: float) -> None:
        """Let a refusal's Retry-After beat the reset."""
        if not self.rate:
            self.reset_at = retry_at

    def report(self, at: float) -> Quota:
        """Return the quota as it is now believed to stand."""
        is_back = not self.rate and self.is_dated and at >= self.reset_at and self.limit
        return Quota(
            math.floor(min(max(0.0, self.limit if is_back else self._level_at(at)), MAX_COUNT)),
            max(0.0, self.reset_at - at) if self.is_dated else None,
            limit=self.limit or None,
            window=self.window or None,
            unit=self.unit,
            name=self.name,
            refills=self.kind == REFILLING,
        )

    def _is_short(self, quota: Quota, cost: float) -> bool:
        # A cost in other units than requests is only an estimate.
        return not quota.remaining or quota.remaining < cost * (1 if self.unit == REQUESTS else 4)

    def _level_at(self, at: float) -> float:
        return min(self.limit, self.level + self.rate * (at - self.at)) if self.rate else self.level

    def _due_in_window(self, at: float, cost: float, others: float) -> float:
        margin = self.margin and min(self.margin, max(0.0, self.limit - cost))
        left = self.level - margin - cost - others
        if left < 0:
            # A weighted counter that was filled has no room at its very reset.
            may_be_full = not self.has_cycled and min(self.limit, self.spent) >= 20 * cost
            delay = self.window * cost / self.limit if may_be_full and self.is_rounded else 0.0
            expiry = self._when_answered(self.spent + cost + others + self.margin - self.limit)
            return max(min(self.reset_at + delay, expiry + self.lifetime), self.probe_at)
        if left < cost and self.marks and not self.margin and self._keeps_last_call(cost):
            oldest = self._when_answered(self.spent + self.level + cost - self.limit)
            return min(self.reset_at - min(0.4, self.window / 4), oldest + self.lifetime)
        return at

    def _keeps_last_call(self, cost: float) -> bool:
        """Say whether it is kept to look, at no risk, for room that comes sooner than was said."""
        return self.lifetime < self.window or (self.kind == AT_RESET and self.limit >= 12 * cost)

    def _when_answered(self, total: float) -> float:
        """Return a time by which `total` of what was spent had been answered."""
        index = bisect_left(self.marks, total, key=itemgetter(1))
        return self.marks[index][0] if index < len(self.marks) else math.inf

    def _mark(self, quota: Quota, reply: Reply, cost: float, flying: float) -> None:
        """Note what has been answered by now, and the age of the oldest call that still counts."""
        marks, used = self.marks, self.limit - quota.remaining
        age = max(0.0, reply.left_at - self._when_answered(self.spent + cost - used))
        # An epoch time makes a window look a second longer than it is.
        may_guess = self.limit >= (5 if self.window <= 3 else 12) * cost
        guess = quota.window or self.window - may_guess
        self.lifetime = max(self.lifetime, guess, math.floor(age + 1.001))
        total = max(self.spent - flying, marks[-1][1]) if marks else self.spent - flying
        if len(marks) > 1 and reply.at - marks[-2][0] < (self.window + 1) / MARKS:
            marks.pop()
        marks.append([reply.at, total])
        while len(marks) > 1 and marks[1][0] < reply.at - self.window - 1:
            del marks[0]

    def _spare(self, cost: float, flying: int) -> float:
        """Return what to leave in a quota that comes back gradually."""
        if self.kind != REFILLING:
            return self.margin + self.rate * JITTER + min(cost, self.limit / 50)
        # A full bucket loses nothing by being left a little fuller.
        spare = (2 + flying / 3) * cost + self.rate * DELAY + self.limit / 50
        return self.margin + min(spare, max(0.0, self.limit - cost) / 2)

    def _between(self, earlier: Mapping[str, int], later: Mapping[str, int], reply: Reply) -> float:
        if self.unit in reply.costs:
            return later.get(self.unit, 0) - earlier.get(self.unit, 0)
        return (later[CALLS] - earlier[CALLS]) * self.average

    def _weigh_calls(self, quota: Quota, reply: Reply) -> None:
        """Learn what a call costs from how far the quota has fallen."""
        if not self.number:
            self.average = min(self.limit - quota.remaining, self.limit / 4)
            return
        calls = reply.sent_then[CALLS] - self.number
        before = self.remaining + self.rate * (reply.left_at - self.left_at)
        if not self.rate and quota.remaining > before:  # It has been reset.
            return
        fall = min(before, self.limit) - quota.remaining
        self.samples = min(self.samples + calls, max(calls, 100))
        self.average = max(0.0, self.average + (fall - calls * self.average) / self.samples)

    def _hear_of_refill(self, quota: Quota, reply: Reply, cost: float) -> None:
        used, reset_after = self.limit - quota.remaining, quota.reset_after or 0.0
        if used > 0 and reset_after > 0:
            self.rate = used / reset_after
        self.kind, self.reset_at = REFILLING, reply.at + reset_after
        self.window = quota.window or 0.0
        self._follow(quota, reply, cost)

    def _follow(self, quota: Quota, reply: Reply, cost: float) -> None:
        """Set the level as if the vendor had counted the call when it left."""
        # With no room for two calls, only spacing them from the reply is safe.
        since = min(self.rate * (reply.at - reply.left_at), max(0.0, self.limit - cost))
        later = self._between(reply.sent_then, reply.sent, reply)
        if self.kind != REFILLING:  # In a burst, calls that left earlier may arrive later.
            later = max(later, self._between(reply.answered, reply.sent, reply) - since)
        level = min(self.limit, quota.remaining + since - later)
        if self.kind != REFILLING:  # More than was expected may only mean that it overtook others.
            earlier = self._between(reply.answered_then, reply.sent_then, reply) - cost
            level = max(level - earlier, min(level, self._level_at(reply.at) + cost / 2))
        self.level, self.at = level, reply.at

    def _hear_of_window(self, quota: Quota, reply: Reply, cost: float, is_latest: bool) -> None:
        # Calls answered while this one was on its way may have been counted after it.
        overlap = self._between(reply.answered_then, reply.answered, reply) - cost
        sure, number = quota.remaining - (overlap if overlap > 0 else 0.0), reply.sent_then[CALLS]
        flying = self._between(reply.answered, reply.sent, reply)
        self.least -= 0.0 if reply.is_refusal else cost
        has_grown = is_latest and sure > self.least
        if has_grown or not self.number:
            self.least, self.grown_with = sure, number
        elif number > self.grown_with:
            # Any less is a rival's doing, unless calls still on their way were counted first.
            is_shared = self.margin or reply.is_refusal
            self.least = min(self.least, quota.remaining + (0.0 if is_shared else flying))
        if is_latest:
            self._hear_of_reset(quota, reply, sure + cost, has_grown)
        if self.is_rounded and self.has_cycled and self.window <= SHORT_WINDOW and not self.rate:
            self._mark(quota, reply, cost, flying)
        elif self.marks:
            self.marks = []
        if not self.rate:
            self.level, self.at = self.least - flying, reply.at
        elif self.kind == MAYBE_WEIGHTED:
            # One call goes after a pause, and shows whether any has come back meanwhile.
            self.level, self.at = -2 * cost - self._spare(cost, 0), reply.at
            self.remaining = min(self.remaining, quota.remaining)
        elif is_latest:
            self._follow(quota, reply, cost)

    def _hear_of_reset(self, quota: Quota, reply: Reply, before: float, has_grown: bool) -> None:
        """Follow the reset, and tell a weighted counter by how little is left just after one."""
        reset_after = _reset_after(quota)
        if quota.window or (quota.reset_after or 0.0) > self.window:
            self.window = quota.window or reset_after
        self.is_rounded = reset_after % 1 == 0 and self.window >= 1
        reset_at, carried = reply.at + reset_after, self.limit - before
        moved = reset_at - self.reset_at if self.number else 0.0
        is_next_window = moved > 0.6 * self.window
        is_due = reply.left_at >= self.reset_at and not (self.rate or self.margin)
        # A plain reset can pass for a weighted counter's return, but leaves next to nothing spent.
        is_unproven = self.kind in (MAYBE_WEIGHTED, WEIGHTED) and carried < self.limit / 4
        if self.kind == REFILLING or is_unproven:
            self.kind, self.rate = AT_RESET, 0.0
        elif self.kind == MAYBE_WEIGHTED and reply.left_at > self.doubted_at:
            self.kind = WEIGHTED if quota.remaining >= self.remaining + 1 else NOT_WEIGHTED
        elif is_due and 0.5 < moved < min(0.6 * self.window, self.window - ROUNDING):
            self.kind, self.has_cycled = NOT_WEIGHTED, True  # Only a log's reset moves so little.
        elif self.kind == AT_RESET and is_next_window and carried > 0.4 * self.limit:
            # Finding out may cost a refusal if nothing is left, and a log can look the same.
            is_safe = self.least - self._between(reply.answered, reply.sent, reply) >= 1
            is_like_log = self.marks and self.lifetime <= self.window
            may_be = self.limit >= 4 and quota.reset_after and not is_like_log
            # In a short window, rounding and a slow reply can move the reset as far.
            has_passed = reply.left_at + max(0.0, reset_after - ROUNDING) >= self.reset_at
            if may_be and (has_grown or has_passed) and (is_safe or not self.has_grown):
                self.kind, self.doubted_at = MAYBE_WEIGHTED, reply.at
        if self.kind not in (MAYBE_WEIGHTED, WEIGHTED):
            self.rate = 0.0
        elif is_next_window:  # What the last window carried over drains during this one.
            self.rate = max(0.0, carried) / max(reset_after, 0.9 * self.window)

        # Each rounding of one reset narrows it down, but a log's moves on with its oldest call.
        is_same = not has_grown and reply.at < self.reset_at and moved < ROUNDING
        is_same = is_same and not (self.kind == NOT_WEIGHTED and self.marks)
        if is_next_window:
            self.has_cycled, self.has_grown = True, False
        elif has_grown and self.number:
            self.has_grown = True
        self.reset_at = min(self.reset_at, reset_at) if is_same else reset_at


def _reset_after(quota: Quota) -> float:
    return (quota.window or PROBE) if quota.reset_after is None else quota.reset_after
