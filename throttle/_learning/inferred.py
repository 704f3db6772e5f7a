"""The inferred limit: a model that refusals suggest, obeyed only for as long as it has earned."""

from __future__ import annotations

from dataclasses import dataclass, field

from . import tuning
from .backoff import Episode
from .limits import UNLIMITED, Bucket, Log
from .models import Concurrency, Evidence, Model, Pace, Refusals, Window, choose
from .observations import History, Observation, Timing
from .tuning import CLOSE, FEW


@dataclass(slots=True)
class Test:
    """Calls are going beyond the limit, at a `pace` that each acceptance raises by a `step`."""

    began: float
    pace: float
    step: float
    passed: int = 0
    beyond: float = 1.0  # the factor by which the calls that passed have exceeded the model


@dataclass(slots=True)
class InferredLimit:
    """A model, and its `credit`: the seconds for which it may hold calls back between two tests.

    Only a prediction that came true earns credit, and chance cannot keep that up.
    """

    model: Model
    credit: float
    left: float  # of the credit
    departed_at: float
    is_confirmed: bool = False
    has_missed: bool = False  # whether it has allowed a call that was refused, since its last test
    is_doubtful: bool = False  # whether it was refusals such as a bare 503 that taught it
    test: Test | None = None
    closed_until: float = 0.0  # as of the latest departure
    is_raised: bool = False  # by its latest test, so that a refusal is no surprise
    penalty: float = 0.0  # the silence that a refusal costs, whatever the rate was

    def due(self, at: float) -> float:
        """Return when there is room for a call."""
        return self.model.limit.due(at, {}, {})

    def expectation(self, at: float) -> tuple[float, float]:
        """Return when to expect room after a refusal, within the credit, and the gap after it."""
        model, latest = self.model, at + tuning.CREDIT_GROWTH * self.credit
        if self.penalty:
            return at + self.penalty, self.penalty
        if isinstance(model, Window):
            return min(model.due_after(1, at), latest), 0.0
        if isinstance(model, Concurrency):  # Its own limit says when.
            return at, 0.0
        gap = min(1 / model.rate, latest - at)
        return at + gap, gap

    def expects(self, seen: Observation) -> bool:
        """Say whether a single refusal is enough to believe."""
        if self.test:
            return self.test.beyond < tuning.DISPROVING or bool(self.penalty)
        # A vendor that says 503 for "too fast" also says it by chance.
        return (self.is_raised or not self.is_doubtful) and not seen.is_groups

    def pay(self, at: float) -> None:
        """Pay for the time that there has been no room, when a call has just left."""
        self.left -= max(0.0, min(self.closed_until, at) - self.departed_at)
        self.departed_at, self.closed_until = at, self.due(at)

    def note_miss(self) -> None:
        """Note that a call was refused which it allowed."""
        self.credit, self.has_missed = max(tuning.LEAST_CREDIT, self.credit / 2), True
        self.left = min(self.left, self.credit)

    def review(self, at: float, trip: float) -> None:
        """Begin a test, if the credit does not cover the wait that comes next."""
        # Any reply may free a slot.
        held_until = (
            min(self.closed_until, at) if isinstance(self.model, Concurrency) else self.due(at)
        )
        is_full = self.closed_until > self.departed_at or held_until > at
        if not self.test and is_full and held_until - self.departed_at > self.left:
            # The waits of a test come to about half the credit, however slow the limit is.
            least, most = tuning.TEST_STEPS
            pace = max(self.model.first_test_pace(trip), 1 / (most * self.credit))
            step = least if self.penalty else min(max(least, 2 / (self.credit * pace)), most)
            self.test = Test(at, pace, step)
            self.model.limit.bucket = self.model.limit.bucket or Bucket(0.0, at, pace, 1)
            self._keep_pace(at)

    def count_passed(self, seen: Observation) -> None:
        """Speed a test up, for a call that has passed it."""
        test = self.test
        if test and seen.departure.at >= test.began:
            test.passed += 1
            test.beyond = max(test.beyond, self.model.exceeded_by(seen, test.passed, test.pace))
            test.pace = min(test.pace * (1 + test.step), UNLIMITED)
            self._keep_pace(seen.at)

    def end_test(self, at: float) -> None:
        """Go back to the model as it was."""
        limit, self.test, self.departed_at = self.model.limit, None, at
        limit.bucket = (
            None
            if limit.log or not limit.bucket
            else Bucket(0, at, self.model.rate, limit.bucket.size)
        )

    def _keep_pace(self, at: float) -> None:
        bucket = self.model.limit.bucket
        assert self.test and bucket  # noqa: PT018
        bucket.spend(at, 0)
        bucket.tokens, bucket.rate = max(bucket.tokens, 0.0), self.test.pace


@dataclass(slots=True)
class Inference:
    """Tell it of each episode that has ended, and of each reply."""

    limit: InferredLimit | None = None
    refusals: Refusals = field(default_factory=Refusals)
    empty_at: float = 0.0  # the latest time at which the vendor is known to have had no room
    passed_pace: float = 0.0  # that the test which dropped the last limit had reached
    silence: float = 0.0  # that ended the latest episode
    was_crowd: bool = False  # whether it refused several calls
    disproved: float = 0.0  # the same, if a test has since shown that it said nothing of the rate

    def expectation(self, episode: Episode | None, at: float) -> tuple[float, ...]:
        """Return the same as a limit does, or nothing if there is no guess."""
        if episode and self.limit and self.is_about(episode.is_doubtful):
            return self.limit.expectation(at)
        # Each probe may be starting a penalty anew.
        is_long = episode and self.disproved and at - episode.began > tuning.SHORT_GAP
        return (at + self.disproved, self.disproved) if is_long else ()

    def is_about(self, is_doubtful: bool) -> bool:
        """Say whether the limit explains such refusals. A vendor that has a 429 needs no 503."""
        return self.limit is not None and (self.limit.is_doubtful or not is_doubtful)

    def accepted(self, seen: Observation) -> Test | None:
        """Count an acceptance. Drop the limit and return its test, if so many have passed that."""
        inferred, refusals = self.limit, self.refusals
        if refusals.rounds and seen.departure.at > self.empty_at:
            refusals.most_accepted = max(refusals.most_accepted, seen.departure.in_flight + 1)
        if inferred is None:
            return None
        inferred.count_passed(seen)
        test, saved = inferred.test, min(FEW + 2 * refusals.burst, tuning.LONGEST_TEST)
        if not test or inferred.penalty or test.beyond < tuning.DISPROVING:
            return None
        if test.passed - inferred.model.rate * (seen.at - test.began) <= saved:
            return None
        self.passed_pace = min(test.pace, seen.history.count(seen.at - 1))
        self.disproved = self.silence if self.was_crowd and not inferred.is_confirmed else 0.0
        self.limit, self.refusals = (
            None,
            Refusals(failures=refusals.failures, burst=refusals.burst),
        )
        return test

    def learn(self, episode: Episode, history: History, in_flight: Log, timing: Timing) -> bool:
        """Infer a limit from an episode, or correct the present one. Say if that predicted it."""
        old, self.silence = self.limit, episode.ended - episode.last
        closed_until = max(
            episode.last, min(episode.asked_until, episode.ended) - 1
        )  # It may be rounded up.
        calls = history.count_between(self.empty_at + tuning.FINEST, episode.last + tuning.FINEST)
        seconds = max(episode.last - self.empty_at, tuning.JITTER)
        tested = old.test.beyond if old and old.test else 0.0
        evidence = Evidence(episode, history, calls, seconds, closed_until, tested)
        self.empty_at = episode.last
        if not evidence.calls_since(-1):  # Others had spent it, which shows nothing of our pace.
            return False
        is_as_long = self.silence > tuning.SLOT_WAIT and abs(self.disproved - self.silence) < 1 / 2
        # Strays may all ask for one wait too, but they do not come in crowds.
        self.was_crowd = episode.refused > tuning.DOUBTFUL_RUN
        if is_as_long and (old is None or old.penalty):
            self.limit, self.empty_at = (_after_penalty(old, evidence, self.silence), episode.ended)
            return bool(tested)
        if old and old.is_confirmed and evidence.closed_for > 2 * old.model.longest_episode + 1:
            old.note_miss()  # It is another limit, or an incident. The backoff will do for that.
            old.end_test(episode.ended)
            return False

        if old and old.model.has_failed(evidence):
            self.refusals.failures += 1
        elif old and evidence.closed_for * old.model.rate > tuning.LONG_CLOSURE and calls >= FEW:
            # Room that stays away for many calls' worth of time is the mark of a window.
            self.refusals.failures = max(0, self.refusals.failures - 1 / 2)
        if old and isinstance(old.model, Concurrency):  # So many have been in flight, and accepted.
            self.refusals.most_accepted = max(self.refusals.most_accepted, old.model.count)
        self.refusals.add(evidence)
        model = choose(
            old.model if old else None,
            self.refusals,
            evidence,
            self._slots(evidence, in_flight, timing),
        )
        if (
            not old
            and episode.rounds == 1
            and episode.length < 2
            and model.rate < self.passed_pace / 2
        ):
            model = Pace.of(self.passed_pace, 1, episode.ended)  # It was the rush after that test.
        is_alike = bool(
            old
            and type(model) is type(old.model)
            and CLOSE < model.rate / old.model.rate < 1 / CLOSE
        )
        credit = max(tuning.LEAST_CREDIT, tuning.FIRST_CREDIT * episode.length)
        if old and is_alike and tested:
            waste = episode.length - (model.window if isinstance(model, Window) else 0)
            fewest, usual = (calls / model.rate for calls in tuning.MOST_CREDIT)
            most = max(fewest, min(usual, tuning.USUAL_CREDIT), tuning.CREDIT_PER_WASTE * waste)
            credit = max(
                credit, min((2 if old.has_missed else tuning.CREDIT_GROWTH) * old.credit, most)
            )
        elif old:
            credit = max(credit, old.credit / (1 if tested else 2))
        is_confirmed = bool(
            old and is_alike and (old.is_confirmed or (tested and not old.has_missed))
        )
        has_missed = bool(old and not tested)
        self.limit = InferredLimit(
            model, credit, credit, episode.ended, is_confirmed, has_missed, episode.is_doubtful
        )
        self.limit.is_raised = bool(old and tested and model.rate > old.model.rate)
        return is_confirmed and bool(tested)

    def note_miss(self, episode: Episode) -> None:
        """Go on after refusals that are put down to chance. A test that is running goes on too."""
        if self.limit and self.is_about(episode.is_doubtful):
            self.limit.note_miss()
            self.limit.penalty = self.disproved = 0.0

    def try_steady_pace(self, episode: Episode, history: History) -> None:
        """Now and then, see whether what looks like chance ends at the pace that is being accepted.

        That costs next to no speed, and a limit that is a little below the demand looks the same.
        """
        seconds = tuning.STEADY_TRIAL
        calls = history.count_between(episode.last - seconds, episode.last)
        is_due = episode.last > self.empty_at + 2 * seconds and calls >= tuning.MEASURABLE
        if is_due and not (self.limit and self.limit.is_confirmed):
            pace, self.empty_at = (
                Pace.of(tuning.LONE_CUT * calls / seconds, 1, episode.ended),
                episode.last,
            )
            self.limit = InferredLimit(
                pace, seconds, seconds, episode.ended, is_doubtful=episode.is_doubtful
            )

    def overlook(self, episode: Episode) -> None:
        """Go on after an episode that was no limit's doing."""
        self.empty_at += episode.length
        if self.limit and episode.length > tuning.OUTAGE:
            self.limit.end_test(episode.ended)

    def _slots(self, evidence: Evidence, in_flight: Log, timing: Timing) -> Concurrency | None:
        """Return the model of slots, if it explains every refusal and no acceptance belies it."""
        episode, count = evidence.episode, self.refusals.in_flight
        # A few calls that are refused once may only have come too close together.
        if episode.asked > tuning.SLOT_WAIT or (count < tuning.FEW and self.refusals.rounds < 2):
            return None
        is_borne_out = (
            count >= 1 and timing.at_server(self.refusals.most_accepted) <= count / CLOSE + 1
        )
        return (
            Concurrency.of(count, in_flight, timing.latency or episode.length)
            if is_borne_out
            else None
        )


def _after_penalty(old: InferredLimit | None, evidence: Evidence, penalty: float) -> InferredLimit:
    """Return a limit for a vendor whose episodes are all as long, and say nothing of its rate.

    Only an even pace is safe then. Its test is never cut short, since a burst would cost a penalty.
    """
    rate, credit, test = evidence.measured, tuning.LEAST_CREDIT, old and old.test
    if old and test:
        rate = max(old.model.rate, tuning.PENALTY_CUT * test.pace)
        credit = min(
            tuning.CREDIT_PER_WASTE * penalty, tuning.CREDIT_GROWTH * max(old.credit, penalty / 2)
        )
    elif old:
        rate, credit = tuning.DEEPEST_CUT * old.model.rate, max(credit, old.credit / 2)
    at = evidence.episode.ended
    return InferredLimit(Pace.of(rate, 1, at), credit, credit, at, old is not None, penalty=penalty)
