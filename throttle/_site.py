"""What a decorated function does before and after its body."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ._call import Call, Manner
from ._checks import Duration, duration
from ._errors import ThrottleError
from ._events import Cost, log
from ._limiter import RateLimiter
from ._operations import PAID, Ending, Refusal
from ._selectors import Args, Kwargs, Select


@dataclass(slots=True)
class Site:
    """One use of the decorator. `limiter` is None if only `find_limiter` can tell."""

    limiter: RateLimiter | None
    find_limiter: Select | None
    key: Select
    key_positions: tuple[int, int]
    cost: Cost
    find_cost: Select | None
    tier: Select | None
    manner: Manner
    actual_cost: Callable[[Any], Cost | None] | None
    pause_on: Callable[[Any], Duration | None] | None

    def entry(self) -> Callable[[Any, Args, Kwargs], Call | None]:
        """Return the function that begins a call. Its None means admitted, with no more to do."""
        cost, find_key, manner = self.cost, self.key, self.manner
        needs_more = self.find_cost or self.tier or self.actual_cost or self.pause_on or manner.hold
        if needs_more or type(cost) is not int:
            return self.new_call
        position, position_if_bound = self.key_positions

        def enter(instance: Any, args: Args, kwargs: Kwargs) -> Call | None:
            limiter = self.limiter or self.limiter_for(instance, args, kwargs)
            at = position if instance is None else position_if_bound
            key = args[at] if 0 <= at < len(args) else find_key(instance, args, kwargs)
            gate = limiter._gate
            demand = gate.quick.get(cost)
            if demand is None or gate.waiting:
                return Call(gate, key, cost, None, manner)
            verdict = gate.book.take(key, demand)
            if verdict is PAID or type(verdict) is not Refusal:
                return None
            call = Call(gate, key, cost, None, manner)
            call.refusal = verdict
            return call

        return enter

    def limiter_for(self, instance: Any, args: Args, kwargs: Kwargs) -> RateLimiter:
        """Find the limiter of a call."""
        assert self.find_limiter is not None
        limiter: RateLimiter = self.find_limiter(instance, args, kwargs)
        return limiter

    def new_call(self, instance: Any, args: Args, kwargs: Kwargs) -> Call:
        """Run the selectors, and check what they give."""
        limiter = self.limiter or self.limiter_for(instance, args, kwargs)
        key = self.key(instance, args, kwargs)
        cost = self.find_cost(instance, args, kwargs) if self.find_cost else self.cost
        tier = self.tier(instance, args, kwargs) if self.tier else None
        return Call(limiter._gate, key, cost, tier, self.manner)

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
