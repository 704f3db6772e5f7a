"""The queue to one server: a round trip carries every request that is ready."""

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
from .requests import Driver, Request, Responses

_MOST_RETRIES = 20_000
_SMALLEST_OVERLAP = 8  # requests, below which it does not pay to split a batch
_DRIFT = 1.05  # of the quickest trip at each trip, so that a connection that has slowed is noticed

# Seconds.
_LONGEST_LINGER = 0.01
_SLOW_TRIP = 0.001  # from which on batches overlap, where the driver allows
_SHORTEST_LOOK = 0.0002  # for an answer, before seeing whether more requests have come
_RETRY = 0.2  # between tries to deliver the retries
_LEAST_COOLDOWN = 1.0  # between callers' tries of a store that is down
_COOLDOWN_PER_FAILURE = 4  # times as long as the failure took
_EXIT_TIMEOUTS = 4  # for which an exit waits for what must arrive, at most
_EXIT_LOOK = 0.02  # between looks at whether the process may exit


class _Trip(NamedTuple):
    """A batch on its way."""

    requests: Sequence[Request]
    began: float
    responses: Callable[[], Responses]  # waits for them


class Batcher(Guarded):
    """One thread at a time is the `_sender`, so requests arrive, and are answered, in order.

    A thread that finds the batcher idle carries its own request. Otherwise a worker does. What is
    `_retries` could not be delivered, or undoes an acquire, and goes before the queue.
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
        self._sender_id, self._serials = random_id(), count(1)
        self._queue: deque[Request] = deque()
        self._retries: deque[Request] = deque()
        self._trips: deque[_Trip] = deque()
        self._sender = 0
        self._in_time = self.driver.new_runner()
        self._expected = 0  # callers, of whom those just answered tend to be back at once
        self._linger_until = self._retry_at = self._cooldown_until = self._cooldown = 0.0
        self._keep_until = 0.0
        self._quickest = 0.0  # of recent trips

    def send_later(self, request: Request) -> None:
        """Send a request that nobody waits for."""
        with self.lock:
            self._queue.append(request)
        self._send_unwatched(request.must_arrive)

    async def deliver(
        self, request: Request, is_async: bool, once_sent: Callable[[], None] | None = None
    ) -> None:
        """Send a request, and wait until it has its answers or its error."""
        if not is_async and self.send_alone(request, once_sent):
            return
        if self._sender == threading.get_ident():
            raise ThrottleError("a limiter was used from inside its own store's work")
        sleeper = request.sleeper = new_sleeper(is_async)
        try:
            with self.lock:
                self._queue.append(request)
                is_news = not self._sender and len(self._queue) in (1, self._expected)
            if once_sent:
                once_sent()
            if is_news:
                self._worker.wake()
            while not request.is_done:
                await sleeper.sleep(math.inf)
        except BaseException:
            self._abandon(request)
            raise

    def send_alone(self, request: Request, once_sent: Callable[[], None] | None = None) -> bool:
        """Deliver a request in the calling thread, if the batcher is idle. Say whether it was."""
        try:
            with self.lock:
                if self._sender or self._queue or self._retries or self._is_lingering():
                    return False
                request.sender = self._sender = threading.get_ident()
            if once_sent:
                once_sent()
            self._receive(self._send((request,)))
            if self._queue or self._retries:
                self._worker.wake()
        except BaseException:
            self._abandon(request)
            raise
        return True

    def is_resting(self) -> bool:
        """Say whether the store is down, and it is too soon to try it again."""
        return self.outage is not None and real_seconds() < self._cooldown_until

    def may_try(self) -> bool:
        """Say whether a caller who has a fallback should try the store. One tries for all."""
        with self.lock:
            if self.is_resting():
                return False
            self._cooldown_until = real_seconds() + self._cooldown
            return True

    def flush(self) -> None:
        """Wait, for the timeout at most, until nothing is left to send."""
        deadline, sleeper = real_seconds() + self.driver.timeout, ThreadSleeper()
        self._retry_at = 0.0
        while self._has_work() and real_seconds() < deadline:
            self._worker.wake()
            sleeper.block(0.002)

    def _has_work(self) -> bool:
        return bool(self._sender or self._queue or self._retries) and not self._retry_at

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

    def _abandon(self, request: Request) -> None:
        """Clear up after a caller who was cancelled or interrupted."""
        with self.lock:
            request.is_abandoned = True
            if request.sender and request.sender == self._sender:
                self._sender = 0
                self.driver.give_up()
                if not request.is_done:
                    self._recover(request, may_have_run=True)
            if request.is_done and (undo := request.undoing()) and request.answers:
                self._queue.append(undo)
        self._send_unwatched(must_arrive=True)

    def _step(self) -> float | None:
        depth = self.driver.depth if self._quickest > _SLOW_TRIP and not self.outage else 1
        with self.lock:
            if not self._trips:
                if self._sender or not (self._queue or self._retries):
                    return None
                if not self._queue and (nap := self._retry_at - real_seconds()) > 0:
                    return nap
                if len(self._queue) < self._expected and self._is_lingering():
                    return max(0.0, self._linger_until - real_seconds())
            # Callers who go in several batches do their own work while the others' are away.
            share = max(_SMALLEST_OVERLAP, -(-2 * self._expected // depth))
            size = min(self.driver.batch_size, share) if depth > 1 else self.driver.batch_size
            batch = self._next_batch(size) if len(self._trips) < depth else []
            self._sender = threading.get_ident() if batch or self._trips else 0
        if batch:
            self._trips.append(self._send(batch))
        if self._trips:
            first, is_full = self._trips[0], len(self._trips) >= depth
            is_overdue = real_seconds() > first.began + self.driver.timeout
            # The more callers there are, the sooner the next request is likely to come.
            look = max(_SHORTEST_LOOK, self._quickest / (_SMALLEST_OVERLAP + self._expected))
            patience = 0 if self._queue else look
            if depth == 1 or self.driver.has_answer(self._quickest if is_full else patience):
                self._receive(self._trips.popleft())
            elif is_overdue:
                self.driver.give_up()
                self._receive(self._trips.popleft())
        return 0

    def _next_batch(self, size: int) -> list[Request]:
        batch: list[Request] = []
        while len(batch) < size and (self._retries or self._queue):
            if self._retries:
                is_wanted = (request := self._retries.popleft()).bring_up_to_date(self.driver.lease)
            else:
                request = self._queue.popleft()
                is_wanted = not request.is_abandoned or request.must_arrive
            if is_wanted:
                batch.append(request)
        return batch

    def _send(self, batch: Sequence[Request]) -> _Trip:
        for request in batch:
            request.serial = request.serial or next(self._serials)
        began = real_seconds()
        try:
            return _Trip(batch, began, self.driver.send(batch, self._sender_id))
        except Exception as error:
            raise_if_from_signal(error)
            return _Trip(batch, began, partial(list, [error] * len(batch)))

    def _receive(self, trip: _Trip) -> None:
        requests = trip.requests
        try:
            responses = self._in_time(trip.responses)
        except Exception as error:
            raise_if_from_signal(error)
            responses = [error] * len(requests)
        for request, response in zip(requests, responses, strict=True):
            if on_answer := request.on_answer:
                request.on_answer = None  # A cycle would keep the store open.
                if not isinstance(response, Exception):
                    on_answer(response)
        with self.lock:
            answered = self._settle(requests, responses, trip.began)
            self._sender = self._sender if self._trips else 0
        if answered:
            nudge_all(answered)

    def _settle(
        self, batch: Sequence[Request], responses: Sequence[Any], began: float
    ) -> list[Any]:
        """Give each request its outcome, and return the sleepers of those who wait."""
        now, outage, failed, waiting = real_seconds(), None, [], []
        for at, request in enumerate(batch):
            if request.sleeper and not request.is_done:
                waiting.append(request.sleeper)
            if not isinstance(response := responses[at], Exception):
                request.answers, request.is_done = response, True
                if request.is_abandoned and (undo := request.undoing()):
                    self._retries.append(undo)
                self._queue.extendleft(request.follow_ups)
                continue
            if isinstance(response, self.driver.errors):
                outage = response
                failed.append((request, self.driver.may_have_run(response)))
            if not request.is_done:
                request.error, request.is_done = response, True
        if outage is None:
            self.outage, self._retry_at, self._cooldown = None, 0.0, 0.0
            self._quickest = min(now - began, _DRIFT * self._quickest or math.inf)
            away = sum(len(trip.requests) for trip in self._trips)
            self._expected = len(self._queue) + away + (len(waiting) or 1)
            if self._expected > 1 and not away:
                self._expected = min(self._expected, self.driver.batch_size)
                self._linger_until = now + min((now - began) / 4, _LONGEST_LINGER)
            return waiting

        self.outage = outage
        self._cooldown = max(self._cooldown, _LEAST_COOLDOWN, _COOLDOWN_PER_FAILURE * (now - began))
        self._retry_at, self._cooldown_until = now + _RETRY, now + self._cooldown
        # Those who queued behind a timeout would only wait out one more, and those for whom the
        # batch had no room might never get past the retries.
        was_slow = now - began > self.driver.timeout / 2
        was_full = len(batch) == self.driver.batch_size
        while self._queue and (was_slow or (was_full and self._queue[0].written < began)):
            request = self._queue.popleft()
            request.error, request.is_done = outage, True
            failed.append((request, False))
            waiting += [request.sleeper] if request.sleeper else []
        while self._trips:  # They would go the same way, and must not overtake the retries.
            self.driver.give_up()
            for request in self._trips.popleft().requests:
                waiting += [request.sleeper] if request.sleeper and not request.is_done else []
                request.error, request.is_done = outage, True
                failed.append((request, True))
        unsent, self._retries = self._retries, deque()
        for request, may_have_run in failed:
            self._recover(request, may_have_run)
        self._retries = deque(
            sorted([*self._retries, *unsent], key=lambda each: each.serial or math.inf)
        )
        if (excess := len(self._retries) - _MOST_RETRIES) > 0:
            log.warning("a store is down, and %d endings or pauses for it were dropped", excess)
            for _ in range(excess):
                self._retries.popleft()
        return waiting

    def _recover(self, request: Request, may_have_run: bool) -> None:
        if request.must_arrive:
            self._retries.append(request)
            if may_have_run:
                request.mark_in_doubt()
        elif may_have_run and (undo := request.undoing()):
            self._retries.append(undo)
