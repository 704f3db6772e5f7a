"""The queue to one server: a round trip carries every letter that is ready."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from .._model.errors import ThrottleError
from .._model.events import log
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .._system.process import raise_if_from_signal, random_id
from .._system.sleepers import ThreadSleeper, new_sleeper, nudge_all
from .._system.threads import Worker
from .letters import Driver, Letter, Outcomes

_MOST_OWED = 20_000
_SMALLEST_OVERLAP = 8  # letters, below which it does not pay to split a batch
_DRIFT = 1.05  # of the quickest trip at each trip, so that a link that has slowed is noticed

# Seconds.
_LONGEST_LINGER = 0.01
_SLOW_TRIP = 0.001  # from which on batches overlap, where the driver allows
_SHORTEST_LOOK = 0.0002  # for an answer, before seeing whether more letters have come
_RETRY = 0.2  # between tries to deliver what is owed
_LEAST_REST = 1.0  # between callers' tries of a store that is down
_REST_PER_FAILURE = 4  # times as long as the failure took
_EXIT_TIMEOUTS = 4  # for which an exit waits for what must arrive, at most
_EXIT_LOOK = 0.02  # between looks at whether the process may exit


class _Trip(NamedTuple):
    """A batch on its way."""

    letters: Sequence[Letter]
    began: float
    outcomes: Callable[[], Outcomes]  # waits for them


class Outbox(Guarded):
    """One thread at a time is the `_carrier`, so letters arrive, and are answered, in order.

    A thread that finds the outbox idle carries its own letter. Otherwise a worker does. What is
    `_owed` could not be delivered, or undoes a take, and goes before the queue.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver = driver
        self._worker = Worker(self._step, "throttle-outbox")
        # A multiprocessing child skips `atexit`, but every normal exit waits for such a thread.
        self._keeper = Worker(self._keep_alive, "throttle-keeper", keeps_process=True)
        self.after_fork()

    def after_fork(self) -> None:
        self.outage: Exception | None = None  # the latest error, while the store is down
        self._sender, self._serials = random_id(), count(1)
        self._queue: deque[Letter] = deque()
        self._owed: deque[Letter] = deque()
        self._trips: deque[_Trip] = deque()
        self._carrier = 0
        self._in_time = self.driver.new_runner()
        self._expected = 0  # callers, of whom those just answered tend to be back at once
        self._linger_until = self._retry_at = self._rest_until = self._rest = 0.0
        self._keep_until = 0.0
        self._quickest = 0.0  # of recent trips

    def post(self, letter: Letter) -> None:
        """Send a letter that nobody waits for."""
        with self.lock:
            self._queue.append(letter)
        self._send_unwatched(letter.must_arrive)

    async def deliver(
        self, letter: Letter, is_async: bool, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Send a letter, and wait until it has its answers or its error."""
        if not is_async and self.carry_alone(letter, meanwhile):
            return
        if self._carrier == threading.get_ident():
            raise ThrottleError("a limiter was used from inside its own store's work")
        sleeper = letter.sleeper = new_sleeper(is_async)
        try:
            with self.lock:
                self._queue.append(letter)
                is_news = not self._carrier and len(self._queue) in (1, self._expected)
            if meanwhile:
                meanwhile()
            if is_news:
                self._worker.wake()
            while not letter.is_done:
                await sleeper.sleep(math.inf)
        except BaseException:
            self._abandon(letter)
            raise

    def carry_alone(self, letter: Letter, meanwhile: Callable[[], None] | None = None) -> bool:
        """Deliver a letter in the calling thread, if the outbox is idle. Say whether it was."""
        try:
            with self.lock:
                if self._carrier or self._queue or self._owed or self._is_lingering():
                    return False
                letter.carrier = self._carrier = threading.get_ident()
            if meanwhile:
                meanwhile()
            self._land(self._leave((letter,)))
            if self._queue or self._owed:
                self._worker.wake()
        except BaseException:
            self._abandon(letter)
            raise
        return True

    def is_resting(self) -> bool:
        """Say whether the store is down, and it is too soon to try it again."""
        return self.outage is not None and real_seconds() < self._rest_until

    def may_try(self) -> bool:
        """Say whether a caller who has a stand-in should try the store. One tries for all."""
        with self.lock:
            if self.is_resting():
                return False
            self._rest_until = real_seconds() + self._rest
            return True

    def flush(self) -> None:
        """Wait, for the timeout at most, until nothing is left to send."""
        deadline, sleeper = real_seconds() + self.driver.timeout, ThreadSleeper()
        self._retry_at = 0.0
        while self._has_work() and real_seconds() < deadline:
            self._worker.wake()
            sleeper.block(0.002)

    def _has_work(self) -> bool:
        return bool(self._carrier or self._queue or self._owed) and not self._retry_at

    def _send_unwatched(self, must_arrive: bool) -> None:
        self._worker.wake()
        if must_arrive:
            self._keep_until = real_seconds() + _EXIT_TIMEOUTS * self.driver.timeout
            self._keeper.wake()

    def _keep_alive(self) -> float | None:
        is_due = self._has_work() and real_seconds() < self._keep_until
        return _EXIT_LOOK if is_due else None

    def _is_lingering(self) -> bool:
        return self._expected > 1 and real_seconds() < self._linger_until

    def _abandon(self, letter: Letter) -> None:
        """Clear up after a caller who was cancelled or interrupted."""
        with self.lock:
            letter.is_abandoned = True
            if letter.carrier and letter.carrier == self._carrier:
                self._carrier = 0
                self.driver.give_up()
                if not letter.is_done:
                    self._recover(letter, may_have_run=True)
            if letter.is_done and (undo := letter.undoing()) and letter.answers:
                self._queue.append(undo)
        self._send_unwatched(must_arrive=True)

    def _step(self) -> float | None:
        depth = self.driver.depth if self._quickest > _SLOW_TRIP and not self.outage else 1
        with self.lock:
            if not self._trips:
                if self._carrier or not (self._queue or self._owed):
                    return None
                if not self._queue and (nap := self._retry_at - real_seconds()) > 0:
                    return nap
                if len(self._queue) < self._expected and self._is_lingering():
                    return max(0.0, self._linger_until - real_seconds())
            # Callers who go in several batches do their own work while the others' are away.
            share = max(_SMALLEST_OVERLAP, -(-2 * self._expected // depth))
            size = min(self.driver.batch_size, share) if depth > 1 else self.driver.batch_size
            batch = self._next_batch(size) if len(self._trips) < depth else []
            self._carrier = threading.get_ident() if batch or self._trips else 0
        if batch:
            self._trips.append(self._leave(batch))
        if self._trips:
            first, is_full = self._trips[0], len(self._trips) >= depth
            is_overdue = real_seconds() > first.began + self.driver.timeout
            # The more callers there are, the sooner the next letter is likely to come.
            look = max(_SHORTEST_LOOK, self._quickest / (_SMALLEST_OVERLAP + self._expected))
            patience = 0 if self._queue else look
            if depth == 1 or self.driver.has_answer(self._quickest if is_full else patience):
                self._land(self._trips.popleft())
            elif is_overdue:
                self.driver.give_up()
                self._land(self._trips.popleft())
        return 0

    def _next_batch(self, size: int) -> list[Letter]:
        batch: list[Letter] = []
        while len(batch) < size and (self._owed or self._queue):
            if self._owed:
                is_wanted = (letter := self._owed.popleft()).bring_up_to_date(self.driver.lease)
            else:
                letter = self._queue.popleft()
                is_wanted = not letter.is_abandoned or letter.must_arrive
            if is_wanted:
                batch.append(letter)
        return batch

    def _leave(self, batch: Sequence[Letter]) -> _Trip:
        for letter in batch:
            letter.serial = letter.serial or next(self._serials)
        began = real_seconds()
        try:
            return _Trip(batch, began, self.driver.send(batch, self._sender))
        except Exception as error:
            raise_if_from_signal(error)
            return _Trip(batch, began, partial(list, [error] * len(batch)))

    def _land(self, trip: _Trip) -> None:
        letters = trip.letters
        try:
            outcomes = self._in_time(trip.outcomes)
        except Exception as error:
            raise_if_from_signal(error)
            outcomes = [error] * len(letters)
        for letter, outcome in zip(letters, outcomes, strict=True):
            if on_answer := letter.on_answer:
                letter.on_answer = None  # A cycle would keep the store open.
                if not isinstance(outcome, Exception):
                    on_answer(outcome)
        with self.lock:
            answered = self._settle(letters, outcomes, trip.began)
            self._carrier = self._carrier if self._trips else 0
        if answered:
            nudge_all(answered)

    def _settle(self, batch: Sequence[Letter], outcomes: Sequence[Any], began: float) -> list[Any]:
        """Give each letter its outcome, and return the sleepers of those who wait."""
        now, outage, failed, waiting = real_seconds(), None, [], []
        for at, letter in enumerate(batch):
            if letter.sleeper and not letter.is_done:
                waiting.append(letter.sleeper)
            if not isinstance(outcome := outcomes[at], Exception):
                letter.answers, letter.is_done = outcome, True
                if letter.is_abandoned and (undo := letter.undoing()):
                    self._owed.append(undo)
                self._queue.extendleft(letter.follow_ups)
                continue
            if isinstance(outcome, self.driver.errors):
                outage = outcome
                failed.append((letter, self.driver.may_have_run(outcome)))
            if not letter.is_done:
                letter.error, letter.is_done = outcome, True
        if outage is None:
            self.outage, self._retry_at, self._rest = None, 0.0, 0.0
            self._quickest = min(now - began, _DRIFT * self._quickest or math.inf)
            away = sum(len(trip.letters) for trip in self._trips)
            self._expected = len(self._queue) + away + (len(waiting) or 1)
            if self._expected > 1 and not away:
                self._expected = min(self._expected, self.driver.batch_size)
                self._linger_until = now + min((now - began) / 4, _LONGEST_LINGER)
            return waiting

        self.outage = outage
        self._rest = max(self._rest, _LEAST_REST, _REST_PER_FAILURE * (now - began))
        self._retry_at, self._rest_until = now + _RETRY, now + self._rest
        # Those who queued behind a timeout would only wait out one more, and those for whom the
        # batch had no room might never get past what is owed.
        was_slow = now - began > self.driver.timeout / 2
        was_full = len(batch) == self.driver.batch_size
        while self._queue and (was_slow or (was_full and self._queue[0].written < began)):
            letter = self._queue.popleft()
            letter.error, letter.is_done = outage, True
            failed.append((letter, False))
            waiting += [letter.sleeper] if letter.sleeper else []
        while self._trips:  # They would go the same way, and must not overtake what is owed.
            self.driver.give_up()
            for letter in self._trips.popleft().letters:
                waiting += [letter.sleeper] if letter.sleeper and not letter.is_done else []
                letter.error, letter.is_done = outage, True
                failed.append((letter, True))
        unsent, self._owed = self._owed, deque()
        for letter, may_have_run in failed:
            self._recover(letter, may_have_run)
        self._owed = deque(sorted([*self._owed, *unsent], key=lambda each: each.serial or math.inf))
        if (excess := len(self._owed) - _MOST_OWED) > 0:
            log.warning("a store is down, and %d endings or pauses for it were dropped", excess)
            for _ in range(excess):
                self._owed.popleft()
        return waiting

    def _recover(self, letter: Letter, may_have_run: bool) -> None:
        if letter.must_arrive:
            self._owed.append(letter)
            if may_have_run:
                letter.doubt()
        elif may_have_run and (undo := letter.undoing()):
            self._owed.append(undo)
