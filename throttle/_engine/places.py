"""One line, and a caller's place in it. Use them under the lock of `lines`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from enum import Enum, auto
from heapq import heapify, heappop, heappush
from typing import Literal, NamedTuple

from .._model import causes
from .._model.errors import StoreUnavailable
from .._model.operations import Refusal
from .._system.sleepers import Sleeper

_WIDEST = 4096


class PlaceState(Enum):
    """`Lines` makes every transition, and docs/architecture.md lists them."""

    QUEUED = auto()
    CALLED = auto()
    ASKING = auto()
    SENT = auto()
    RESTING = auto()
    GONE = auto()


HAS_TURN = (PlaceState.CALLED, PlaceState.ASKING, PlaceState.SENT)


class Lane(NamedTuple):
    """Which of a key's lines. A call that is exempt, or has a slot, waits behind no others."""

    is_exempt: bool = False
    is_nested: bool = False
    is_for_turns: bool = False  # of the keys that are within this one
    number: int = 0  # if it is for calls that are stopped while the key's others go


class Entry(NamedTuple):
    """A place's claim in one line. The least goes first."""

    rank: int  # minus the priority
    turn: float
    order: int
    place: Place


LinesByKey = dict[Hashable, dict[Lane, "Line"]]


class Stop(NamedTuple):
    """A line that a call must get through, and what the call asks of that level."""

    table: LinesByKey
    key: Hashable
    lane: Lane
    level: int
    costs: Mapping[str, int]
    slots: int = 0
    weight: float = 0.0  # how far its turn puts back the next turn of its key

    def line(self) -> Line | None:
        """Return the line, if anyone is in it."""
        lanes = self.table.get(self.key)
        return lanes.get(self.lane) if lanes else None


class Place:
    """One caller, on its way through `stops`.

    It has been let through each line of its `path`, except the last if it has an `entry` there.
    Once through them all it has its turn, and may ask the store. `deadline` is on the limiter's
    clock, and `expected` is the real time by which it should be heard from. `fates` are the
    outages that it would share, and `dismissal` tells it to stop waiting.
    """

    __slots__ = (
        *("sleeper", "stops", "priority", "order", "deadline", "fates"),
        *("state", "path", "entry", "expected", "dismissal"),
    )

    def __init__(
        self, sleeper: Sleeper, stops: list[Stop], priority: int, order: int, deadline: int | None
    ) -> None:
        self.sleeper = sleeper
        self.stops = stops
        self.priority = priority
        self.order = order
        self.deadline = deadline
        self.fates: list[Hashable] | None = None  # None if it asks without I/O
        self.state = PlaceState.QUEUED
        self.path: list[Line] = []
        self.entry: Entry | None = None
        self.expected = math.inf
        self.dismissal: StoreUnavailable | Literal["late"] | None = None

    def __lt__(self, other: Place) -> bool:
        return False  # A retried call can tie with the entry that it left behind.


class Line:
    """The callers of one key and lane. It is blocked if it has a `refusal`, and else flowing.

    Those who are `through` are at the front: asking, or on their way to a parent. A blocked line
    lets one through. A flowing line on a shared store widens, so that they ask together.
    """

    __slots__ = (
        *("stop", "members", "through", "costs", "slots", "width", "refusal", "due", "turn"),
        *("last_turn", "loop", "quiet_until", "_queue", "_deadlines", "_passes", "_last_run"),
        *("is_regrouping", "last_refusal", "blocked_by_vendor", "has_warned"),
    )

    def __init__(self, stop: Stop, loop: object) -> None:
        self.stop = stop
        self.members: dict[Place, Stop] = {}
        self.through: dict[Place, Entry] = {}
        self.costs: dict[str, int] = {}  # of all members
        self.slots = 0
        self._passes = self._last_run = 0  # since it was last blocked, and before that
        self.width = 1
        self.is_regrouping = False  # whether all who are through must be back before the next goes
        self.refusal: Refusal | None = None
        self.last_refusal: Refusal | None = None
        self.due: int | None = None  # The front is certain not to pass before this time.
        self.turn = 0.0  # that of the latest to pass
        self.last_turn: tuple[Line | None, float] = (None, 0.0)  # of its callers, in the next line
        self.loop = loop  # that of its first member
        self.quiet_until: int | None = None  # for the log
        self.has_warned = False
        self.blocked_by_vendor = 0  # the time, in all, for which refusals have held it up
        self._queue: list[Entry] = []
        self._deadlines: list[tuple[int, int, Place]] = []

    def add(self, place: Place, stop: Stop) -> None:
        """Make `place` a member."""
        self.members[place] = stop
        self._count(stop, 1)
        if place.deadline is not None:
            if len(self._deadlines) > 2 * len(self.members):
                kept = {
                    (at, order, who) for at, order, who in self._deadlines if who in self.members
                }
                self._deadlines = sorted(kept)
            heappush(self._deadlines, (place.deadline, place.order, place))

    def remove(self, place: Place) -> None:
        """Undo `add`. Its entry in the queue is dropped when it is come upon."""
        self.through.pop(place, None)
        if stop := self.members.pop(place, None):
            self._count(stop, -1)
        if len(self._queue) > 2 * len(self.members) + 32:
            queue = [entry for entry in self._queue if entry.place.entry is entry]
            heapify(queue)
            self._queue = queue

    def enqueue(self, entry: Entry) -> None:
        """Have a member wait to be let through."""
        heappush(self._queue, entry)
        entry.place.entry = entry

    def best_waiting(self) -> Entry | None:
        """Return the entry that is to be let through next."""
        queue = self._queue
        while queue and queue[0].place.entry is not queue[0]:
            heappop(queue)
        return queue[0] if queue else None

    def has_room(self) -> bool:
        """Say whether one more may go through, and would be sure to ask after those who have."""
        last = next(reversed(self.through), None)
        if last is None:
            return True
        return (
            len(self.through) < self.width
            and last.state == PlaceState.SENT
            and not self.is_regrouping
        )

    def let_through(self, entry: Entry) -> None:
        """Move a member from the queue to the front."""
        place = entry.place
        self.through[place] = entry
        place.entry = self.due = None
        self.is_regrouping = False

    def is_led_by(self, place: Place) -> bool:
        """Say whether `place` is alone at the front, with nobody better in the queue."""
        own, best = self.through.get(place), self.best_waiting()
        return own is not None and len(self.through) == 1 and (best is None or own < best)

    def top_priority(self) -> float:
        """Return the highest priority of those whose event loops run."""
        best = self.best_waiting()
        ranks = [entry.rank for entry in (*self.through.values(), *([best] if best else ()))]
        return -min(ranks, default=math.inf)

    def flow(self, may_widen: bool) -> None:
        """Note that the level had room for a caller."""
        self.refusal = self.due = None
        # After a wait, expect as many to pass as last time: for a paced key, that is one.
        if may_widen:
            self.width = min(_WIDEST, self.width + 1 if self._passes else max(1, self._last_run))
        self._passes += 1

    def block(self, refusal: Refusal) -> None:
        """Note that a caller was refused, here or further on."""
        self._last_run = self._passes or self._last_run
        self.refusal, self.width, self._passes = refusal, 1, 0
        if refusal.cause != causes.LINE or not self.last_refusal:
            self.last_refusal = refusal

    def turn_away_until(self, due: int) -> None:
        """Note that nobody passes before `due`, and tell those who cannot wait that long."""
        self.due = due
        while self._deadlines and self._deadlines[0][0] < due:
            _, _, follower = heappop(self._deadlines)
            if follower in self.members and follower not in self.through:
                follower.dismissal = "late"
                follower.sleeper.wake()

    def _count(self, stop: Stop, sign: int) -> None:
        costs = self.costs
        for unit, cost in stop.costs.items():
            costs[unit] = costs.get(unit, 0) + sign * cost
        self.slots += sign * stop.slots
