"""One queue, and a caller's place in it. Use them under the lock of `scheduler`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from enum import Enum, auto
from heapq import heapify, heappop, heappush
from typing import Literal, NamedTuple

from .._model import causes
from .._model.errors import StoreUnavailable
from .._model.operations import Rejection
from .._system.sleepers import Sleeper

_WIDEST = 4096


class WaiterState(Enum):
    """`Scheduler` makes every transition, and docs/architecture.md lists them."""

    QUEUED = auto()
    CALLED = auto()
    ASKING = auto()
    SENT = auto()
    RESTING = auto()
    GONE = auto()


HAS_TURN = (WaiterState.CALLED, WaiterState.ASKING, WaiterState.SENT)


class QueueKind(NamedTuple):
    """Which of a key's queues. A call that is exempt, or has a slot, waits behind no others."""

    is_exempt: bool = False
    is_nested: bool = False
    is_for_turns: bool = False  # of the keys that are within this one
    number: int = 0  # if it is for calls that are stopped while the key's others go


class Entry(NamedTuple):
    """A place's claim in one queue. The least goes first."""

    rank: int  # minus the priority
    turn: float
    order: int
    waiter: Waiter


QueuesByKey = dict[Hashable, dict[QueueKind, "WaitQueue"]]


class Stage(NamedTuple):
    """A queue that a call must get through, and what the call asks of that level."""

    table: QueuesByKey
    key: Hashable
    kind: QueueKind
    level: int
    costs: Mapping[str, int]
    slots: int = 0
    weight: float = 0.0  # how far its turn puts back the next turn of its key

    def queue(self) -> WaitQueue | None:
        """Return the queue, if anyone is in it."""
        kinds = self.table.get(self.key)
        return kinds.get(self.kind) if kinds else None


class Waiter:
    """One caller, on its way through `stages`.

    It has been let through each queue of its `path`, except the last if it has an `entry` there.
    Once through them all it has its turn, and may ask the store. `deadline` is on the limiter's
    clock, and `expected` is the real time by which it should be heard from. `fates` are the
    outages that it would share, and `dismissal` tells it to stop waiting.
    """

    __slots__ = (
        *("sleeper", "stages", "priority", "order", "deadline", "fates"),
        *("state", "path", "entry", "expected", "dismissal"),
    )

    def __init__(
        self, sleeper: Sleeper, stages: list[Stage], priority: int, order: int, deadline: int | None
    ) -> None:
        self.sleeper = sleeper
        self.stages = stages
        self.priority = priority
        self.order = order
        self.deadline = deadline
        self.fates: list[Hashable] | None = None  # None if it asks without I/O
        self.state = WaiterState.QUEUED
        self.path: list[WaitQueue] = []
        self.entry: Entry | None = None
        self.expected = math.inf
        self.dismissal: StoreUnavailable | Literal["late"] | None = None

    def __lt__(self, other: Waiter) -> bool:
        return False  # A retried call can tie with the entry that it left behind.


class WaitQueue:
    """The callers of one key and subqueue. It is blocked if it has a `rejection`, and else flowing.

    Those who are `through` are at the front: asking, or on their way to a parent. A blocked queue
    lets one through. A flowing queue on a shared store widens, so that they ask together.
    """

    __slots__ = (
        *("stage", "members", "through", "costs", "slots", "width", "rejection", "due", "turn"),
        *("last_turn", "loop", "quiet_until", "_heap", "_deadlines", "_passes", "_last_run"),
        *("is_regrouping", "last_rejection", "blocked_by_vendor", "has_warned"),
    )

    def __init__(self, stage: Stage, loop: object) -> None:
        self.stage = stage
        self.members: dict[Waiter, Stage] = {}
        self.through: dict[Waiter, Entry] = {}
        self.costs: dict[str, int] = {}  # of all members
        self.slots = 0
        self._passes = self._last_run = 0  # since it was last blocked, and before that
        self.width = 1
        self.is_regrouping = False  # whether all who are through must be back before the next goes
        self.rejection: Rejection | None = None
        self.last_rejection: Rejection | None = None
        self.due: int | None = None  # The front is certain not to pass before this time.
        self.turn = 0.0  # that of the latest to pass
        self.last_turn: tuple[WaitQueue | None, float] = (
            None,
            0.0,
        )  # of its callers, in the next queue
        self.loop = loop  # that of its first member
        self.quiet_until: int | None = None  # for the log
        self.has_warned = False
        self.blocked_by_vendor = 0  # the time, in all, for which rejections have held it up
        self._heap: list[Entry] = []
        self._deadlines: list[tuple[int, int, Waiter]] = []

    def add(self, waiter: Waiter, stage: Stage) -> None:
        """Make `waiter` a member."""
        self.members[waiter] = stage
        self._count(stage, 1)
        if waiter.deadline is not None:
            if len(self._deadlines) > 2 * len(self.members):
                kept = {
                    (at, order, who) for at, order, who in self._deadlines if who in self.members
                }
                self._deadlines = sorted(kept)
            heappush(self._deadlines, (waiter.deadline, waiter.order, waiter))

    def remove(self, waiter: Waiter) -> None:
        """Undo `add`. Its entry in the queue is dropped when it is come upon."""
        self.through.pop(waiter, None)
        if stage := self.members.pop(waiter, None):
            self._count(stage, -1)
        if len(self._heap) > 2 * len(self.members) + 32:
            queue = [entry for entry in self._heap if entry.waiter.entry is entry]
            heapify(queue)
            self._heap = queue

    def enqueue(self, entry: Entry) -> None:
        """Have a member wait to be let through."""
        heappush(self._heap, entry)
        entry.waiter.entry = entry

    def best_waiting(self) -> Entry | None:
        """Return the entry that is to be let through next."""
        queue = self._heap
        while queue and queue[0].waiter.entry is not queue[0]:
            heappop(queue)
        return queue[0] if queue else None

    def has_room(self) -> bool:
        """Say whether one more may go through, and would be sure to ask after those who have."""
        last = next(reversed(self.through), None)
        if last is None:
            return True
        return (
            len(self.through) < self.width
            and last.state == WaiterState.SENT
            and not self.is_regrouping
        )

    def let_through(self, entry: Entry) -> None:
        """Move a member from the queue to the front."""
        waiter = entry.waiter
        self.through[waiter] = entry
        waiter.entry = self.due = None
        self.is_regrouping = False

    def is_led_by(self, waiter: Waiter) -> bool:
        """Say whether `waiter` is alone at the front, with nobody better in the queue."""
        own, best = self.through.get(waiter), self.best_waiting()
        return own is not None and len(self.through) == 1 and (best is None or own < best)

    def top_priority(self) -> float:
        """Return the highest priority of those whose event loops run."""
        best = self.best_waiting()
        ranks = [entry.rank for entry in (*self.through.values(), *([best] if best else ()))]
        return -min(ranks, default=math.inf)

    def flow(self, may_widen: bool) -> None:
        """Note that the level had room for a caller."""
        self.rejection = self.due = None
        # After a wait, expect as many to pass as last time: for a paced key, that is one.
        if may_widen:
            self.width = min(_WIDEST, self.width + 1 if self._passes else max(1, self._last_run))
        self._passes += 1

    def block(self, rejection: Rejection) -> None:
        """Note that a caller was rejected, here or further on."""
        self._last_run = self._passes or self._last_run
        self.rejection, self.width, self._passes = rejection, 1, 0
        if rejection.cause != causes.QUEUE or not self.last_rejection:
            self.last_rejection = rejection

    def turn_away_until(self, due: int) -> None:
        """Note that nobody passes before `due`, and tell those who cannot wait that long."""
        self.due = due
        while self._deadlines and self._deadlines[0][0] < due:
            _, _, follower = heappop(self._deadlines)
            if follower in self.members and follower not in self.through:
                follower.dismissal = "late"
                follower.sleeper.wake()

    def _count(self, stage: Stage, sign: int) -> None:
        costs = self.costs
        for unit, cost in stage.costs.items():
            costs[unit] = costs.get(unit, 0) + sign * cost
        self.slots += sign * stage.slots
