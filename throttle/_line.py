"""Who is waiting for each key, and in what order. No I/O and no sleeping happen here."""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Hashable
from itertools import count

from ._clock import real_seconds
from ._errors import StoreUnavailable
from ._locks import Guarded
from ._operations import Refusal
from ._runtimes import Waiter

# A call that is exempt from the quota, or that has a slot already, does not queue behind others.
Lane = tuple[bool, bool]  # (exempt, nested)

_PATIENCE = 0.5  # Real seconds that a head may be late before its event loop is passed over.


class Place:
    """One caller in line. `deadline` is on the limiter's clock."""

    __slots__ = ("waiter", "deadline", "ticket", "line", "late", "failure", "done")

    line: Line

    def __init__(self, waiter: Waiter, deadline: int | None) -> None:
        self.waiter = waiter
        self.deadline = deadline
        self.ticket = 0
        self.late = self.done = False
        self.failure: StoreUnavailable | None = None


class Line:
    """The callers of one key and lane, in a queue for each event loop and one for all threads.

    The head is the earliest caller whose loop is not `away`. The front of every other queue
    keeps watch, because a blocked loop cannot report itself. Use under the lock of `Lines`.
    """

    def __init__(self, key: Hashable, lane: Lane) -> None:
        self.key = key
        self.lane = lane
        self.queues: dict[object, OrderedDict[Place, None]] = {}
        self.away: set[object] = set()
        self.size = 0
        self.head: Place | None = None
        self.refusal: Refusal | None = None  # the latest that a head was given
        self.due: int | None = None  # The head is certain not to pass before this time.
        self.expected = 0.0  # The head should be heard from by this real time.
        self.deadlines: list[tuple[int, int, Place]] = []
        self.quiet_until: int | None = None  # for the log
        self.standstill = (0, 0.0)  # a clock reading, and the real seconds slept at it

    def add(self, place: Place) -> None:
        loop = place.waiter.loop
        if loop not in self.queues:
            self.queues[loop] = OrderedDict()
        self.queues[loop][place] = None
        self.size += 1
        if place.deadline is not None:
            if len(self.deadlines) > 2 * self.size:
                self.deadlines = sorted(entry for entry in self.deadlines if not entry[2].done)
            heapq.heappush(self.deadlines, (place.deadline, place.ticket, place))

    def remove(self, place: Place) -> None:
        loop = place.waiter.loop
        queue = self.queues.get(loop)
        if queue is None or place not in queue:
            return
        was_front = next(iter(queue)) is place
        del queue[place]
        self.size -= 1
        if not queue:
            del self.queues[loop]
            self.away.discard(loop)
        elif was_front and len(self.queues) > 1:
            next(iter(queue)).waiter.nudge()  # to take over the watch

    def elect(self) -> None:
        """Find the head, and wake it if it is new."""
        head = None
        for loop, queue in self.queues.items():
            front = next(iter(queue))
            if loop not in self.away and (head is None or front.ticket < head.ticket):
                head = front
        if head is not self.head:
            self.expected = math.inf
            self.wake(head)
            self.head = head

    def wake(self, head: Place | None) -> None:
        self.due = None
        if head is not None:
            self.expected = min(self.expected, real_seconds())
            head.waiter.wake()

    def hear_from(self, loop: object) -> None:
        """Note that `loop` is running, so its callers are not to be passed over."""
        self.away.discard(loop)
        if self.head is not None and self.head.waiter.loop is loop:
            self.expected = max(self.expected, real_seconds())

    def pass_over(self, loop: object) -> None:
        """Skip a loop's callers until one of them runs again."""
        if loop in self.queues and loop not in self.away:
            self.away.add(loop)
            next(iter(self.queues[loop])).waiter.nudge()

    def patrol(self) -> None:
        """Deal with a head that will not act."""
        self.elect()
        while (head := self.head) is not None:
            if head.done or head.waiter.is_gone():  # `done`: Ctrl-C struck as it was leaving.
                self.remove(head)
            elif head.waiter.loop is not None and real_seconds() > self.expected + _PATIENCE:
                self.pass_over(head.waiter.loop)
            else:
                return
            self.elect()


class Lines(Guarded):
    """All the lines of one limiter. `by_key` is empty when nobody waits."""

    def __init__(self) -> None:
        super().__init__()
        self.by_key: dict[Hashable, dict[Lane, Line]] = {}
        self._tickets = count()

    def after_fork(self) -> None:
        self.by_key.clear()

    def join(self, key: Hashable, lane: Lane, place: Place, blocked_loop: object) -> None:
        """Put `place` at the back. `blocked_loop` cannot run until its caller is done."""
        with self.lock:
            lanes = self.by_key.setdefault(key, {})
            place.line = line = lanes.get(lane) or lanes.setdefault(lane, Line(key, lane))
            place.ticket = next(self._tickets)
            line.add(place)
            if blocked_loop is not None:
                line.pass_over(blocked_loop)
                line.elect()

    def leave(self, place: Place) -> None:
        """Take `place` out, if it got in, and let the next move up."""
        with self.lock:
            if line := getattr(place, "line", None):
                line.remove(place)
                line.elect()
                self._drop_if_empty(line)

    def check_in(self, place: Place) -> tuple[bool, bool]:
        """Note that the caller is running. Return whether it is the head, and on watch."""
        with self.lock:
            line, loop = place.line, place.waiter.loop
            head = line.head
            if head is place:
                line.expected = real_seconds()
                if not line.away:
                    return True, False
            if line.away or head is None or head.done or head.waiter.loop is not loop:
                line.hear_from(loop)
                line.patrol()
            return line.head is place, next(iter(line.queues[loop])) is place

    def stall(self, place: Place, refusal: Refusal, due: int, nap: float) -> None:
        """Record the head's refusal, and turn away those who cannot wait until `due`."""
        with self.lock:
            line = place.line
            line.refusal = refusal
            if line.head is not place:
                return
            line.due = due
            line.expected = real_seconds() + nap
            while line.deadlines and line.deadlines[0][0] < due:
                follower = heapq.heappop(line.deadlines)[2]
                if not follower.done:
                    follower.late = True
                    follower.waiter.wake()

    def fail(self, line: Line, error: StoreUnavailable) -> None:
        """Give the head's error to all, who would otherwise wait out a timeout each."""
        with self.lock:
            for queue in line.queues.values():
                for place in queue:
                    place.failure = error
                    place.waiter.wake()

    def obstacle(self, key: Hashable, lane: Lane, loop: object = None) -> Line | None:
        """Return the line that a newcomer, who may be a task of `loop`, would overtake."""
        with self.lock:
            line = self.by_key.get(key, {}).get(lane)
            if line is None:
                return None
            line.hear_from(loop)
            line.patrol()
            self._drop_if_empty(line)
            return line if line.head and line.refusal else None

    def wake(self, key: Hashable) -> None:
        """Have the key's heads ask again."""
        if self.by_key:
            with self.lock:
                for line in self.by_key.get(key, {}).values():
                    line.wake(line.head)

    def wake_all(self) -> None:
        """Have every head ask again."""
        with self.lock:
            for key in list(self.by_key):
                self.wake(key)

    def waiting(self, key: Hashable) -> int:
        """Count the key's callers."""
        with self.lock:
            return sum(line.size for line in self.by_key.get(key, {}).values())

    def _drop_if_empty(self, line: Line) -> None:
        if not line.size and (lanes := self.by_key.get(line.key, {})).get(line.lane) is line:
            del lanes[line.lane]
            if not lanes:
                del self.by_key[line.key]
