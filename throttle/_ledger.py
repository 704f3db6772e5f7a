"""One key's account: rules all or nothing, burst, holds, slots and the pause.

Like the algorithms, it has no I/O, lock or clock, and its other copy is stores/_lua/ledger.lua.
"""

from __future__ import annotations

from ._algorithms import METERS, Meter, Quota
from ._checks import MAX_WAIT
from ._holds import Hold, Holds
from ._operations import (
    PAID,
    Blocker,
    Demand,
    Ending,
    Receipt,
    Refusal,
    Settlement,
    Snapshot,
    Terms,
    Verdict,
)

Span = tuple[int, int]  # (since, ends)

_NO_WAIT = (0, Blocker.TIME)


class Account:
    """The state of one key. Call `advance` before each operation."""

    __slots__ = ("meters", "holds", "slots", "pause", "epoch")

    quota = False  # Never a call's quota, so that the memory store's shortcut passes accounts by.

    def __init__(self) -> None:
        self.meters: dict[str, Meter] = {}
        self.holds: Holds | None = None
        self.slots: dict[int, Span | None] = {}  # by call id; None if it has no lease
        self.pause: Span | None = None
        self.epoch = 0

    def advance(self, now: int) -> None:
        """Charge the holds whose time is up, and drop what has expired."""
        if self.holds is not None:
            while hold := self.holds.first_ended(now):
                self.holds.remove(hold)
                self._charge_hold(self.holds, hold, hold.ends)
            if not self.holds:
                self.holds = None
        for quota_id, meter in list(self.meters.items()):
            meter.trim(now)
            if meter.expiry(now) <= now:
                del self.meters[quota_id]
        if not self.meters and self.holds is None:
            self.epoch = 0
        if self.pause and self.pause[1] <= now:
            self.pause = None

    def expire_leases(self, now: int) -> None:
        """Free the slots whose lease has run out."""
        self.slots = {id_: span for id_, span in self.slots.items() if not span or span[1] > now}

    def take(self, demand: Demand, terms: Terms | None, now: int, lease: int = 0) -> Verdict:
        """Admit a call under every limit, or under none."""
        payers, refusal = self._judge(demand, terms.max_in_flight if terms else 0, now)
        if refusal:
            return refusal
        paying = zip(payers, demand.charges, strict=True)
        charges = [(quota, amount) for quota, (_, amount) in paying if amount]
        if terms and terms.hold and charges:
            stamp = now + terms.hold
            amounts = {quota.id: amount for quota, amount in charges}
            self.holds = self.holds or Holds()
            hold = Hold(terms.call_id, now, stamp, True, amounts)
            self.holds.add(hold, (quota for quota, _ in charges))
        else:
            stamp = now
            for quota, amount in charges:
                self._charge(quota, now, amount, bool(terms and terms.refundable))
        if not terms:
            return PAID
        if terms.max_in_flight:
            self.slots[terms.call_id] = (now, now + lease) if lease else None
        if terms.refundable:
            self.epoch = self.epoch or terms.call_id
        return Receipt(payers, stamp, self.epoch)

    def settle(self, settlement: Settlement, now: int) -> int:
        """Correct a call's cost and record its ending. Return when its charge lands."""
        call_id, receipt, changes, ending, slot_id = settlement
        self.slots.pop(slot_id, None)
        holds = self.holds
        hold = holds.by_id.get(call_id) if holds else None
        if holds is not None and hold:
            holds.remove(hold)
        for quota, change in changes:
            if change > 0:
                self._charge(quota, now, change, False)
            elif hold:
                hold.amounts[quota.id] += change
            elif receipt.epoch == self.epoch and quota.id in self.meters:
                self.meters[quota.id].refund(now, receipt.stamp, -change)
        if holds is not None and hold:
            if ending is Ending.RETURNED:
                self._charge_hold(holds, hold, now)
                return now
            hold.running = ending is Ending.RUNNING
            holds.add(hold)
        return receipt.stamp

    def peek(self, demand: Demand, now: int) -> Snapshot:
        """Answer as `take` would, and say what is left, changing nothing."""
        usage = []
        for limit, _ in demand.charges:
            quotas = [limit.main, limit.burst] if limit.burst else [limit.main]
            remaining = sum(self._remaining(quota, now) for quota in quotas)
            reset_after = max(self._wait(quota, now, quota.size)[0] for quota in quotas)
            usage.append((remaining, reset_after))
        paused_for = self.pause[1] - now if self.pause else 0
        return Snapshot(self._judge(demand, 0, now)[1], usage, len(self.slots), paused_for)

    def extend_pause(self, length: int, now: int) -> None:
        """Pause the key, unless it is paused for longer already."""
        if now + length > (self.pause[1] if self.pause else now):
            self.pause = (now, now + length)

    def reset(self) -> None:
        """Forget usage, holds and the pause. Slots stay, because their calls still run."""
        self.meters = {}
        self.holds = self.pause = None
        self.epoch = 0

    def rewind(self, now: int) -> None:
        """After a clock has stepped back, move whatever starts in the future to `now`."""

        def clamped(span: Span) -> Span:
            return span if span[0] <= now else (now, now + span[1] - span[0])

        for meter in self.meters.values():
            meter.rewind(now)
        if self.holds:
            for hold in list(self.holds):
                self.holds.remove(hold)
                hold.since, hold.ends = clamped((hold.since, hold.ends))
                self.holds.add(hold)
        self.slots = {call_id: span and clamped(span) for call_id, span in self.slots.items()}
        self.pause = self.pause and clamped(self.pause)
        self.epoch = 0  # Receipts name stamps that have now moved.

    def expiry(self, now: int) -> int:
        """Return the time from which the account can be forgotten."""
        ends = [now, *(meter.expiry(now) for meter in self.meters.values())]
        ends += [span[1] if span else now + MAX_WAIT for span in self.slots.values()]
        if self.pause:
            ends.append(self.pause[1])
        if self.holds:
            for held in self.holds.by_quota.values():
                quota, meter = held.quota, self.meters.get(held.quota.id)
                landed = max(self.holds.last_end(), meter.expiry(now) if meter else now)
                windows = 1
                if quota.algorithm == "token_bucket":
                    windows += (held.total + (meter.used(quota, now) if meter else 0)) // quota.rate
                ends.append(landed + windows * quota.window)
        return min(max(ends), now + MAX_WAIT)

    def _judge(
        self, demand: Demand, max_in_flight: int, now: int
    ) -> tuple[list[Quota], Refusal | None]:
        """Choose the quota that would pay for each limit, and find the longest wait."""
        longest = self.pause[1] - now if self.pause else 0
        blamed, worst = None, Blocker.TIME
        payers = []
        for (rule, payer, burst), amount in demand.charges:
            wait = _NO_WAIT if demand.exempt else self._wait(payer, now, amount)
            # A cost of 0 always fits a burst quota, and must not slip past debt that way.
            if wait[0] and burst and amount:
                burst_wait = self._wait(burst, now, amount)
                if burst_wait < wait:
                    wait, payer = burst_wait, burst
            payers.append(payer)
            worst = max(worst, wait[1])
            if wait[0] > longest:
                longest, blamed = wait[0], rule
        if max_in_flight and len(self.slots) >= max_in_flight:
            worst = Blocker.SLOT
        return payers, Refusal(longest, blamed, worst) if longest or worst else None

    def _wait(self, quota: Quota, now: int, amount: int) -> tuple[int, Blocker]:
        """Return the time until `amount` fits beside what is held."""
        if amount > quota.size:
            return MAX_WAIT, Blocker.TIME
        meter = self.meters.get(quota.id)
        held = self.holds.by_quota.get(quota.id) if self.holds else None
        need = amount + held.total if held else amount
        if not (self.holds and held) or need <= quota.size:
            return (
                (min(meter.wait(quota, now, need), MAX_WAIT), Blocker.TIME) if meter else _NO_WAIT
            )

        # Some holds must be charged and drain first. At best, the running calls return now.
        meter = meter.scratch(now) if meter else METERS[quota.algorithm](quota, now)
        at = now
        if held.running:
            meter.take(held.quota, now, held.running, force=True)
            need -= held.running
        for hold in self.holds:
            if need <= quota.size:
                break
            if not hold.running and (part := hold.amounts.get(quota.id)):
                at = hold.ends
                meter.take(held.quota, at, part, force=True)
                need -= part
        wait = min(at - now + meter.wait(quota, at, need), MAX_WAIT)
        return wait, Blocker.HOLD if held.running else Blocker.TIME

    def _remaining(self, quota: Quota, now: int) -> int:
        meter = self.meters.get(quota.id)
        held = self.holds.by_quota.get(quota.id) if self.holds else None
        used = (meter.used(quota, now) if meter else 0) + (held.total if held else 0)
        return max(0, quota.size - used)

    def _charge(self, quota: Quota, at: int, amount: int, refundable: bool) -> None:
        meter = self.meters.get(quota.id)
        if meter is None:
            meter = self.meters[quota.id] = METERS[quota.algorithm](quota, at)
        meter.take(quota, at, amount, force=True)
        if refundable:
            meter.expect_refund(at)

    def _charge_hold(self, holds: Holds, hold: Hold, at: int) -> None:
        for quota_id, amount in hold.amounts.items():
            if amount:
                self._charge(holds.by_quota[quota_id].quota, at, amount, bool(self.epoch))
