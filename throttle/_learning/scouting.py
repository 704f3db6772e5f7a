"""Scouts: while calls are held back, one that differs from those that were refused may go ahead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import tuning
from .backoff import Episode
from .limits import SCOUT, Bucket, LearnedLimit

ANYONE = [0]  # as the features of which a scout must lack one. No call has this.


@dataclass(slots=True)
class Scouting:
    """`common` has the features of the calls that a limit has refused, as far as all had them."""

    common: list[int] | None = None
    latest: list[int] | None = None  # the same, of the latest episode alone
    turn: Bucket = field(default_factory=lambda: Bucket(1, 0, 1 / tuning.FIRST_PATIENCE, 1))

    def narrow(self, features: Sequence[int]) -> None:
        """Keep only the features that this call has too."""
        self.common = self._shared_with(features)

    def follow(self, episode: Episode) -> None:
        """Take in an episode that has ended. One says too little of which features matter."""
        self.common = self.latest and [each for each in self.latest if each in episode.common]
        self.latest = episode.common

    def limits(self, episode: Episode | None, is_foreseen: bool) -> list[LearnedLimit]:
        """Return the scouts' limit, if any may go. `episode` is the one that holds calls back."""
        if episode is None:
            marks = self.common or []
        elif episode.is_asked and episode.scouts >= tuning.SCOUTS_PER_WAIT:
            marks = []
        elif episode.is_long and episode.rounds == 1 and episode.common and not is_foreseen:
            marks = ANYONE  # The first refusals may have come together by chance.
        elif len(episode.callers) > 1:
            marks = episode.common
        else:
            marks = [each for each in self.latest or () if each in episode.common]
        return [LearnedLimit(SCOUT, self.turn, marks=marks)] if marks else []

    def _shared_with(self, features: Sequence[int]) -> list[int]:
        return [each for each in features if self.common is None or each in self.common]
