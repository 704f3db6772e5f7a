"""The slow start, which limits only risk: how many calls may be of unknown fate at once."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._model import causes
from . import tuning
from .limits import LearnedLimit, Log


@dataclass(slots=True)
class SlowStart:
    """A refusal comes back within a trip, so only calls younger than that count."""

    log: Log = field(default_factory=lambda: Log(tuning.FIRST_CALLS, tuning.USUAL_TRIP))
    trusted: int = 0  # calls that have left since a refusal last came as a surprise
    is_quick: bool = True  # until the host shows any limit

    def limit(self) -> LearnedLimit:
        return LearnedLimit(causes.SLOW_START, log=self.log)

    def adjust(self, trip: float, room: float, has_limit: bool) -> None:
        """Allow what the calls so far have earned. `room` is what reported quotas have left."""
        if self.is_quick:
            (first, most), (early, late) = tuning.QUICK_CALLS, tuning.QUICK_ACCEPTED_PER_CALL
            size = min(first + self.trusted // early, most) + self.trusted // late
            self.log.size, self.log.span = size, tuning.QUICK_STEP
            return
        earned = self.trusted // tuning.ACCEPTED_PER_CALL_AT_A_LIMIT
        if not has_limit:
            reported = min(room // tuning.REPORTED_PER_CALL, tuning.MOST_REPORTED_CALLS)
            earned = self.trusted // tuning.ACCEPTED_PER_CALL + int(reported)
        self.log.size, self.log.span = tuning.FIRST_CALLS + earned, trip
