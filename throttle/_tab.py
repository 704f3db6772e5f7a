"""What an admitted call has taken, and how that is corrected and given back."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial

from ._algorithms import Quota
from ._events import Cost, log
from ._gate import Gate
from ._locks import run_unlocked
from ._operations import Demand, Ending, Receipt, Settlement, Terms, Verdict
from ._running import Claim, Slot


class Tab:
    """The part of a `Call` that outlasts its admission, which sets the terms, receipt and claim."""

    __slots__ = (
        *("gate", "key", "demand", "is_async", "_is_estimate", "_terms", "_receipt", "_claim"),
        *("_ending", "_ended", "_costs", "_pending"),
    )

    def __init__(self, gate: Gate, key: Hashable, demand: Demand, is_estimate: bool) -> None:
        self.gate = gate
        self.key = key
        self.demand = demand
        self.is_async = False
        self._is_estimate = is_estimate
        self._terms: Terms | None = None
        self._receipt: Receipt | None = None
        self._claim: Claim | None = None
        self._ending = Ending.RUNNING
        self._ended = False
        self._costs: dict[str, tuple[int, int]] = {}  # by unit: (counted, of which refundable)
        self._pending: Future[None] | None = None

    @property
    def is_admitted(self) -> bool:
        return self._receipt is not None

    def set_active(self, active: bool) -> None:
        """Note that a generator resumes or yields. In between, other calls are not nested in it."""
        if self._claim and active:
            self._claim.activate()
        elif self._claim:
            self._claim.active = False

    def changes_for(self, actual_cost: Cost) -> dict[str, int]:
        """Check what the call really cost, and return the corrections by unit."""
        changes = {}
        for unit, actual in self.gate.policy.costs(actual_cost, "actual_cost").items():
            estimate = self.demand.costs.get(unit, 0)
            counted, refundable = self._costs.get(unit, (estimate, estimate))
            changes[unit] = change = max(actual - counted, -refundable)
            self._costs[unit] = (counted + change, refundable + min(change, 0))
        return changes

    def correct(self, changes: dict[str, int]) -> None:
        """Apply corrections now, without ending the call."""
        self._dispatch(self._record, changes, self._ending, None, awaited=False)

    def end(
        self, ending: Ending, changes: dict[str, int] | None = None, pause: int = 0
    ) -> Future[None] | None:
        """End the call. Return the store's work if it goes on in another thread.

        Calling it again finishes an ending that was interrupted, and otherwise does nothing.
        """
        self._ending, gate, terms = self._ending or ending, self.gate, self._terms
        is_open = self._claim or (terms and (terms.hold or self._is_estimate))
        if (is_open or pause) and not self._ended:
            release = partial(self._release, changes or {}, pause)
            run_unlocked(release, gate.book.guard, gate.lines, gate.running)
        self._ended = True
        return self._pending

    def _release(self, changes: dict[str, int], pause: int) -> None:
        slot = self.gate.running.give_up(self._claim) if self._claim else None
        # A call that failed may have been cancelled, and then its task waits for nothing more.
        self._dispatch(self._close, changes, pause, slot, awaited=self._ending is Ending.RETURNED)

    def _dispatch(self, work: Callable[..., None], *args: object, awaited: bool) -> None:
        """Do work on the store, after this call's earlier work, and then wake the line."""
        earlier, remote = self._pending, self.gate.book.remote

        def in_turn() -> None:
            if earlier:
                earlier.result()
            work(*args)
            self.gate.lines.wake(self.key)

        if self.is_async and remote:
            workers = remote._workers
            self._pending = (workers.submit if awaited else workers.submit_unawaited)(in_turn)
        else:
            in_turn()

    def _close(self, changes: dict[str, int], pause: int, slot: Slot | None) -> None:
        gate = self.gate
        try:
            if pause:  # First, so that nobody gets the freed slot in between.
                gate.pause(self.key, pause)
        except Exception:
            log.exception("limiter %r: pausing failed", gate.audience.name)
        finally:
            self._record(changes, self._ending, slot)
            if self._is_estimate:
                gate.running.close_estimate(self.key, self)

    def _record(self, changes: dict[str, int], ending: Ending, slot: Slot | None) -> None:
        terms, receipt = self._terms, self._receipt
        own_slot = slot.id if slot and terms and slot.id == terms.call_id else 0
        if terms and receipt:
            by_quota = self._by_quota(receipt, changes)
            if by_quota or own_slot or terms.hold:
                stamp = self._settle(Settlement(terms.call_id, receipt, by_quota, ending, own_slot))
                self._receipt = receipt._replace(stamp=stamp)
        if slot and not own_slot:  # as when this call outlived the one that it was nested in
            self._settle(Settlement(0, slot.receipt, (), ending, slot.id))

    def _undo(self, answer: Future[Verdict], terms: Terms) -> None:
        """Give back what the store granted to a task that was cancelled meanwhile."""
        if answer.exception() is None and isinstance(receipt := answer.result(), Receipt):
            refund = self._by_quota(receipt, {unit: -n for unit, n in self.demand.costs.items()})
            slot_id = terms.call_id if terms.max_in_flight else 0
            self._settle(Settlement(terms.call_id, receipt, refund, Ending.RETURNED, slot_id))
            self.gate.lines.wake(self.key)

    def _by_quota(self, receipt: Receipt, changes: dict[str, int]) -> list[tuple[Quota, int]]:
        return [
            (payer, change)
            for payer, (limit, _) in zip(receipt.payers, self.demand.charges, strict=True)
            if (change := changes.get(limit.rule.unit))
        ]

    def _settle(self, settlement: Settlement) -> int:
        try:
            return self.gate.book.settle(self.key, settlement)
        except Exception:
            log.exception("limiter %r: settling a call failed", self.gate.audience.name)
            return settlement.receipt.stamp
