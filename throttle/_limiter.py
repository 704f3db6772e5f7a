"""The limiter's public face."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Self

from ._call import Call, Manner, Mode, manner_of
from ._checks import MAX_COUNT, SECOND, Duration, duration, instant
from ._clock import ClockLike
from ._decision import Allowed, Decision, Rejected, RuleStatus, Status
from ._definition import OnStoreError, Storage, policy_of, storage_of
from ._errors import LimiterRuleInvalidError
from ._events import Audience, Cost, Listener
from ._gate import Gate
from ._operations import PAID, Demand, Refusal, Snapshot
from ._permit import Permit
from ._policy import Policy, Rules, TierOf, Tiers
from ._rule import REQUESTS, Algorithm, Rule
from ._runtimes import run_to_end
from ._sandbox import Sandbox, enrol
from .stores._base import Store, check_hashable
from .stores._memory import MemoryBook

_ALLOWED = Allowed()
_AT_ONCE = Manner()


class RateLimiter:
    """Decides, for each key, whether a call may go ahead. Safe to share between threads and tasks.

    Give a count and a window, or `rules`, or `tiers`. `max_in_flight` also works alone.

    Args:
        max_requests: The count of a single rule. It and the next four are as on `Rule`.
        window_seconds: That rule's window, in seconds or as a timedelta.
        rules: Rules that must all allow a call.
        tiers: Rules by tier name.
        tier_of: Returns a key's tier, for calls that name none.
        max_in_flight: How many of a key's decorated calls or permits may run at once.
        name: Shown in errors and events. On a shared store, limiters of one name share a quota.
        store: A store or its URL. By default, this limiter's own memory.
        on_store_error: "raise", "allow" (let calls through) or "local" (limit in memory).
        clock: Replaces the store's clock.
    """

    def __init__(
        self,
        max_requests: int | None = None,
        window_seconds: Duration | None = None,
        *,
        algorithm: Algorithm | None = None,
        capacity: int | None = None,
        burst: Rule | None = None,
        rules: Rules | None = None,
        tiers: Tiers | None = None,
        tier_of: TierOf | None = None,
        max_in_flight: int | None = None,
        name: str | None = None,
        store: Store | str | None = None,
        on_store_error: OnStoreError = "raise",
        clock: ClockLike | None = None,
    ) -> None:
        one_rule = (max_requests, window_seconds, algorithm, capacity, burst)
        self._policy = policy_of(*one_rule, rules, tiers, tier_of, max_in_flight)
        self._audience = Audience(name)
        self._open(storage_of(name, store, on_store_error, clock))

    @property
    def name(self) -> str | None:
        """The name given. A decorator with none uses its function's."""
        return self._audience.name

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules in force, of all tiers."""
        return self._policy.rules

    @property
    def max_requests(self) -> int:
        """The count of the limiter's only rule."""
        return self._only_rule().max_requests

    @property
    def window_seconds(self) -> float:
        """The window of the limiter's only rule, in seconds."""
        return self._only_rule().window

    def allow(self, key: Hashable, timestamp: float | None = None) -> bool:
        """Spend one request if it fits: now, or at `timestamp` seconds (in memory only)."""
        gate = self._gate
        if timestamp is not None:
            return self._allow_at(gate, key, instant(timestamp, "timestamp"))
        demand = gate.direct.get(1)
        if demand is None or gate.waiting:
            return run_to_end(Call(gate, key, 1, None, _AT_ONCE).admit(False)) is None
        return gate.book.take(key, demand, None, False) is PAID

    def allow_request(self, client_id: Hashable) -> bool:
        """Spend one request if it fits now."""
        return self.allow(client_id)

    def request(self, key: Hashable = None, *, cost: Cost = 1, tier: str | None = None) -> Decision:
        """Spend `cost` if it fits now, and otherwise say how long to wait."""
        gate = self._gate
        demand = gate.direct.get(cost) if type(cost) is int and tier is None else None
        if demand is None or gate.waiting:
            return _decision(run_to_end(Call(gate, key, cost, tier, _AT_ONCE).admit(False)))
        return _decision(gate.book.take(key, demand))

    async def request_async(
        self, key: Hashable = None, *, cost: Cost = 1, tier: str | None = None
    ) -> Decision:
        """Do as `request`, without blocking the event loop."""
        return _decision(await Call(self._gate, key, cost, tier, _AT_ONCE).admit(True))

    def permit(
        self,
        key: Hashable = None,
        *,
        cost: Cost = 1,
        tier: str | None = None,
        mode: Mode = "block",
        max_wait: Duration | None = None,
        hold: Duration = 0,
    ) -> Permit:
        """Limit a `with` or `async with` block. The options are as on `rate_limited`."""
        manner = manner_of(mode, max_wait, hold)._replace(refundable=True, is_estimate=cost != 1)
        self._gate.check_key(key)
        self._policy.demand(key, cost, tier)
        return Permit(lambda: Call(self._gate, key, cost, tier, manner))

    def remaining_requests(self, key: Hashable = None, *, tier: str | None = None) -> int:
        """Return how many requests the key has left now, under its tightest rule."""
        rules = self.status(key, tier=tier).rules
        of_requests = [each for each in rules if each.rule.unit == REQUESTS]
        return min((each.remaining for each in of_requests or rules), default=MAX_COUNT)

    def retry_after(
        self, key: Hashable = None, *, cost: Cost = 1, tier: str | None = None
    ) -> float:
        """Return the seconds until `request` would pass, or 0.0. Spends nothing."""
        gate = self._gate
        demand, snapshot = run_to_end(_peek(gate, key, cost, tier, is_async=False))
        line = gate.lines.obstacle(key, (demand.exempt, False))
        refusal = gate.refusal_behind(line, snapshot.refusal) if line else snapshot.refusal
        return refusal.retry_after if refusal else 0.0

    def status(self, key: Hashable = None, *, tier: str | None = None) -> Status:
        """Return the key's standing. Spends nothing."""
        return run_to_end(_status(self._gate, key, tier, is_async=False))

    async def status_async(self, key: Hashable = None, *, tier: str | None = None) -> Status:
        """Do as `status`, without blocking the event loop."""
        return await _status(self._gate, key, tier, is_async=True)

    def pause(self, key: Hashable, seconds: Duration) -> None:
        """Stop every caller of the key for `seconds`. Never shortens an earlier pause."""
        self._gate.pause(key, duration(seconds, "the pause"))

    async def pause_async(self, key: Hashable, seconds: Duration) -> None:
        """Do as `pause`, without blocking the event loop."""
        await self._gate.run(True, self._gate.pause, key, duration(seconds, "the pause"))

    def reset(self, key: Hashable) -> None:
        """Forget the key's usage and pause. Running calls keep their slots."""
        gate = self._gate
        gate.check_key(key)
        gate.book.reset(key)
        gate.lines.wake(key)

    def reset_all(self) -> None:
        """Reset every key, for every process on the store."""
        self._gate.book.reset_all()
        self._gate.lines.wake_all()

    def set_rules(self, rules: Rules | None = None, *, tiers: Tiers | None = None) -> None:
        """Replace the rules or tiers, for waiting calls too. Usage in the same window stays."""
        if rules is None and tiers is None:
            raise LimiterRuleInvalidError("set_rules was given nothing: pass rules or tiers=")
        old = self._policy
        self._set_policy(Policy(rules, tiers, old.tier_of, old.max_in_flight or None))

    def __repr__(self) -> str:
        options = {"name": self.name, **self._options()} if self.name else self._options()
        return f"RateLimiter({', '.join(f'{name}={value!r}' for name, value in options.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._storage.is_shared:
            raise TypeError(
                f"{self!r} counts in this process's memory, so a copy would not share its quota: "
                "give it name= and a SQLite or Redis store="
            )
        return partial(type(self), name=self.name, **self._options()), ()

    def __copy__(self) -> Self:
        return self  # A true copy would double the quota.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _options(self) -> dict[str, Any]:
        return self._policy.options() | self._storage.options()

    def _only_rule(self) -> Rule:
        if len(self.rules) != 1:
            raise AttributeError(f"this limiter has {len(self.rules)} rules: read .rules")
        return self.rules[0]

    def _allow_at(self, gate: Gate, key: Hashable, timestamp: int) -> bool:
        if self._storage.is_shared or not isinstance(gate.book, MemoryBook):
            raise LimiterRuleInvalidError(
                "a timestamp works only in memory: drop it, or give the limiter a clock="
            )
        check_hashable(key)
        verdict = gate.book.take_at(key, gate.policy.demand(key, 1, None), timestamp)
        if isinstance(verdict, Refusal):
            gate.audience.tell("rejected", key, 1, retry_after=verdict.retry_after)
            return False
        gate.audience.tell("allowed", key, 1)
        return True

    def _open(self, storage: Storage) -> None:
        self._storage = storage
        self._gate = Gate(storage.open(self.name, self._audience), self._policy, self._audience)
        self._gates: dict[Sandbox | None, Gate] = {None: self._gate}
        enrol(self)

    def _follow_sandboxes(self, sandboxes: Sequence[Sandbox]) -> None:
        store, _, clock = self._storage
        gates: dict[Sandbox | None, Gate] = {None: self._gates[None]}
        for sandbox in sandboxes if clock is None else ():
            # A key that the real store would refuse must fail in tests too.
            check_key = store._check_key if store and store._is_shared else check_hashable
            gates[sandbox] = self._gates.get(sandbox) or Gate(
                sandbox.open(store, self.name), self._policy, self._audience, check_key
            )
        self._gates = gates
        self._gate = next(reversed(gates.values()))

    def _set_policy(self, policy: Policy) -> None:
        self._policy = policy
        for gate in self._gates.values():
            gate.policy = policy
            gate.choose_path()
            gate.lines.wake_all()

    def _set_listeners(self, source: int, listeners: tuple[Listener, ...]) -> None:
        self._audience.follow(source, listeners)
        for gate in self._gates.values():
            gate.choose_path()

    def _redefine(self, other: RateLimiter) -> None:
        self._set_policy(other._policy)
        if other._storage != self._storage:
            self._open(other._storage)


def _decision(verdict: object) -> Decision:
    return Rejected(verdict.retry_after, verdict.rule) if type(verdict) is Refusal else _ALLOWED


async def _peek(
    gate: Gate, key: Hashable, cost: Cost, tier: str | None, is_async: bool
) -> tuple[Demand, Snapshot]:
    gate.check_key(key)
    demand = gate.policy.demand(key, cost, tier, query=True)
    return demand, await gate.run(is_async, gate.book.peek, key, demand)


async def _status(gate: Gate, key: Hashable, tier: str | None, is_async: bool) -> Status:
    demand, snapshot = await _peek(gate, key, 0, tier, is_async)
    rules = tuple(
        RuleStatus(limit.rule, remaining, reset_after / SECOND)
        for (limit, _), (remaining, reset_after) in zip(demand.charges, snapshot.usage, strict=True)
    )
    return Status(rules, snapshot.in_flight, gate.lines.waiting(key), snapshot.paused_for / SECOND)
