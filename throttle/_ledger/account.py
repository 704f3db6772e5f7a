"""One key's account, and the operations that change it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._model.charges import Rate
from .._model.checks import MAX_WAIT
from .._model.operations import (
    ADMITTED,
    CANCELLED,
    JOINS,
    LEADS,
    PAID,
    RETURNED,
    RUNNING,
    UNTIL_RENEWED,
    Finish,
    Operation,
    Pause,
    Peek,
    Receipt,
    Refusal,
    Renew,
    Take,
    Verdict,
)
from .holds import Holds
from .room import NOBODY, Room

if TYPE_CHECKING:
    from .learner import Learner


class Account(Room):
    """Call `advance` before the operations of each moment."""

    __slots__ = ()

    rate = False  # Never a call's rate, so that the memory store's shortcut passes accounts by.

    def advance(self, now: int) -> None:
        """Charge the holds whose time is up, and drop the leases and the like that have run out."""
        holds, slots = self.holds, self.slots
        if holds and holds.timers.count and holds.timers.soonest <= now:
            while hold := holds.pop_ended(now):
                self._land(holds, hold[3][1], hold[0])
        while slots and slots.count and slots.soonest <= now and slots.pop_ended(now):
            pass
        if self.pause and self.pause[1] <= now:
            self.pause = None
        if self.tickets and self.tickets.by_owner:
            self.tickets.expire(now)
        if self.learner and not self.learner.advance(now):
            self.learner = None

    def drop_spent_meters(self, now: int) -> None:
        """Forget the meters in which nothing counts. That changes no answer, so it can wait."""
        for rate_id, meter in tuple(self.meters.items()):
            if meter.expiry(now) <= now:
                del self.meters[rate_id]
        if not self.meters and not (self.holds and self.holds.timers.count):
            self.epoch = 0

    def apply(self, operation: Operation, now: int) -> Any:
        """Run one operation, and return what it gives."""
        if type(operation) is Finish:
            return self._finish(operation, now)
        if type(operation) is Take:
            if self._surely_fits(operation, now):
                return self.admit(operation, operation.charges.mains, now)
            verdict = self.judge(operation, now)
            if type(verdict) is Refusal:
                return self.refuse(operation, verdict, now)
            return self.admit(operation, verdict, now)  # type: ignore[arg-type]
        if type(operation) is Peek:
            return self._peek(operation.take, now)
        self.changed = True
        if type(operation) is Renew:
            return self._renew(operation, now)
        if type(operation) is Pause:
            self._pause(operation.length, now)
        else:
            self.reset()
        if self.tickets:
            self.tickets.alert(self.tickets.by_owner, now)
        return None

    def refuse(self, take: Take, refusal: Refusal, now: int) -> Refusal:
        """Leave a ticket, if the call is going to wait here."""
        if self.tickets and take.standing.role in (JOINS, LEADS):
            self.tickets.leave(take, refusal, now)
            self.changed = True
        return refusal

    def step_aside(self, take: Take, now: int) -> None:
        """Withdraw the call's ticket, as it no longer waits here."""
        if self.tickets and self.tickets.by_owner:
            leads = take.standing.role == LEADS
            self.changed |= self.tickets.withdraw(take.call_id, leads, now)

    def admit(self, take: Take, payers: Sequence[Rate], now: int) -> Receipt:
        """Charge a call that `judge` has just passed."""
        self.changed = True
        if self.tickets:
            self.step_aside(take, now)
        charges, call_id, stamp, departure = take.charges, take.call_id, now, None
        amounts = charges.amounts if payers is charges.mains else charges.paid_by(payers)
        if take.hold and amounts:
            stamp += take.hold if take.hold != UNTIL_RENEWED else self.host.lease
            self.holds = self.holds or Holds(self.host.timers("hold"))
            self.holds.add((stamp, call_id, now, (True, amounts)), payers)
        else:
            for rate in payers:
                if amount := amounts.get(rate.id):
                    self._charge(rate, now, amount, take.refundable)
        if charges.learns and not charges.exempt and (self.learner or take.reports):
            departure = (self.learner or self._new_learner(call_id, now)).send(take, now)
        if not call_id:
            return PAID
        if take.max_in_flight:
            self.slots = self.slots or self.host.timers("slot")
            self.slots.add((now + self.host.lease, call_id, now, None))
        if take.refundable:
            self.epoch = self.epoch or call_id
        elif departure is None:
            return ADMITTED
        return Receipt(payers, stamp, self.epoch, departure)

    def reset(self) -> None:
        """Forget usage, holds, the pause and what was learned."""
        if self.holds:
            self.holds.timers.clear()
        if self.learner:
            self.learner.flights.clear()
        self.meters = {}
        self.holds = self.pause = self.learner = None
        self.epoch = 0

    def rewind(self, now: int) -> None:
        """After a clock has stepped back, move whatever starts in the future to `now`."""
        for meter in self.meters.values():
            meter.rewind(now)
        for timers in (self.holds and self.holds.timers, self.slots):
            if timers:
                timers.rewind(now)
        if self.pause and self.pause[0] > now:
            self.pause = (now, now + self.pause[1] - self.pause[0])
        if self.tickets:
            self.tickets.alert(self.tickets.by_owner, now)
            self.tickets.by_owner = {}
        if self.learner:
            self.learner.rewind(now)
        self.epoch = 0  # Receipts name stamps that have now moved.
        self.changed = True

    def expiry(self, now: int) -> int:
        """Return the time from which the account can be forgotten."""
        ends = [now, *[meter.expiry(now) for meter in self.meters.values()]]
        if self.slots and self.slots.count:
            ends.append(self.slots.latest())
        if self.pause:
            ends.append(self.pause[1])
        if self.tickets:
            ends += [ticket.expires for ticket in self.tickets.by_owner.values()]
        if self.learner:
            ends.append(self.learner.expiry())
        if self.holds and self.holds.timers.count:
            for held in self.holds.by_rate.values():
                rate, meter = held.rate, self.meters.get(held.rate.id)
                landed = max(self.holds.timers.latest(), meter.expiry(now) if meter else now)
                windows = 2 if rate.calendar else 1  # A day can have 25 hours.
                if rate.algorithm == "token_bucket":
                    windows += (held.total + (meter.used(now) if meter else 0)) // rate.count
                ends.append(landed + windows * rate.window)
        return min(max(ends), now + MAX_WAIT)

    def _finish(self, finish: Finish, now: int) -> tuple[int, bool]:
        self.changed = True
        ending, holds, stamp = finish.ending, self.holds, finish.receipt.stamp
        had_slot = self.slots.pop(finish.slot_id) is not None if self.slots else False
        hold = holds.pop(finish.call_id) if holds else None
        amounts = hold[3][1] if hold else NOBODY
        for rate, change in finish.changes:
            if change > 0:
                self._charge(rate, now, change, False)
            elif hold:
                amounts = {**amounts, rate.id: amounts[rate.id] + change}
            elif finish.receipt.epoch == self.epoch and rate.id in self.meters:
                self.meters[rate.id].refund(now, stamp, -change)
        if holds and hold:
            if ending == RETURNED:
                self._land(holds, amounts, stamp := now)
            elif ending != CANCELLED:
                rates = [holds.by_rate[rate_id].rate for rate_id in amounts]
                holds.add((*hold[:3], (ending == RUNNING, amounts)), rates)
        if self.learner and (finish.feedback or ending != RUNNING):
            self.learner.hear(finish, now)
        if self.tickets and self.tickets.by_owner:
            self.tickets.withdraw(finish.call_id, False, now)
            self.tickets.alert(self.tickets.by_owner, now)
        return stamp, had_slot

    def _renew(self, renew: Renew, now: int) -> int | None:
        is_lease = renew.hold is None
        timers = self.slots if is_lease else self.holds and self.holds.timers
        timer = timers.pop(renew.call_id) if timers and timers.count else None
        if not (timers and timer):
            return None
        ends = now + (self.host.lease if renew.hold is None else renew.hold)
        timers.add((ends, renew.call_id, now, timer[3]))
        if ends <= now:
            self.advance(now)
            if self.tickets:
                self.tickets.alert(self.tickets.by_owner, now)
        return ends

    def _pause(self, length: int | None, now: int) -> None:
        if length is None:
            self.pause = None
            if self.learner:
                self.learner.resume(now)
        elif now + length > (self.pause[1] if self.pause else now):
            self.pause = (now, now + length)

    def _new_learner(self, call_id: int, now: int) -> Learner:
        from .learner import Learner  # Only those who learn pay to load it.

        self.learner = Learner(self.host.timers("flight"), call_id, now)
        return self.learner

    def _charge(self, rate: Rate, at: int, amount: int, refundable: bool) -> None:
        meter = self.meters.get(rate.id)
        if meter is None or rate.calendar:
            meter = self.meters[rate.id] = self._charged(meter, rate, at, amount)
        else:
            meter.take(rate, at, amount, True)
        if refundable:
            meter.expect_refund(at)

    def _land(self, holds: Holds, amounts: Mapping[str, int], at: int) -> None:
        for rate_id in amounts:
            if amount := amounts[rate_id]:
                self._charge(holds.by_rate[rate_id].rate, at, amount, self.epoch != 0)


def take_together(levels: Sequence[tuple[Account, Take, int]]) -> list[Verdict]:
    """Admit a call at every level, each at its own time, or at none."""
    judged = [account.judge(take, now) for account, take, now in levels]
    stop = next((each for each in judged if isinstance(each, Refusal)), None)
    verdicts: list[Verdict] = []
    for (account, take, now), verdict in zip(levels, judged, strict=True):
        if stop is None and not isinstance(verdict, Refusal):
            verdicts.append(account.admit(take, verdict, now))
        elif verdict is stop:  # A call waits at the lowest level that stops it.
            verdicts.append(account.refuse(take, stop, now))
        else:
            account.step_aside(take, now)
            verdicts.append(verdict if isinstance(verdict, Refusal) else None)
    return verdicts
