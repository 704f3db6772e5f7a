"""What a decorated function does before and after its body."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ._call import Call, Manner
from ._checks import Duration, duration
from ._errors import ThrottleError
from ._events import Cost, log
from ._gate import Gate
from ._limiter import RateLimiter
from ._operations import Ending, Refusal
from ._selectors import Args, Kwargs, Select


@dataclass(slots=True, eq=False, repr=False)
class Site:
    """One use of the decorator. `limiter` is None if only `find_limiter` can tell."""

    limiter: RateLimiter | None
    find_limiter: Select | None
    key: Select
    key_position: int  # where in a plain function's args the key is, if it is one of them
    cost: Cost
    find_cost: Select | None
    tier: Select | None
    manner: Manner
    actual_cost: Callable[[Any], Cost | None] | None
    pause_on: Callable[[Any], Duration | None] | None

    @property
    def plain_cost(self) -> int:
        """The cost to look up in `Gate.quick`, or -1, which is never there, if more is needed."""
        needs_more = self.find_cost or self.tier or self.actual_cost or self.pause_on
        return self.cost if type(self.cost) is int and not (needs_more or self.manner.hold) else -1

    def limiter_for(self, instance: Any, args: Args, kwargs: Kwargs) -> RateLimiter:
        """Find the limiter of a call."""
        assert self.find_limiter is not None
        limiter: RateLimiter = self.find_limiter(instance, args, kwargs)
        return limiter

    def new_call(self, instance: Any, args: Args, kwargs: Kwargs) -> Call:
        """Run the selectors, and check what they give."""
        limiter = self.limiter or self.limiter_for(instance, args, kwargs)
        key = self.key(instance, args, kwargs)
        return self.call_at(limiter._gate, key, None, instance, args, kwargs)

    def call_at(
        self, gate: Gate, key: Hashable, verdict: object, instance: Any, args: Args, kwargs: Kwargs
    ) -> Call:
        """Do the rest of `new_call`, for a call that may have been refused once already."""
        cost = self.find_cost(instance, args, kwargs) if self.find_cost else self.cost
        tier = self.tier(instance, args, kwargs) if self.tier else None
        call = Call(gate, key, cost, tier, self.manner)
        if isinstance(verdict, Refusal):
            call.refusal = verdict
        return call

    def returned(self, call: Call, result: object) -> Future[None] | None:
        """End a call that returned. Return the store's work, if it is worth waiting for."""
        changes, pause = None, 0
        try:
            if self.actual_cost:
                try:
                    if (actual := self.actual_cost(result)) is not None:
                        changes = call.changes_for(actual)
                except Exception:
                    log.exception("limiter %r: actual_cost failed", call.gate.audience.name)
            pause = self._pause_for(call, result)
        finally:
            work = call.end(Ending.RETURNED, changes, pause)
        return work

    def raised(self, call: Call, error: BaseException) -> Future[None] | None:
        """End a call that raised, or that was never admitted. Return as `returned` does."""
        pause, ordinary = 0, isinstance(error, Exception)
        try:
            if ordinary and call.is_admitted and not isinstance(error, ThrottleError):
                pause = self._pause_for(call, error)
        finally:
            work = call.end(Ending.FAILED, None, pause)
        return work if ordinary else None  # A cancelled or closed caller must not wait.

    def _pause_for(self, call: Call, outcome: object) -> int:
        try:
            seconds = self.pause_on(outcome) if self.pause_on else None
            return 0 if seconds is None else duration(seconds, "the answer of pause_on")
        except Exception:
            log.exception("limiter %r: pause_on failed", call.gate.audience.name)
            return 0
