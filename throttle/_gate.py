"""A limiter's live parts: its book in a store, its lines and its running calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from ._checks import SECOND
from ._clock import Timeline, reader_of
from ._events import Audience
from ._line import Line, Lines
from ._operations import Blocker, Demand, Refusal
from ._policy import Policy
from ._running import Running
from ._runtimes import outcome_of
from ._simulated import SimulatedClock
from .stores._base import Book, check_hashable

T = TypeVar("T")


class Gate:
    """What calls pass through. `frozen_time` puts a second gate in front of a limiter's own.

    While `waiting` is empty, a call whose int cost is in one of two tables needs nothing but
    `book.take`: `direct` is for a sync request, and `quick` for any decorated call. A table stays
    empty if the limiter uses a feature that needs more.
    """

    __slots__ = (
        *("direct", "quick", "waiting", "book", "policy", "audience", "check_key"),
        *("lines", "running", "simulated", "_read_clock"),
    )

    def __init__(
        self,
        book: Book,
        policy: Policy,
        audience: Audience,
        check_key: Callable[[Hashable], object] = check_hashable,
    ) -> None:
        self.book = book
        self.policy = policy
        self.audience = audience
        self.check_key = check_key
        self.lines = Lines()
        self.waiting = self.lines.by_key
        self.running = Running()
        self.simulated = book.clock if isinstance(book.clock, SimulatedClock) else None
        self._read_clock = reader_of(self.simulated) if self.simulated else Timeline(book.clock).now
        self.choose_path()

    def choose_path(self) -> None:
        """Open or close the short paths, after a change of policy or listeners."""
        plain = self.check_key is check_hashable and not self.audience.listeners
        self.direct: dict[int, Demand] = self.policy.untiered.demands if plain else {}
        self.quick = {} if self.book.remote or self.policy.max_in_flight else self.direct

    def now(self) -> int:
        """Read the clock that waits are timed by, in microseconds."""
        with self.lines.lock:
            return self._read_clock()

    async def run(self, is_async: bool, operation: Callable[..., T], *args: object) -> T:
        """Run an operation on the book, off the event loop if it does I/O."""
        if is_async and self.book.remote:
            return await outcome_of(self.book.remote._workers.submit(operation, *args))
        return operation(*args)

    def refusal_behind(self, line: Line, own: Refusal | None) -> Refusal:
        """Return what to tell a caller who is behind `line`, and alone would be told `own`."""
        due, theirs = line.due, line.refusal
        wait = 0 if due is None else max(0, due - self.now())
        if own is not None and own.wait >= wait:
            return Refusal(own.wait, own.rule, Blocker.LINE)
        return Refusal(wait, theirs.rule if theirs else None, Blocker.LINE)

    def pause(self, key: Hashable, length: int) -> None:
        """Stop the key's callers for `length` microseconds."""
        self.check_key(key)
        if length:
            self.book.pause(key, length)
            self.lines.wake(key)  # Some may now be certain to wait too long.
            self.audience.tell("paused", key, retry_after=length / SECOND)
