"""Scouts: while calls are held back, one that differs from those that were refused may go ahead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import tuning
from .backoff import Stop
from .gates import SCOUT, Bucket, Gate

ANYONE = [0]  # as the features of which a scout must lack one. No call has this.


@dataclass(slots=True)
class Scouting:
    """`common` has the features of the calls that a limit has refused, as far as all had them."""

    common: list[int] | None = None
    latest: list[int] | None = None  # the same, of the latest stop alone
    turn: Bucket = field(default_factory=lambda: Bucket(1, 0, 1 / tuning.FIRST_PATIENCE, 1))

    def narrow(self, features: Sequence[int]) -> None:
        """Keep only the features that this call has too."""
        self.common = self._shared_with(features)

    def follow(self, stop: Stop) -> None:
        """Take in a stop that has ended. One says too little of which features matter."""
        self.common = self.latest and [each for each in self.latest if each in stop.common]
        self.latest = stop.common

    def gates(self, stop: Stop | None, is_foreseen: bool) -> list[Gate]:
        """Return the scouts' gate, if any may go. `stop` is the one that holds calls back."""
        if stop is None:
            marks = self.common or []
        elif stop.is_asked and stop.scouts >= tuning.SCOUTS_PER_WAIT:
            marks = []
        elif stop.is_long and stop.rounds == 1 and stop.common and not is_foreseen:
            marks = ANYONE  # The first refusals may have come together by chance.
        elif len(stop.callers) > 1:
            marks = stop.common
        else:
            marks = [each for each in self.latest or () if each in stop.common]
        return [Gate(SCOUT, self.turn, marks=marks)] if marks else []

    def _shared_with(self, features: Sequence[int]) -> list[int]:
        return [each for each in features if self.common is None or each in self.common]
