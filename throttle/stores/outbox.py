"""The queue to one server: a round trip carries every letter that is ready."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from .._model.errors import ThrottleError
from .._model.events import log
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .._system.process import raise_if_from_signal, random_id
from .._system.sleepers import ThreadSleeper, new_sleeper, nudge_all
from .._system.threads import Worker
from .letters import Driver, Letter

_MOST_OWED = 20_000

# Seconds.
_LONGEST_LINGER = 0.01
_RETRY = 0.2  # between tries to deliver what is owed
_LEAST_REST = 1.0  # between callers' tries of a store that is down
_REST_PER_FAILURE = 4  # times as long as the failure took


class Outbox(Guarded):
    """One batch is on its way at a time, so letters arrive in order.

    A thread that finds the outbox idle carries its own letter. Otherwise a worker does. What is
    `_owed` could not be delivered, or undoes a take, and goes before the queue.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver = driver
        self._worker = Worker(self._step, "throttle-outbox")
        self.after_fork()

    def after_fork(self) -> None:
        self.is_down = False
        self._sender, self._serials = random_id(), count(1)
        self._queue: deque[Letter] = deque()
        self._owed: deque[Letter] = deque()
        self._batch: Sequence[Letter] = ()  # the one on its way
        self._carrier = 0  # its thread
        self._in_time = self.driver.new_runner()
        self._expected = 0
        self._linger_until = self._retry_at = self._rest_until = self._rest = 0.0

    def post(self, letter: Letter) -> None:
        """Send a letter that nobody waits for."""
        with self.lock:
            self._queue.append(letter)
        self._worker.wake()

    def carry_alone(self, letter: Letter, meanwhile: Callable[[], None] | None = None) -> bool:
        """Deliver a letter in the calling thread, if the outbox is idle. Say whether it was."""
        try:
            with self.lock:
                if self._batch or self._queue or self._owed or self._is_lingering():
                    return False
                self._carrier, self._batch = threading.get_ident(), (letter,)
            if meanwhile:
                meanwhile()
            self._carry(self._batch)
            if self._queue or self._owed:
                self._worker.wake()
        except BaseException:
            self._abandon(letter)
            raise
        return True

    async def deliver(
        self, letter: Letter, is_async: bool, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Send a letter, and wait until it has its answers or its error."""
        if not is_async and self.carry_alone(letter, meanwhile):
            return
        if self._batch and self._carrier == threading.get_ident():
            raise ThrottleError("a limiter was used from inside its own store's work")
        sleeper = letter.sleeper = new_sleeper(is_async)
        try:
            with self.lock:
                self._queue.append(letter)
                is_news = not self._batch and len(self._queue) in (1, self._expected)
            if meanwhile:
                meanwhile()
            if is_news:
                self._worker.wake()
            while not letter.is_done:
                await sleeper.sleep(math.inf)
        except BaseException:
            self._abandon(letter)
            raise

    def may_try(self) -> bool:
        """Say whether a caller who has a stand-in should try the store. One tries for all."""
        with self.lock:
            if self.is_down:
                if real_seconds() < self._rest_until:
                    return False
                self._rest_until = real_seconds() + self._rest
            return True

    def flush(self) -> None:
        """Wait, for the timeout at most, until nothing is left to send."""
        deadline, sleeper = real_seconds() + self.driver.timeout, ThreadSleeper()
        self._retry_at = 0.0
        while (self._batch or self._queue or self._owed) and not self._retry_at:
            if real_seconds() > deadline:
                return
            self._worker.wake()
            sleeper.block(0.002)

    def _is_lingering(self) -> bool:
        # Callers who were just answered tend to be back at once, and had better go together.
        return self._expected > 1 and real_seconds() < self._linger_until

    def _abandon(self, letter: Letter) -> None:
        """Clear up after a caller who was cancelled or interrupted."""
        with self.lock:
            was_waiting, letter.is_abandoned = letter.sleeper is not None, True
            if not was_waiting and self._batch and self._batch[0] is letter:
                self._batch = ()
                if not letter.is_done:
                    self._recover(letter, may_have_run=True)
            if letter.is_done and (undo := letter.undoing()) and letter.answers:
                self._queue.append(undo)
        self._worker.wake()

    def _step(self) -> float | None:
        with self.lock:
            if self._batch or not (self._queue or self._owed):
                return None
            if not self._queue and (nap := self._retry_at - real_seconds()) > 0:
                return nap
            if len(self._queue) < self._expected and self._is_lingering():
                return max(0.0, self._linger_until - real_seconds())
            batch: list[Letter] = []
            while len(batch) < self.driver.batch_size and (self._owed or self._queue):
                if self._owed:
                    is_wanted = (letter := self._owed.popleft()).bring_up_to_date(self.driver.lease)
                else:
                    is_wanted = not (letter := self._queue.popleft()).is_abandoned
                    is_wanted = is_wanted or letter.must_arrive
                if is_wanted:
                    batch.append(letter)
            self._carrier, self._batch = threading.get_ident(), batch
        if batch:
            self._carry(batch)
        return 0

    def _carry(self, batch: Sequence[Letter]) -> None:
        for letter in batch:
            letter.serial = letter.serial or next(self._serials)
        began = real_seconds()
        try:
            outcomes = self._in_time(partial(self.driver.run, batch, self._sender))
        except Exception as error:
            raise_if_from_signal(error)
            outcomes = [error] * len(batch)
        with self.lock:
            answered = self._settle(batch, outcomes, began)
            self._batch = ()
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
                continue
            if isinstance(outcome, self.driver.errors):
                outage = outcome
                failed.append((letter, self.driver.may_have_run(outcome)))
            if not letter.is_done:
                letter.error, letter.is_done = outcome, True
        if outage is None:
            self.is_down, self._retry_at, self._rest = False, 0.0, 0.0
            self._expected = len(self._queue) + (len(waiting) or 1)
            if self._expected > 1:
                self._expected = min(self._expected, self.driver.batch_size)
                self._linger_until = now + min((now - began) / 4, _LONGEST_LINGER)
            return waiting

        self.is_down = True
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
