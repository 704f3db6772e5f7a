"""The models of a limit that only refusals reveal, and the choice among them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from .._model import causes
from .._model.allowance import UNLIMITED, Bucket, Gate
from .evidence import JITTER, WINDOWS, Heard

# A horizon is the calls after which a model is doubted again. It sets the share that is refused.
FIRST_HORIZON = 12.0
HORIZON = 700.0
_NEW_SLOTS_HORIZON = 75.0  # A first count of slots is often one short.

_FEW = 5  # calls, which are too few to tell a window from a gap between calls
_LATE = 4 * JITTER  # seconds, by which a reply is slower than any usual one
_SHORTEST_FIRST_GAP = 0.2  # seconds. Stretching soon finds a shorter one.
_SLOT_WAIT = 5  # seconds. A vendor that asks for longer is not waiting for a call to end.
_SHORT_OF = 0.8  # of what a window allowed: a refusal before that much is a failure of the model
_WINDOW_PER_WAIT = 2.4  # A window far longer than any wait has been is a coincidence.
_GAP_PER_WAIT = 1.15  # A wait is asked for some way into the gap that was needed.
_MOST_FAILURES = 2
_BORNE_OUT = 0.9  # of a stretch. The history cannot count more exactly than that.
_DEEPEST_CUT = 0.7  # of a pace, where there is no good measurement
_PENALTY_CUT = 0.5
_PENALTIES_APART = 5  # times their length
_HEADROOM = 0.97  # of a measured pace, so that the vendor's bucket fills a little


@dataclass(slots=True)
class Lesson:
    """A stop so far, and the calm before it, which had `calls` in `seconds`."""

    heard: Heard  # its latest refusal
    calls: int
    seconds: float
    stretch: float  # that the model had reached
    refused_for: float  # how long there has surely been no room
    crowd: int  # calls that were accepted just before it, which may be the whole reason
    asked: float  # the longest wait that it has asked for
    is_penalty: bool  # whether its wait is always the same, and so no measure of the rate


@dataclass(slots=True)
class Refusals:
    """What all refusals so far have in common."""

    # For each of WINDOWS, the fewest calls in it that have met one.
    in_window: list[float] = field(default_factory=lambda: [UNLIMITED] * len(WINDOWS))
    in_flight: float = UNLIMITED  # the same, for calls in flight
    rounds: int = 0  # Refusals that were on their way together are one round.
    failures: int = 0  # of the window model
    longest_wait: float = 0.0  # from one of them until there was room

    def window_rule(self) -> tuple[float, int]:
        """Return the count and the window of the most generous rule that explains them."""
        rules = zip(self.in_window, WINDOWS, strict=True)
        return max(rules, key=lambda rule: (rule[0] >= _FEW, rule[0] / rule[1]))

    def and_one(self, heard: Heard, at: float, in_flight: float, stretch: float) -> Refusals:
        """Return these with a round more, in which there was no room `at` that time."""
        counts = [
            min(fewest * max(1, stretch * _BORNE_OUT), heard.history.count(at - window))
            for fewest, window in zip(self.in_window, WINDOWS, strict=True)
        ]
        in_flight = min(math.floor(self.in_flight * stretch), in_flight)
        return replace(self, in_window=counts, in_flight=in_flight, rounds=self.rounds + 1)


@dataclass(slots=True)
class Slots:
    """Hypothesis: calls are refused only when `count` others are in flight.

    A refusal with far fewer disproves it, and so does an acceptance with far more.
    """

    count: float
    horizon: float

    @staticmethod
    def explains(refusals: Refusals, most_accepted: float) -> bool:
        return refusals.in_flight >= 1 and most_accepted <= refusals.in_flight + 1

    def __str__(self) -> str:
        return f"{self.count:.0f} at once"


@dataclass(slots=True)
class Window:
    """Hypothesis: `count` calls in one of the usual windows, at whatever pace.

    The true rule is among those that explain every refusal, so obey the most generous of them. A
    wrong one is soon refused, and drops out. Bursts stay allowed, and idle time needs no care.
    """

    count: float
    window: float
    gate: Gate
    horizon: float

    @classmethod
    def of(cls, count: float, window: float, heard: Heard, horizon: float) -> Window:
        log = heard.history.as_log(count, window + JITTER, heard.at)
        return cls(count, window, Gate(causes.PACE, log=log), horizon)

    @property
    def rate(self) -> float:
        return self.count / self.window

    def stretch(self, factor: float) -> None:
        assert self.gate.log
        self.gate.log.size = max(self.count, math.floor(self.count * factor * _HEADROOM))

    def hear(self, heard: Heard) -> None:
        assert self.gate.log
        heard.recount_in(self.gate.log, 1)

    def due_after(self, calls: int, at: float) -> float:
        assert self.gate.log
        windows, last = divmod(calls - 1, self.count)
        return self.gate.log.due(at, last + 1, 0) + windows * self.gate.log.span

    def __str__(self) -> str:
        return f"about {self.count:.0f} in {self.window} s"


@dataclass(slots=True)
class Pace:
    """Hypothesis: room comes back evenly, at `rate`, and idle time saves up a burst.

    No limit refuses an even pace that is slow enough, so this is also the model of last resort.
    """

    rate: float
    gate: Gate
    horizon: float
    rested_at: float = -1.0  # when the gate was last full, so that callers set the pace

    @classmethod
    def of(cls, rate: float, depth: float, at: float, horizon: float = FIRST_HORIZON) -> Pace:
        bucket = Bucket(0.0, at, rate, max(1.0, math.floor(depth)))
        return cls(rate, Gate(causes.PACE, bucket), horizon)

    def stretch(self, factor: float) -> None:
        assert self.gate.bucket
        self.gate.bucket.rate = self.rate * factor

    def hear(self, heard: Heard) -> None:
        bucket = self.gate.bucket
        assert bucket
        is_late = heard.counted_by() > heard.departure.at + _LATE
        if bucket.size == 1 and is_late and not heard.is_refusal:  # It would crowd the next call.
            bucket.opens = max(bucket.opens, heard.counted_by())
        if heard.history.count(heard.departure.at - (bucket.size + 1) / bucket.rate) <= 1 or (
            bucket.size > 1 and bucket.level >= bucket.size - 1
        ):
            self.rested_at = heard.departure.at

    def give_back(self) -> None:
        """Let another call go at once: a limit will refuse that too, and chance will not."""
        assert self.gate.bucket
        self.gate.bucket.level += 1

    def restart(self, probe_at: float) -> None:
        """Let a probe go without waiting for a pace that may be too slow."""
        assert self.gate.bucket
        self.gate.bucket.level, self.gate.bucket.opens = 1, probe_at

    def due_after(self, calls: int, at: float) -> float:
        assert self.gate.bucket
        return at + max(0.0, calls - self.gate.bucket.level_at(at)) / self.rate

    def corrected(self, lesson: Lesson) -> tuple[float, float]:
        """Return the rate and the depth that a stop suggests."""
        assert self.gate.bucket
        depth, tried = self.gate.bucket.size, self.rate * lesson.stretch
        if depth > 1 and lesson.crowd > 1 + 4 * JITTER * tried:  # It was a burst that was refused.
            return self.rate, min(depth - 1, lesson.crowd)
        # From one refusal to the next, what was accepted is the rate, unless room went unused.
        rate = lesson.calls / lesson.seconds
        if self.rested_at > lesson.heard.at - lesson.seconds or (depth < _FEW < lesson.stretch):
            rate, depth = max(rate, _DEEPEST_CUT * tried), depth * _DEEPEST_CUT
        elif lesson.stretch > (1 / _HEADROOM if depth < _FEW else _FEW):
            rate = math.sqrt(rate * tried)
        if depth == 1 and lesson.calls > _FEW:  # With no burst, every late call loses room.
            rate = max(rate, _HEADROOM * self.rate)
        return min(rate, tried) * _HEADROOM, depth

    def __str__(self) -> str:
        return f"about {self.rate:.3g} a second"


Model = Slots | Window | Pace


def has_failed(model: Model | None, heard: Heard) -> bool:
    """Say whether a refusal came well within a window that had been believed."""
    if not isinstance(model, Window):
        return False
    return 0 < heard.history.count(heard.departure.at - model.window) < _SHORT_OF * model.count


def choose(old: Model | None, refusals: Refusals, most_accepted: float, lesson: Lesson) -> Model:
    """Return the model to go on with: slots, a window, or else a pace. `old` is from before."""
    heard, (count, window) = lesson.heard, refusals.window_rule()
    may_be_slots = Slots.explains(refusals, most_accepted) and heard.wait <= _SLOT_WAIT
    if may_be_slots and refusals.rounds > 1 and not (lesson.crowd and refusals.in_flight < _FEW):
        return Slots(refusals.in_flight, HORIZON if isinstance(old, Slots) else _NEW_SLOTS_HORIZON)
    if lesson.is_penalty and lesson.calls > 2 and old and not isinstance(old, Slots):
        was_stretched = lesson.stretch * _HEADROOM > 1  # The old rate itself was not to blame.
        rate = old.rate * (1 if was_stretched else _PENALTY_CUT)
        return Pace.of(rate, 1, heard.at, max(HORIZON, _PENALTIES_APART * rate * heard.wait))

    longest_wait = max(refusals.longest_wait, lesson.refused_for, heard.wait)
    rate, depth, horizon, is_even = _pace_after(old, lesson, longest_wait)
    if isinstance(old, Window) and old.window == heard.wait < window and lesson.calls >= _FEW:
        # A whole window more is asked for, after one that was obeyed: its calls were carried over.
        refusals.failures, depth = _MOST_FAILURES, 1
    is_window = count >= _FEW and refusals.failures < _MOST_FAILURES and not is_even
    if is_window and window <= _WINDOW_PER_WAIT * (longest_wait + 1):
        horizon = max(count, FIRST_HORIZON) if may_be_slots else HORIZON
        return Window.of(math.floor(count), window, heard, horizon)
    if count >= _FEW and (is_window or old is None):
        rate = max(rate, count / window)
    if lesson.calls > 1 or lesson.asked or not rate:
        rate = max(rate, _slowest_rate(old, lesson, longest_wait))
    return Pace.of(rate, depth, heard.at, horizon)


def _slowest_rate(old: Model | None, lesson: Lesson, longest_wait: float) -> float:
    """Return a floor for a pace: no gap need be much longer than room has taken to come back."""
    if lesson.asked:
        return 1 / max(_GAP_PER_WAIT * longest_wait, 1)
    rate = 1 / max(2 * longest_wait, 1)  # Probes double their backoff, so that is all they show.
    return min(rate, _HEADROOM * old.rate) if isinstance(old, Pace) else rate


def _pace_after(
    old: Model | None, lesson: Lesson, longest_wait: float
) -> tuple[float, float, float, bool]:
    """Return the rate, depth and horizon of a pace, and whether room seems to come back evenly."""
    heard, measured = lesson.heard, lesson.calls / lesson.seconds
    horizon = min(max(2.0 * lesson.calls, FIRST_HORIZON), HORIZON)
    if isinstance(old, Pace):
        rate, depth = old.corrected(lesson)
        rate = rate if lesson.calls > 1 or heard.wait else max(rate, _DEEPEST_CUT * old.rate)
        horizon = min(math.sqrt(2 * horizon * max(horizon, old.horizon)), HORIZON)
        is_soon_back = max(lesson.refused_for, longest_wait - 1) * old.rate < _FEW
        return rate, depth, horizon, is_soon_back or lesson.calls == 1
    if isinstance(old, Window):
        is_trickle = 0 < lesson.calls < old.count / 2 and (longest_wait - 1) * measured < _FEW
        is_even = is_trickle and has_failed(old, heard)
        rate = measured if is_even else max(measured, _DEEPEST_CUT * old.rate)
        return rate, old.count / 2, horizon, is_even
    depth = heard.history.count(heard.departure.at - 1)
    rate = max(depth, 1) / max(1.0, lesson.asked or 2 * lesson.refused_for)
    if not lesson.asked:  # Room that is back within a second shows the gap that is needed.
        rate = max(rate, 1 / max(2 * lesson.refused_for, _SHORTEST_FIRST_GAP))
    # A few calls in a row may only have been too close together.
    return rate, depth, FIRST_HORIZON, depth < _FEW and lesson.refused_for < 1 and heard.wait <= 1
