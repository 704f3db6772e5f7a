"""What has been seen, before anything is made of it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .._model.allowance import Log
from .._model.checks import CALLS
from .._model.operations import Departure

# The windows that people configure. Probing a finer ladder costs more refusals than it saves time.
WINDOWS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 900, 1800, 3600, 86_400)

JITTER = 0.03  # by which one request usually gains on another, on the way to the server
DELAY = 0.4  # by which it does now and then
_COLD_CALLS = 8  # The first calls open connections, so that even the quickest may arrive late.

_FINEST = 0.01  # Calls closer than this share an entry of the history.
_MOST_ENTRIES = 64  # which keeps a key within a few kilobytes


@dataclass(slots=True)
class History:
    """When the calls left that were not refused. Old entries merge, and keep the later time."""

    times: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def add(self, at: float) -> None:
        times = self.times
        if len(times) > 1 and at - times[-2] < _FINEST:
            times[-1] = at
            self.counts[-1] += 1
            return
        times.append(at)
        self.counts.append(1)
        if len(times) > _MOST_ENTRIES:
            self._thin(at)

    def remove(self, left_at: float) -> None:
        for index in range(bisect_left(self.times, left_at), len(self.times)):
            if self.counts[index]:  # Calls that left together may be in two entries.
                self.counts[index] -= 1
                return

    def count(self, since: float) -> int:
        """Return how many left after `since`."""
        return sum(self.counts[bisect_right(self.times, since) :])

    def entries(self, since: float) -> Iterator[tuple[float, int]]:
        """Yield the times and counts after `since`, oldest first."""
        first = bisect_right(self.times, since)
        return (
            each for each in zip(self.times[first:], self.counts[first:], strict=True) if each[1]
        )

    def _thin(self, at: float) -> None:
        """Merge the neighbours that are closest for their age: a quarter of them, at one go."""
        times, counts = self.times, self.counts
        gaps = {
            i: (times[i + 1] - times[i]) / (at - times[i] + 1) for i in range(0, len(times) - 1, 2)
        }
        for index in sorted(sorted(gaps, key=gaps.__getitem__)[: _MOST_ENTRIES // 4], reverse=True):
            counts[index + 1] += counts[index]
            del times[index], counts[index]

    def as_log(self, size: float, span: float, at: float, cost: float = 1) -> Log:
        """Return a log that already has the calls of the last `span`."""
        log = Log(size, span, dropped=at - span)
        for time, count in self.entries(at - span):
            log.spend(time, count * cost)
        return log


@dataclass(slots=True)
class Heard:
    """One reply, and how things stood when it came."""

    at: float
    departure: Departure
    costs: Mapping[str, int]
    is_refusal: bool
    wait: float  # that it asked for
    history: History
    flights: Log  # the calls that are unanswered
    sent: Mapping[str, int]  # totals by unit
    quickest: float  # of all replies
    strangers: int | None  # others like it on their way, if the scope had not seen it leave

    def spent_since(self, unit: str, usual: float) -> float:
        """Return the cost of the calls that left after this one."""
        then = self.departure.sent
        if unit in self.costs:
            return self.sent.get(unit, 0) - then.get(unit, 0)
        return (self.sent[CALLS] - then[CALLS]) * usual

    def average_cost(self, unit: str, usual: float) -> float:
        """Return what to take each of the other calls to cost."""
        return self.sent.get(unit, 0) / self.sent[CALLS] if unit in self.costs else usual

    def close_behind(self) -> int:
        """Count the calls that left so soon after this one that they may have overtaken it."""
        later = self.sent[CALLS] - self.departure.sent[CALLS]
        return later and max(0, later - self.history.count(self.departure.at + DELAY))

    def unanswered_since(self, since: float) -> float:
        """Count the calls that left after `since`, and have no reply yet."""
        return sum(self.flights.amounts[bisect_left(self.flights.times, since) :])

    def counted_by(self) -> float:
        """Return the time from which to count the call: a slow reply may be a late arrival."""
        if self.departure.sent[CALLS] <= _COLD_CALLS:
            return self.at
        return max(self.departure.at, min(self.at - self.quickest, self.departure.at + DELAY))

    def recount_in(self, log: Log, cost: float) -> None:
        """Take a refused call out of `log`, or move an accepted one to when it was counted."""
        log.expire(self.at)
        left_at, counted_by = self.departure.at, self.counted_by()
        if left_at > log.dropped and (self.is_refusal or counted_by > left_at + JITTER):
            log.give_back(left_at, cost)
            if not self.is_refusal:
                log.spend(counted_by, cost)
