"""Spacing calls out, at the start and under a limit that only refusals reveal. Times are seconds.

After a refusal, single probes go until one is accepted. What was accepted since the recovery
before is then the `plateau`. The rate restarts below it, lingers near it, and rises ever faster
beyond it. That is counted in calls, so that refusals stay a small share at any speed. Refusals
that slowing down does not prevent are strays, and as many as have been seen are then overlooked.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

UNLIMITED = 2000.0  # calls a second, at which a start that met no refusal stops being paced
SLACK = 0.025  # that a late call may make up
LONGEST_BACKOFF = 45.0
OUTAGE = 20.0  # of repeated refusals is taken for one, the first time
REGAIN = 20.0  # in which lost ground is regained as fast as in one horizon of calls
HORIZON = 400.0  # calls until the rate is back at a plateau that is well measured
DOUBTFUL = 40.0  # the same, for one that is not
GUESSED = 16.0  # and for one that a single stray refusal could have made
LONGEST_GAP = 3600.0
CAUTION = 0.2  # the most that the rate rises in one downtime, where refusals ask for waits
DOUBTS = 4.0  # after which refusals are taken for strays
LEEWAY = 4.0  # the most strays that are overlooked in quick succession
STRAYS_LAST = 4000  # calls, about, after which strays have to be found again


@dataclass(slots=True)
class Pacer:
    """When the next call may go."""

    rate: float = 1.0  # calls a second, or 0 for no pacing
    next_at: float = 0.0
    sent_at: float = 0.0
    blocked_until: float = 0.0
    recent: float = 0.0  # about how many calls left in the last second
    latency: float = 0.0
    has_heard: bool = False

    # The refusals now going on, or the latest.
    strikes: int = 0  # in a row
    cut: int = 0  # Calls up to this number left before the latest, and so say nothing new.
    backoff: float = 0.0
    is_probing: bool = False
    is_lesson: bool = False  # whether no quota explains them
    is_bare: bool = False  # whether the latest asked for no wait
    refused_at: float = 0.0
    downtime: float = 0.0
    longest_downtime: float = 0.0  # that was no outage
    trip: float = 0.0  # the latency of a refusal
    longest_asked: float = 0.0
    had_outage: bool = False

    # The curve. There is no plateau before the first lesson.
    plateau: float = 0.0
    horizon: float = 0.0  # the calls that take `progress` from 0 to 1
    progress: float = 0.0
    is_sure: bool = False
    best: float = 0.0  # an earlier plateau, to be regained
    is_tight: bool = False  # whether the vendor allows no burst

    # Strays: refusals that come at any rate, as from a flaky server, and so teach nothing.
    doubts: float = 0.0  # recent lessons that slowing down should have prevented
    doubted_calls: float = 0.0  # accepted meanwhile
    stray_share: float = 0.0  # of calls
    leeway: float = 0.0  # the refusals that can now be taken for strays

    # The measurement: `count` calls have been accepted `since` the latest recovery.
    since: float = 0.0
    count: int = 0
    measured: float = 0.0

    def wait(self, at: float, calls_ahead: int, flying: int) -> float:
        """Return the time until a call may go, after `calls_ahead` others."""
        due = self.blocked_until
        if self.strikes:
            if flying and self.is_probing:  # One probe at a time.
                due = max(due, self.sent_at + max(1.0, self.backoff))
        elif self.rate and (self.plateau or flying):  # A lone caller paces itself at first.
            gap = 1 / self.rate
            is_overdue = self.is_tight and flying and self.latency < gap
            due = max(due, self.next_at + gap * (calls_ahead + (1 if is_overdue else 0)))
        return due - at

    def send(self, at: float) -> None:
        """Count a call that is leaving."""
        gap = 1 / self.rate if self.rate else 0.0
        quiet = at - self.sent_at
        idle = quiet if quiet <= 1 else at - max(self.next_at, self.blocked_until, self.sent_at)
        if idle > 1 and idle > 2 * gap and not self.strikes:
            self.since += idle  # Time that nobody wanted says nothing of the vendor.
        elif self.plateau and not self.strikes:
            self.progress += (3 if self.progress > 2 and self.is_sure else 1) / self.horizon
            if self.rate < 0.8 * self.best:
                self.progress += gap / REGAIN
            rise = (
                CAUTION / max(1.0, self.downtime) if self.longest_asked and self.best else math.inf
            )
            self._follow_curve(self.rate + rise)
        elif self.rate and not self.strikes and self.sent_at < at:
            self.rate += 0.25
        if gap:
            earliest = at - (0.0 if self.is_tight else min(SLACK, at))
            self.next_at = min(max(self.next_at, earliest) + gap, at + gap + SLACK)
        if not self.strikes:
            self.recent = self.recent * (1 - quiet) + 1 if quiet < 1 else 1.0
        self.sent_at, self.is_probing = at, True

    def accepted(self, at: float, left_at: float, number: int, shows_quotas: bool) -> None:
        """Take in a reply that was no refusal."""
        self._time(at - left_at)
        if self.strikes and number > self.cut:
            self._recover(at, left_at)
        elif self.rate and not self.plateau and not self.strikes:
            # What is on its way when an unseen limit is met will be refused: keep that little.
            step = min(20.0, max(1.0, 0.1 / max(self.latency, 0.001)))
            self.rate = 1.005 * self.rate + (2 * step if shows_quotas else min(step, 2.0))
            self.next_at = min(self.next_at, self.sent_at + 1 / self.rate)
            if self.rate > UNLIMITED:
                self.rate = 0.0
        self.count += 1
        if self.stray_share:
            self.leeway = min(LEEWAY, self.leeway + 2 * self.stray_share)
            self.stray_share *= 1 - 1 / STRAYS_LAST
        if self.is_tight and self.rate and self.latency * self.rate < 1:
            # Only the reply proves that a call has arrived. Count from it, as far as is cheap.
            head_start = self.latency * self.latency * self.rate
            self.next_at = max(self.next_at, at - head_start + 1 / self.rate)

    def refused(
        self, at: float, left_at: float, number: int, sent: int, asked: float, is_explained: bool
    ) -> None:
        """Take in a refusal that asked for a wait, or for 0. `sent` calls have left so far."""
        self._time(at - left_at)
        gap = 1 / self.rate if self.rate else 0.0
        if asked:
            self.blocked_until = max(self.blocked_until, at + asked)
            waited = at - self.refused_at if self.strikes and number > self.cut else 0.0
            if self.plateau and not self.strikes and asked < gap:  # It comes on top of the gap.
                waited = gap
            self.longest_asked = max(self.longest_asked, waited + asked)
        if number <= self.cut:
            return
        if self.strikes:
            self.backoff = min(2 * self.backoff, max(LONGEST_BACKOFF, gap))
        else:
            self.refused_at, self.is_lesson = at, False
            self.backoff = 0.05 if is_explained else self._first_backoff(at, gap)
        self.strikes, self.cut, self.is_probing = self.strikes + 1, sent, False
        self.trip, self.is_bare = at - left_at, not asked
        self.is_lesson = self.is_lesson or not is_explained
        if not asked or self.strikes > 2:
            self.blocked_until = max(self.blocked_until, at + self.backoff)

    def report(self) -> float | None:
        """Return the rate, if calls are paced."""
        return self.rate or None

    def _time(self, latency: float) -> None:
        self.latency += (latency - self.latency) / (8 if self.has_heard else 1)
        self.has_heard = True

    def _first_backoff(self, at: float, gap: float) -> float:
        if not self.plateau:
            return max(0.2, self.latency, min(1.0, self.count / 50))
        return max(gap, min(self.downtime / 2, (at - self.since) / 50), 0.02)

    def _recover(self, at: float, left_at: float) -> None:
        strikes, self.strikes = self.strikes, 0
        if not self.is_lesson:
            return
        downtime, span, count = left_at - self.refused_at, left_at - self.since, self.count
        is_brief = strikes == 1 and downtime < 2 + span / 20
        may_be_stray = self.is_bare and strikes <= 2
        if may_be_stray and self.leeway >= strikes:
            self.leeway -= strikes
            return
        self.since, self.count = left_at, 0
        # A long window looks like an outage too, but comes again.
        is_long = strikes > 3 and downtime > max(OUTAGE, 3 * self.longest_downtime)
        is_long = is_long and downtime * (self.rate or UNLIMITED) > 20
        had_outage, self.had_outage = self.had_outage, is_long
        if is_long and not had_outage:
            return
        self.longest_downtime = max(self.longest_downtime, downtime)
        if not (self.measured or had_outage) and downtime >= 1 and count < min(50, 2 * span):
            # So few may only mean that the quota had been spent before we came. Start again.
            self.rate, self.measured = 1.0, max(count, 1) / span
            return
        is_first, finds_strays = not self.plateau, self._doubt(count, may_be_stray)
        # Refusals that went on for a while may have been a blip: keep the old rate in sight.
        may_be_blip = self.is_sure and self.plateau > 1 and not is_brief
        earlier = self.plateau if may_be_blip else self.best / 2
        plateau, horizon = self._measure(count, span, is_brief)
        self.plateau, self.is_sure = max(plateau, self._slowest()), horizon >= HORIZON
        self.best = max(self.plateau if self.is_sure else 0.0, earlier)
        # Each refusal costs a few round trips and its downtime, which at speed are many calls.
        self.horizon = max(
            horizon * max(1.0, self.plateau * self.trip / 4),
            min(count, (20 if self.longest_asked else 3) * self.plateau * downtime),
        )
        # The first probes came too seldom to measure anything but a lower bound.
        self.progress, self.downtime = 1.0 if is_first and plateau > 1 else 0.0, downtime
        if finds_strays:  # Take back the cuts that they caused, from the steep part of the curve.
            self.progress = 2.7
        self._follow_curve()
        self.next_at = left_at + 1 / self.rate

    def _doubt(self, count: int, may_be_stray: bool) -> bool:
        """Count a lesson that came below a rate that had been accepted. Say if strays are found."""
        if not may_be_stray or self.progress >= 1 or not self.plateau:
            self.doubts, self.doubted_calls = self.doubts / 2, self.doubted_calls / 2
            return False
        # Refusals in quick succession are what a lowered limit brings.
        self.doubts += min(1.0, count / 10) / (2 if self.is_tight else 1)
        self.doubted_calls += count
        if self.doubts < DOUBTS:
            return False
        self.stray_share, self.leeway = self.doubts / self.doubted_calls, LEEWAY
        self.doubts = self.doubted_calls = 0.0
        return True

    def _measure(self, count: int, span: float, is_brief: bool) -> tuple[float, float]:
        """Return the new plateau and horizon. A doubtful plateau is left behind sooner."""
        before, measured = self.measured, max(count, 1) / max(span, 0.001)
        self.measured, horizon = measured, min(HORIZON, DOUBTFUL + 8 * count)
        guessed = GUESSED if measured > 1 else horizon  # Slow calls are too few to spare refusals.
        if not self.plateau:
            self.is_tight = count <= 2
            if self.is_tight:
                return measured, guessed
            if is_brief:
                return max(measured, 0.4 * self.recent if self.recent > 50 else 0.0), DOUBTFUL
            can_spare_refusals = measured > 1 or (self.longest_asked and count >= 30)
            return measured, 2 * DOUBTFUL if can_spare_refusals else horizon
        if self.longest_asked and self.rate > measured and not self.is_tight:
            # The wait asked for may be far longer than was needed, which spoils the measurement.
            return math.sqrt(self.rate * math.sqrt(self.rate * measured)), horizon
        if count < 10 and not self.is_tight:
            return math.sqrt(measured * min(max(before, measured), 3 * measured)), horizon
        if count < 10:
            return measured, max(guessed, self.horizon / 4)
        if not is_brief:  # Far up the curve, the mean lags behind a limit that has been raised.
            lag = max(1.0, self.rate / measured) if self.progress > 2.5 else 1.0
            return measured * math.sqrt(math.sqrt(lag)), horizon
        # Room that went unused early on is lost, so the truth is nearer to where the rate ended.
        if self.is_tight:
            return max(measured, 0.97 * self.rate), horizon
        if self.progress > 2.5 and self.is_sure:
            return max(measured, 0.7 * self.rate), 3 * DOUBTFUL
        return measured + min(max(0.0, self.rate - measured), measured / 3) / 4, horizon

    def _slowest(self) -> float:
        # No gap need be longer than refusals have ever asked callers to stay away.
        return 1 / min(self.longest_asked or LONGEST_GAP, LONGEST_GAP)

    def _follow_curve(self, fastest: float = math.inf) -> None:
        past = self.progress - 1
        self.rate = self.plateau * (1 + 0.15 * past * past * past + 0.01 * self.progress)
        self.rate = max(min(self.rate, fastest), self._slowest())
        if self.rate > 1000 * self.plateau:  # The limit has gone.
            self.rate = self.plateau = self.best = self.measured = 0.0
