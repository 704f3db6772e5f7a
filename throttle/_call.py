"""Getting one call admitted."""

from collections.abc import Hashable
from typing import Literal, NamedTuple, get_args

from ._checks import SECOND, Duration, check_choice, duration
from ._errors import LimiterRuleInvalidError, RateLimitExceeded
from ._events import Cost
from ._gate import Gate
from ._line import Line
from ._operations import Refusal, Terms, Verdict, new_id
from ._running import Claim, Slot
from ._runtimes import outcome_of, running_loop
from ._tab import Tab
from ._waiting import Wait
from .stores._base import Remote

Mode = Literal["raise", "block"]


class Manner(NamedTuple):
    """How a call behaves. Times are microseconds. Only a call that `ends` takes a slot."""

    block: bool = False
    max_wait: int | None = None
    hold: int = 0
    ends: bool = False
    refundable: bool = False
    is_estimate: bool = False  # whether a refund is likely enough to be worth waiting for


def manner_of(mode: Mode, max_wait: Duration | None, hold: Duration) -> Manner:
    """Check the options that the decorator and `permit` share."""
    check_choice(mode, "mode", get_args(Mode))
    if max_wait is not None and mode != "block":
        raise LimiterRuleInvalidError(
            f"max_wait={max_wait!r} means nothing in mode 'raise': drop it, or pass mode='block'"
        )
    limit = None if max_wait is None else duration(max_wait, "max_wait")
    return Manner(mode == "block", limit, duration(hold, "hold"), ends=True)


class Call(Tab):
    """Making one checks the key, cost and tier, and spends nothing."""

    __slots__ = ("cost", "tier", "manner", "lane", "refusal")

    def __init__(
        self, gate: Gate, key: Hashable, cost: Cost, tier: str | None, manner: Manner
    ) -> None:
        gate.check_key(key)
        super().__init__(gate, key, gate.policy.demand(key, cost, tier), manner.is_estimate)
        self.cost = cost
        self.tier = tier
        self.manner = manner
        self.refusal: Refusal | None = None  # from the quick path, so as not to ask twice

    async def admit(self, is_async: bool) -> Refusal | None:
        """Get the call admitted, waiting if it may. Return why not."""
        gate, key, manner, refusal = self.gate, self.key, self.manner, self.refusal
        self.is_async = is_async
        if manner.ends and gate.policy.max_in_flight and (slot := gate.running.enclosing_slot(key)):
            self._claim = Claim(key, slot)
            gate.running.add(self._claim)
        self.lane = (self.demand.exempt, self._claim is not None)

        # Answers from a remote store come in any order, so callers who may wait always line up.
        lines_up = manner.block and (gate.book.remote is not None or key in gate.waiting)
        if refusal is None and not lines_up:
            line = None
            if key in gate.waiting:
                line = gate.lines.obstacle(key, self.lane, running_loop() if is_async else None)
            refusal = await (self.refusal_behind(line) if line else self.ask())
        waited = 0
        if lines_up or (refusal and manner.block):
            wait = Wait(self, manner.max_wait)
            refusal = await wait.run(refusal)
            if gate.audience.listeners and (refusal or wait.place.line.refusal):
                waited = gate.now() - wait.began
        if gate.audience.listeners:
            kind: Literal["allowed", "rejected"] = "rejected" if refusal else "allowed"
            retry_after = refusal.retry_after if refusal else None
            gate.audience.tell(kind, key, self.cost, waited / SECOND, retry_after)
        return refusal

    async def start(self, is_async: bool) -> None:
        """Get the call admitted, or raise. Follow it with `end`, whatever happens."""
        if refusal := await self.admit(is_async):
            raise RateLimitExceeded(
                refusal.retry_after, key=self.key, name=self.gate.audience.name, rule=refusal.rule
            )

    async def ask(self, renew: bool = False) -> Refusal | None:
        """Ask the store once; with `renew`, under the rules now in force."""
        gate, key, manner = self.gate, self.key, self.manner
        if renew:
            self.demand = gate.policy.demand(key, self.cost, self.tier)
        slots = gate.policy.max_in_flight if manner.ends and self._claim is None else 0
        remote = gate.book.remote if self.is_async else None
        terms = None
        if slots or manner.hold or manner.refundable or remote:
            terms = Terms(new_id(), manner.hold, slots, manner.refundable or remote is not None)
        claim = Claim(key, Slot(terms.call_id)) if terms and slots else None

        if remote and terms:
            verdict = await self._take_in_worker(remote, terms)
        else:
            verdict = self._take_here(terms, claim)
        if isinstance(verdict, Refusal):
            return verdict
        self._terms, self._receipt = terms, verdict
        if claim:
            self._claim, claim.slot.receipt = claim, verdict
            gate.running.add(claim)
        if manner.is_estimate:
            gate.running.open_estimate(key, self)
        return None

    def _take_here(self, terms: Terms | None, claim: Claim | None) -> Verdict:
        # With the claim in place first, `end` frees the slot wherever Ctrl-C strikes.
        before, self._claim = self._claim, claim or self._claim
        try:
            verdict = self.gate.book.take(self.key, self.demand, terms)
        except Exception:
            self._claim = before
            raise
        if isinstance(verdict, Refusal):
            self._claim = before
        return verdict

    async def _take_in_worker(self, remote: Remote, terms: Terms) -> Verdict:
        answer = remote._workers.submit(self.gate.book.take, self.key, self.demand, terms)
        try:
            return await outcome_of(answer)
        except BaseException:
            if not answer.cancel():
                remote._workers.submit_unawaited(self._undo, answer, terms)
            raise

    async def refusal_behind(self, line: Line) -> Refusal:
        """Return what to tell this call for being behind `line`."""
        snapshot = await self.gate.run(self.is_async, self.gate.book.peek, self.key, self.demand)
        return self.gate.refusal_behind(line, snapshot.refusal)

    def is_stuck(self) -> bool:
        """Say whether every slot belongs to a call that this one's wait would hold up."""
        stuck = self.gate.running.slots_stuck_behind(self.key, self.is_async)
        return stuck >= self.gate.policy.max_in_flight > 0
