"""Who goes first. No I/O and no sleeping happen here.

A caller stands in its key's queue by priority and then arrival. From the front it goes on to take
turns with other keys at each parent. If a level refuses it, it leaves the queues above that one,
so a key that its own limit stops holds up nobody.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import takewhile

from .._model.errors import StoreUnavailable
from .._model.operations import Rejection
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .places import HAS_TURN, Entry, QueuesByKey, Waiter, WaiterState, WaitQueue


class Scheduler(Guarded):
    """The one lock over all queues, since a call's path can cross several limiters.

    `away` has the places set aside for each event loop that is not running.
    """

    def __init__(self) -> None:
        super().__init__()
        self.after_fork()

    def after_fork(self) -> None:
        self.away: dict[object, list[Waiter]] = {}
        self.mixed: set[WaitQueue] = set()  # those with callers of several loops, or threads too
        self._running: Waiter | None = None  # whose own caller holds the lock, and needs no waking

    def join(self, waiter: Waiter, blocked_loop: object) -> None:
        """Put `waiter` in its first queue. `blocked_loop` cannot run until its caller is done."""
        with self.lock:
            if blocked_loop is not None:
                self.away.setdefault(blocked_loop, [])
            self._running = waiter
            self._go_on(waiter)
            self._running = None

    def check_in(self, waiter: Waiter) -> bool:
        """Note that the caller is running. Say whether it is to ask the store now."""
        with self.lock:
            self._running = waiter
            if self.away:
                self.hear_from(waiter.sleeper.loop)
            if waiter.state == WaiterState.RESTING:
                waiter.state = WaiterState.QUEUED
                self._go_on(waiter)
            self._running = None
            if waiter.state not in HAS_TURN:
                return False
            waiter.state, waiter.dismissal, waiter.expected = (
                WaiterState.ASKING,
                None,
                real_seconds(),
            )
            return True

    def queues_led_by(self, waiter: Waiter) -> int:
        """Count the queues, from its first on, that the caller alone is at the front of."""
        with self.lock:
            return len(list(takewhile(lambda queue: queue.is_led_by(waiter), waiter.path)))

    def note_sent(self, waiter: Waiter) -> None:
        """Note that nobody can overtake the caller's question now, so that the next may ask."""
        with self.lock:
            waiter.state = WaiterState.SENT if waiter.state == WaiterState.ASKING else waiter.state
            for queue in waiter.path[:]:
                if queue.width > 1:
                    self.advance(queue)

    def stall(self, waiter: Waiter, depth: int, rejection: Rejection, due: int, nap: float) -> bool:
        """Note a rejection that blocks `depth` queues. Say whether the caller is to sit it out."""
        with self.lock:
            if waiter.state not in HAS_TURN:  # It was passed over meanwhile.
                return False
            for queue in waiter.path[depth:]:
                if queue.rejection is None:
                    queue.flow(waiter.fates is not None)
            self._retreat(waiter, depth)
            waiter.state, waiter.expected = WaiterState.RESTING, real_seconds() + nap
            for queue in waiter.path:
                queue.block(rejection)
            self._recall_others(waiter)
            for at, queue in enumerate(waiter.path):
                if len(queue.through) > 1:
                    self._recall(waiter, at)
                    break
            for queue in waiter.path[:]:
                self.advance(queue)
            if waiter.state == WaiterState.RESTING:
                for queue in waiter.path:
                    queue.turn_away_until(due)
            return waiter.state == WaiterState.RESTING

    def leave(self, waiter: Waiter, has_passed: bool = False) -> None:
        """Take `waiter` out, and let the next move up. It can be repeated, after an interrupt."""
        with self.lock:
            was_sent, waiter.state = waiter.state == WaiterState.SENT, WaiterState.GONE
            if was_sent and not has_passed:
                self._recall_others(waiter)
            if has_passed:
                for queue in waiter.path:
                    queue.flow(waiter.fates is not None)
                    if entry := queue.through.pop(waiter, None):
                        queue.turn = max(queue.turn, entry.turn)
            self._retreat(waiter, 0)

    def fail(self, waiter: Waiter, fate: Hashable, error: StoreUnavailable) -> None:
        """Give a caller's error to those behind it who share its `fate`, and would time out."""
        with self.lock:
            for queue in waiter.path:
                for member in queue.members:
                    if fate in (member.fates or ()):
                        member.dismissal = error
                        member.sleeper.wake()

    def wake(self, table: QueuesByKey, key: Hashable, but: int = 0) -> None:
        """Have those at the front of a key's queues ask again, `but` for the one of that order."""
        with self.lock:
            for queue in table.get(key, {}).values():
                queue.due = None
                for waiter in queue.through:
                    if waiter.order != but:
                        self._wake(waiter)

    def wake_all(self, table: QueuesByKey, everyone: bool = False) -> None:
        """Wake the front of each of a limiter's queues, or `everyone` in them."""
        with self.lock:
            for key, kinds in list(table.items()):
                self.wake(table, key)
                if everyone:
                    for queue in kinds.values():
                        for waiter in queue.members:
                            waiter.sleeper.wake()

    def count(self, table: QueuesByKey, key: Hashable, own_only: bool = False) -> int:
        """Count a key's waiting callers, with those of the limiters within it or without."""
        with self.lock:
            members = [
                queue.members
                for kind, queue in table.get(key, {}).items()
                if not (own_only and kind.is_for_turns)
            ]
            return len(members[0]) if len(members) == 1 else len(set().union(*members))

    def waiters(self, table: QueuesByKey) -> list[tuple[Hashable, int, str]]:
        """Return each key that has waiters, how many, and what stops most of them."""
        with self.lock:
            return [(key, self.count(table, key), self.reason(table, key)) for key in table]

    def reason(self, table: QueuesByKey, key: Hashable) -> str:
        """Return what stops the longest of a key's blocked queues, or ""."""
        with self.lock:
            stopped = [queue for queue in table.get(key, {}).values() if queue.last_rejection]
            longest = max(stopped, key=lambda queue: len(queue.members), default=None)
            return longest.last_rejection.reason if longest and longest.last_rejection else ""

    def hear_from(self, loop: object) -> None:
        """Note that `loop` is running, so that its callers have their places back."""
        with self.lock:
            waiters = [
                waiter for waiter in self.away.pop(loop, ()) if waiter.state != WaiterState.GONE
            ]
            for waiter in waiters:
                waiter.path[0].enqueue(Entry(-waiter.priority, 0.0, waiter.order, waiter))
            for queue in {waiter.path[0]: None for waiter in waiters}:
                self.advance(queue)

    def advance(self, queue: WaitQueue) -> None:
        """Let through as many as there is room for, and swap the front for a better caller."""
        if self.away:
            for waiter in [each for each in queue.through if each.sleeper.loop in self.away]:
                self._set_aside(waiter)
        while best := queue.best_waiting():
            waiter = best.waiter
            if waiter.sleeper.loop in self.away:
                self._set_aside(waiter)
            elif queue.has_room():
                queue.let_through(best)
                self._go_on(waiter)
            elif queue.width == len(queue.through) == 1:
                ((front, entry),) = queue.through.items()
                if front.state in (WaiterState.ASKING, WaiterState.SENT) or entry < best:
                    return
                self._recall(front, front.path.index(queue))
            else:
                return

    def _go_on(self, waiter: Waiter) -> None:
        """Take a place that is through its path into the next queue, or give it its turn."""
        if len(waiter.path) == len(waiter.stages):
            waiter.state, waiter.expected = WaiterState.CALLED, math.inf
            self._wake(waiter)
            return
        stage, loop, turn = waiter.stages[len(waiter.path)], waiter.sleeper.loop, 0.0
        queue = stage.queue() or WaitQueue(stage, loop)
        if waiter.path:
            # Fair queueing: a key's next turn is one cost after its last, or after the present.
            where, last = waiter.path[-1].last_turn
            turn = max(queue.turn, last if where is queue else 0.0) + stage.weight
            waiter.path[-1].last_turn = (queue, turn)
        waiter.path.append(queue)
        waiter.expected = math.inf
        stage.table.setdefault(stage.key, {})[stage.kind] = queue
        queue.add(waiter, stage)
        queue.enqueue(entry := Entry(-waiter.priority, turn, waiter.order, waiter))
        if loop is not queue.loop:
            self.mixed.add(queue)
        self.advance(queue)
        if queue.due is not None and waiter.entry is entry:
            queue.turn_away_until(queue.due)

    def _retreat(self, waiter: Waiter, depth: int) -> None:
        """Take a place out of the queues of its path from `depth` on."""
        left, entry = waiter.path[depth:], waiter.entry
        waiter.state = WaiterState.GONE if waiter.state == WaiterState.GONE else WaiterState.QUEUED
        if left:
            waiter.entry = None
        for at, queue in enumerate(left, depth):
            unused = queue.through.get(waiter) or (entry if queue is left[-1] else None)
            where, last = waiter.path[at - 1].last_turn
            if at and unused and where is queue:  # Its key keeps the turn that it did not use.
                waiter.path[at - 1].last_turn = (
                    queue,
                    min(last, unused.turn - waiter.stages[at].weight),
                )
            queue.remove(waiter)
        # The lowest first, so that a key's next caller is in time for its turn above.
        for queue in left:
            self.advance(queue)
        for queue in left:
            self._drop_if_empty(queue)
        del waiter.path[depth:]

    def _recall(self, waiter: Waiter, depth: int) -> None:
        """Put a place that is through a queue back in that queue's queue."""
        queue = waiter.path[depth]
        if waiter.state == WaiterState.RESTING:
            waiter.sleeper.wake()
        self._retreat(waiter, depth + 1)
        queue.enqueue(queue.through.pop(waiter))

    def _recall_others(self, waiter: Waiter) -> None:
        """Take back all who are at the front beside `waiter`, and let in none until they are back.

        A process has one remote waiter, so one of them may have been rejected and have no claim to
        go next.
        """
        for queue in waiter.path:
            queue.is_regrouping = len(queue.through) > 1
        for queue in waiter.path[:]:
            for other in [each for each in queue.through if each is not waiter]:
                if other in queue.through and other.state not in (
                    WaiterState.ASKING,
                    WaiterState.SENT,
                ):
                    self._recall(other, other.path.index(queue))

    def _set_aside(self, waiter: Waiter) -> None:
        aside = self.away[waiter.sleeper.loop]
        if not aside:
            waiter.sleeper.nudge()  # so that one of them checks in when the loop runs again
        aside.append(waiter)
        first = waiter.path[0]
        self._retreat(waiter, 1)
        waiter.entry = None
        if first.through.pop(waiter, None):
            self.advance(first)

    def _wake(self, waiter: Waiter) -> None:
        if (
            waiter.state not in (WaiterState.QUEUED, WaiterState.GONE)
            and waiter is not self._running
        ):
            waiter.expected = min(waiter.expected, real_seconds())
            waiter.sleeper.wake()

    def _drop_if_empty(self, queue: WaitQueue) -> None:
        stage = queue.stage
        if not queue.members and stage.queue() is queue:
            self.mixed.discard(queue)
            del stage.table[stage.key][stage.kind]
        if not stage.table.get(stage.key, True):
            del stage.table[stage.key]


scheduler = Scheduler()
