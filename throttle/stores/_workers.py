"""The threads that do a shared store's I/O for tasks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from itertools import count
from typing import NamedTuple, TypeVar

from .._clock import real_seconds
from .._locks import Guarded

T = TypeVar("T")


class Turn(NamedTuple):
    """When an operation was asked for: its place among all others, and the real time."""

    ticket: int
    began: float


_tickets = count()
_submitted: ContextVar[Turn | None] = ContextVar("throttle_turn", default=None)


def submitted_at() -> float | None:
    """Return when the running operation was handed to its worker, if it is in one."""
    turn = _submitted.get()
    return turn.began if turn else None


class Workers(Guarded):
    """A thread pool that starts no thread until it is used, and works after a fork."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self.after_fork()

    def after_fork(self) -> None:
        self._pool = ThreadPoolExecutor(self._size, thread_name_prefix="throttle-store")
        self._unawaited: deque[tuple[int, Future[None]]] = deque()  # by ticket

    def submit(self, operation: Callable[..., T], *args: object) -> Future[T]:
        """Start `operation` in a worker thread."""
        context = copy_context()
        context.run(_submitted.set, Turn(next(_tickets), real_seconds()))
        try:
            return self._pool.submit(context.run, operation, *args)
        except RuntimeError:  # Pools take no work once the main thread has ended.
            done: Future[T] = Future()
            try:
                done.set_result(context.run(operation, *args))
            except Exception as error:
                done.set_exception(error)
            return done

    def submit_unawaited(self, operation: Callable[..., None], *args: object) -> Future[None]:
        """Start an operation that its task cannot wait for, so that `catch_up` does."""
        future = self.submit(operation, *args)
        with self.lock:
            self._unawaited.append((next(_tickets), future))
        return future

    def catch_up(self) -> None:
        """Wait for the unawaited operations that were submitted before the caller's own.

        Those are ahead of it in the pool's queue, so a worker can wait for them too.
        """
        if not self._unawaited:
            return
        turn = _submitted.get()
        ticket = turn.ticket if turn else next(_tickets)
        while True:
            with self.lock:
                if not self._unawaited or self._unawaited[0][0] > ticket:
                    return
                first = self._unawaited[0]
            wait([first[1]])
            with self.lock:
                if self._unawaited and self._unawaited[0] is first:
                    self._unawaited.popleft()
