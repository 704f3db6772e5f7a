"""Who goes first. No I/O and no sleeping happen here.

A caller stands in its key's line by priority and then arrival. From the front it goes on to take
turns with other keys at each parent. If a level refuses it, it leaves the lines above that one,
so a key that its own limit stops holds up nobody.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import takewhile

from .._model.errors import StoreUnavailable
from .._model.operations import Refusal
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .places import (
    HAS_TURN,
    Entry,
    Line,
    LinesByKey,
    Place,
    PlaceState,
)


class Lines(Guarded):
    """The one lock over all lines, since a call's path can cross several limiters.

    `away` has the places set aside for each event loop that is not running.
    """

    def __init__(self) -> None:
        super().__init__()
        self.after_fork()

    def after_fork(self) -> None:
        self.away: dict[object, list[Place]] = {}
        self.mixed: set[Line] = set()  # those with callers of several loops, or threads too
        self._running: Place | None = None  # whose own caller holds the lock, and needs no waking

    def join(self, place: Place, blocked_loop: object) -> None:
        """Put `place` in its first line. `blocked_loop` cannot run until its caller is done."""
        with self.lock:
            if blocked_loop is not None:
                self.away.setdefault(blocked_loop, [])
            self._running = place
            self._go_on(place)
            self._running = None

    def check_in(self, place: Place) -> bool:
        """Note that the caller is running. Say whether it is to ask the store now."""
        with self.lock:
            self._running = place
            if self.away:
                self.hear_from(place.sleeper.loop)
            if place.state == PlaceState.RESTING:
                place.state = PlaceState.QUEUED
                self._go_on(place)
            self._running = None
            if place.state not in HAS_TURN:
                return False
            place.state, place.dismissal, place.expected = PlaceState.ASKING, None, real_seconds()
            return True

    def lines_led_by(self, place: Place) -> int:
        """Count the lines, from its first on, that the caller alone is at the front of."""
        with self.lock:
            return len(list(takewhile(lambda line: line.is_led_by(place), place.path)))

    def note_sent(self, place: Place) -> None:
        """Note that nobody can overtake the caller's question now, so that the next may ask."""
        with self.lock:
            place.state = PlaceState.SENT if place.state == PlaceState.ASKING else place.state
            for line in place.path[:]:
                if line.width > 1:
                    self.advance(line)

    def stall(self, place: Place, depth: int, refusal: Refusal, due: int, nap: float) -> bool:
        """Record a refusal that blocks `depth` lines. Say whether the caller is to wait it out."""
        with self.lock:
            if place.state not in HAS_TURN:  # It was passed over meanwhile.
                return False
            for line in place.path[depth:]:
                if line.refusal is None:
                    line.flow(place.fates is not None)
            self._retreat(place, depth)
            place.state, place.expected = PlaceState.RESTING, real_seconds() + nap
            for line in place.path:
                line.block(refusal)
            self._recall_others(place)
            for at, line in enumerate(place.path):
                if len(line.through) > 1:
                    self._recall(place, at)
                    break
            for line in place.path[:]:
                self.advance(line)
            if place.state == PlaceState.RESTING:
                for line in place.path:
                    line.turn_away_until(due)
            return place.state == PlaceState.RESTING

    def leave(self, place: Place, has_passed: bool = False) -> None:
        """Take `place` out, and let the next move up. It can be repeated, after an interrupt."""
        with self.lock:
            was_sent, place.state = place.state == PlaceState.SENT, PlaceState.GONE
            if was_sent and not has_passed:
                self._recall_others(place)
            if has_passed:
                for line in place.path:
                    line.flow(place.fates is not None)
                    if entry := line.through.pop(place, None):
                        line.turn = max(line.turn, entry.turn)
            self._retreat(place, 0)

    def fail(self, place: Place, fate: Hashable, error: StoreUnavailable) -> None:
        """Give a caller's error to those behind it who share its `fate`, and would time out."""
        with self.lock:
            for line in place.path:
                for member in line.members:
                    if fate in (member.fates or ()):
                        member.dismissal = error
                        member.sleeper.wake()

    def wake(self, table: LinesByKey, key: Hashable, but: int = 0) -> None:
        """Have those at the front of a key's lines ask again, `but` for the one of that order."""
        with self.lock:
            for line in table.get(key, {}).values():
                line.due = None
                for place in line.through:
                    if place.order != but:
                        self._wake(place)

    def wake_all(self, table: LinesByKey, everyone: bool = False) -> None:
        """Wake the front of each of a limiter's lines, or `everyone` in them."""
        with self.lock:
            for key, lanes in list(table.items()):
                self.wake(table, key)
                if everyone:
                    for line in lanes.values():
                        for place in line.members:
                            place.sleeper.wake()

    def count(self, table: LinesByKey, key: Hashable, own_only: bool = False) -> int:
        """Count a key's waiting callers, with those of the limiters within it or without."""
        with self.lock:
            members = [
                line.members
                for lane, line in table.get(key, {}).items()
                if not (own_only and lane.is_for_turns)
            ]
            return len(members[0]) if len(members) == 1 else len(set().union(*members))

    def waiters(self, table: LinesByKey) -> list[tuple[Hashable, int, str]]:
        """Return each key that has waiters, how many, and what stops most of them."""
        with self.lock:
            return [(key, self.count(table, key), self.reason(table, key)) for key in table]

    def reason(self, table: LinesByKey, key: Hashable) -> str:
        """Return what stops the longest of a key's blocked lines, or ""."""
        with self.lock:
            stopped = [line for line in table.get(key, {}).values() if line.last_refusal]
            longest = max(stopped, key=lambda line: len(line.members), default=None)
            return longest.last_refusal.reason if longest and longest.last_refusal else ""

    def hear_from(self, loop: object) -> None:
        """Note that `loop` is running, so that its callers have their places back."""
        with self.lock:
            places = [place for place in self.away.pop(loop, ()) if place.state != PlaceState.GONE]
            for place in places:
                place.path[0].enqueue(Entry(-place.priority, 0.0, place.order, place))
            for line in {place.path[0]: None for place in places}:
                self.advance(line)

    def advance(self, line: Line) -> None:
        """Let through as many as there is room for, and swap the front for a better caller."""
        if self.away:
            for place in [each for each in line.through if each.sleeper.loop in self.away]:
                self._set_aside(place)
        while best := line.best_waiting():
            place = best.place
            if place.sleeper.loop in self.away:
                self._set_aside(place)
            elif line.has_room():
                line.let_through(best)
                self._go_on(place)
            elif line.width == len(line.through) == 1:
                ((front, entry),) = line.through.items()
                if front.state in (PlaceState.ASKING, PlaceState.SENT) or entry < best:
                    return
                self._recall(front, front.path.index(line))
            else:
                return

    def _go_on(self, place: Place) -> None:
        """Take a place that is through its path into the next line, or give it its turn."""
        if len(place.path) == len(place.stops):
            place.state, place.expected = PlaceState.CALLED, math.inf
            self._wake(place)
            return
        stop, loop, turn = place.stops[len(place.path)], place.sleeper.loop, 0.0
        line = stop.line() or Line(stop, loop)
        if place.path:
            # Fair queueing: a key's next turn is one cost after its last, or after the present.
            where, last = place.path[-1].last_turn
            turn = max(line.turn, last if where is line else 0.0) + stop.weight
            place.path[-1].last_turn = (line, turn)
        place.path.append(line)
        place.expected = math.inf
        stop.table.setdefault(stop.key, {})[stop.lane] = line
        line.add(place, stop)
        line.enqueue(entry := Entry(-place.priority, turn, place.order, place))
        if loop is not line.loop:
            self.mixed.add(line)
        self.advance(line)
        if line.due is not None and place.entry is entry:
            line.turn_away_until(line.due)

    def _retreat(self, place: Place, depth: int) -> None:
        """Take a place out of the lines of its path from `depth` on."""
        left, entry = place.path[depth:], place.entry
        place.state = PlaceState.GONE if place.state == PlaceState.GONE else PlaceState.QUEUED
        if left:
            place.entry = None
        for at, line in enumerate(left, depth):
            unused = line.through.get(place) or (entry if line is left[-1] else None)
            where, last = place.path[at - 1].last_turn
            if at and unused and where is line:  # Its key keeps the turn that it did not use.
                place.path[at - 1].last_turn = (
                    line,
                    min(last, unused.turn - place.stops[at].weight),
                )
            line.remove(place)
        # The lowest first, so that a key's next caller is in time for its turn above.
        for line in left:
            self.advance(line)
        for line in left:
            self._drop_if_empty(line)
        del place.path[depth:]

    def _recall(self, place: Place, depth: int) -> None:
        """Put a place that is through a line back in that line's queue."""
        line = place.path[depth]
        if place.state == PlaceState.RESTING:
            place.sleeper.wake()
        self._retreat(place, depth + 1)
        line.enqueue(line.through.pop(place))

    def _recall_others(self, place: Place) -> None:
        """Take back all who are at the front beside `place`, and let in none until they are back.

        A process has one ticket, so one of them may have been refused and have no claim to go next.
        """
        for line in place.path:
            line.is_regrouping = len(line.through) > 1
        for line in place.path[:]:
            for other in [each for each in line.through if each is not place]:
                if other in line.through and other.state not in (
                    PlaceState.ASKING,
                    PlaceState.SENT,
                ):
                    self._recall(other, other.path.index(line))

    def _set_aside(self, place: Place) -> None:
        aside = self.away[place.sleeper.loop]
        if not aside:
            place.sleeper.nudge()  # so that one of them checks in when the loop runs again
        aside.append(place)
        first = place.path[0]
        self._retreat(place, 1)
        place.entry = None
        if first.through.pop(place, None):
            self.advance(first)

    def _wake(self, place: Place) -> None:
        if place.state not in (PlaceState.QUEUED, PlaceState.GONE) and place is not self._running:
            place.expected = min(place.expected, real_seconds())
            place.sleeper.wake()

    def _drop_if_empty(self, line: Line) -> None:
        stop = line.stop
        if not line.members and stop.line() is line:
            self.mixed.discard(line)
            del stop.table[stop.key][stop.lane]
        if not stop.table.get(stop.key, True):
            del stop.table[stop.key]


lines = Lines()
