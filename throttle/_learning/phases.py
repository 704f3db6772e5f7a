"""A learner is in one of two phases: a calm, in which it dares ever more, or a stop."""

from __future__ import annotations

from dataclasses import dataclass

from .._model.allowance import Bucket, Gate
from .evidence import WINDOWS, Heard
from .hidden import HORIZON, Model, Pace, Refusals, Slots, Window

# Stretching: by 1 + STRETCH * progress ** 3, where a model's horizon of calls is a progress of 1.
STRETCH = 0.05
_REGAIN = 90.0  # seconds that are worth as much, where calls are few
_MOST_HASTE = 6  # times the progress of a call, however slow they are
_OVERDUE = 1.4  # A well tried model that is not refused by this progress is likely too low,
_HURRY = 5  # so it is stretched this many times faster.

# Doubtful refusals.
_RUN = 3.0  # of them is no chance
_EXCUSED = 0.25  # of one by each acceptance, so that a server may be flaky up to one call in five
_MANY_STRAYS = 5  # in one calm, which is more than the run that begins a stop
_DUE = 0.8  # From this progress on, one of them is what a stretched model is expected to meet.

_WINDOW_GROWTH = 2.5  # of the backoff, which is about the step from one usual window to the next
_DOUBTFUL_GROWTH = 1.4  # of the backoff, so that the end of an outage is noticed soon
_LONGEST_DOUBTFUL_BACKOFF = 15.0
_LONGEST_BACKOFF = 3600.0


@dataclass(slots=True)
class Calm:
    """Calls are being accepted."""

    progress: float = 0.0
    suspicion: float = 0.0  # recent doubtful refusals
    strays: int = 0  # those that taught nothing

    @property
    def stretch(self) -> float:
        """The factor by which the model is exceeded, in case the limit has risen."""
        return 1 + STRETCH * self.progress**3

    @property
    def is_stretched(self) -> bool:
        """Whether a refusal now would be the stretch's doing, and not the model's."""
        return self.stretch >= 1 + STRETCH / 2

    def excuse(self) -> None:
        """Count an accepted call against the doubtful refusals before it."""
        self.suspicion = max(0.0, self.suspicion - _EXCUSED)

    def takes_for_chance(self, before: Calm | None) -> bool:
        """Count a doubtful refusal, and say whether to overlook it.

        `before` is the previous calm, if it was such refusals that taught the model.
        """
        if before and self.progress > _DUE and not self.strays:
            return False
        self.suspicion, self.strays = self.suspicion + 1, self.strays + 1
        # Going slower ends them if they are a limit's. If that has been tried, they are not.
        is_worth_slowing = before and before.strays < _MANY_STRAYS <= self.strays
        return self.suspicion < _RUN and not is_worth_slowing

    def advance(self, horizon: float, since_last: float) -> None:
        """Stretch the model for one accepted call."""
        for_time = min(since_last / _REGAIN, _MOST_HASTE / max(HORIZON, horizon))
        has_risen = self.progress > _OVERDUE and horizon >= HORIZON / 2
        self.progress += max(1 / horizon, for_time) * (_HURRY if has_risen else 1)


@dataclass(slots=True)
class Stop:
    """Calls are being refused. It keeps how things were before, and learns afresh from there."""

    began: float
    calm: Calm
    calm_began: float
    model: Model | None
    refusals: Refusals | None
    caller: int  # who has had all the refusals, or 0
    is_doubtful: bool
    is_unprovoked: bool  # whether it came after a quiet time, and so not for going too fast
    is_penalty: bool
    gate: Gate
    earlier_rounds: Refusals | None = None  # without the one that is still coming in
    round_size: int = 0
    backoff: float = 0.0
    asked: float = 0.0  # the longest wait

    def plan_probe(
        self, heard: Heard, model: Model | None, refusals: Refusals | None, trip: float
    ) -> None:
        """Let one call go after a backoff, and another after each trip that brings no refusal."""
        if self.is_doubtful:
            backoff = min(max(trip, _DOUBTFUL_GROWTH * self.backoff), _LONGEST_DOUBTFUL_BACKOFF)
        elif isinstance(model, Pace) and refusals:
            # First the pace's own gap, and then as long as room has ever taken to come back.
            gap = min(1 / model.rate, max(refusals.longest_wait, 1))
            backoff = max(trip, gap, 2 * self.backoff, refusals.longest_wait if self.backoff else 0)
        else:  # Only a window that has been found already says by itself when to try again.
            is_known = isinstance(self.model, Window) and not self.backoff
            backoff = max(
                trip if is_known or not model else WINDOWS[0], _WINDOW_GROWTH * self.backoff
            )
        awaits_slot = isinstance(model, Slots) and not self.is_doubtful
        self.backoff = backoff = 0.0 if heard.wait or awaits_slot else backoff
        self.gate.bucket = Bucket(0, heard.at + min(backoff, _LONGEST_BACKOFF), 1 / trip, 0, True)
