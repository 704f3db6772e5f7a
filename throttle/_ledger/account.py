"""One key's account: rules all or nothing, burst, holds, slots, the pause, and who goes next."""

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
    LINE,
    PAID,
    RETURNED,
    RUNNING,
    RUNNING_CALLS,
    SKIPS,
    SLOT,
    TIME,
    UNTIL_RENEWED,
    Finish,
    Operation,
    Pause,
    Peek,
    Receipt,
    Refusal,
    Renew,
    Snapshot,
    Take,
    Verdict,
)
from .algorithms import METERS
from .fixed_window import FixedWindow
from .holds import Holds
from .meter import Meter
from .tickets import Tickets
from .timers import EndlessTimers, Timers

if TYPE_CHECKING:
    from .learner import Learner

_NO_WAIT = (0, TIME)
_NOBODY: Mapping[str, int] = {}


class Host:
    """What an account needs of the store that keeps it. These answers suit memory."""

    __slots__ = ()

    lease = 10 * MAX_WAIT  # Nobody can die and leave a slot in another's memory.

    def timers(self, kind: str) -> Timers:
        """Return an empty place for timers."""
        return EndlessTimers() if kind == "slot" else Timers()

    def unix_offset(self) -> int:
        """Return what to add to the account's time to get Unix time."""
        return 0


class Account:
    """The state of one key. Call `advance` before the operations of each moment.

    Only a shared store gives it `tickets`. `changed` says that it must be stored again.
    """

    __slots__ = (
        *("host", "meters", "holds", "slots", "pause", "epoch", "tickets", "learner", "changed"),
    )

    rate = False  # Never a call's rate, so that the memory store's shortcut passes accounts by.

    def __init__(self, host: Host) -> None:
        self.host = host
        self.meters: dict[str, Meter] = {}
        self.holds: Holds | None = None
        self.slots: Timers | None = None
        self.pause: tuple[int, int] | None = None  # (since, ends)
        self.epoch = 0
        self.tickets: Tickets | None = None
        self.learner: Learner | None = None
        self.changed = False

    def advance(self, now: int) -> None:
        """Charge the holds whose time is up, and drop the leases and the like that have run out."""
        holds, slots = self.holds, self.slots
        if holds and holds.timers.soonest <= now and holds.timers.count:
            while hold := holds.pop_ended(now):
                self._land(holds, hold[3][1], hold[0])
        while slots and slots.soonest <= now and slots.pop_ended(now):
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

    def judge(self, take: Take, now: int, looks_only: bool = False) -> Sequence[Rate] | Refusal:
        """Return the rate that would pay for each rule, or why the call cannot pass."""
        verdict = self._fit(take, now, _NOBODY, 0, looks_only)
        has_others = take.standing.ahead or (self.tickets and self.tickets.by_owner)
        if not has_others or isinstance(verdict, Refusal) or take.standing.role == SKIPS:
            return verdict
        return self._fit_behind_others(take, self.tickets or Tickets(0), now, looks_only)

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

    def _surely_fits(self, take: Take, now: int) -> bool:
        """Say cheaply that a call fits under one rule or none, where it does, as most do."""
        charges = take.charges
        if self.pause or take.standing.ahead or (self.tickets and self.tickets.by_owner):
            return False
        if take.max_in_flight and self.slots and self.slots.count >= take.max_in_flight:
            return False
        if (rate := charges.sole) is None:
            return not (
                charges.items or (self.learner and self.learner.wait(charges.costs, _NOBODY, now))
            )
        meter, need = self.meters.get(rate.id), charges.amount
        if self.holds and self.holds.timers.count and rate.id in self.holds.by_rate:
            need += self.holds.by_rate[rate.id].total
        if need > rate.size:
            return False
        return meter is None or (meter.rate is rate and not meter.wait(rate, now, need))

    def _fit(
        self, take: Take, now: int, ahead: Mapping[str, int], slots_ahead: int, looks_only: bool
    ) -> Sequence[Rate] | Refusal:
        charges = take.charges
        longest = self.pause[1] - now if self.pause else 0
        blamed, worst, recheck, payers = None, TIME, 0, []
        for rule, payer, burst, amount in charges.items:
            wait = _NO_WAIT
            if not charges.exempt:
                others = ahead.get(rule.unit, 0) if ahead else 0
                wait = self._wait(payer, take, now, amount, others, looks_only)
                # A cost of 0 always fits a burst quota, and must not slip past debt that way.
                if burst and amount and wait != _NO_WAIT:
                    burst_wait = self._wait(burst, take, now, amount, others, looks_only)
                    if burst_wait < wait:
                        wait, payer = burst_wait, burst
            payers.append(payer)
            if wait[1] > worst:
                worst = wait[1]
            if wait[0] > longest:
                longest, blamed = wait[0], rule
        if self.learner and charges.learns and not charges.exempt:
            learned_wait = self.learner.wait(charges.costs, ahead, now)
            if learned_wait > longest:
                longest, blamed = learned_wait, None
                if self.learner.flights.count:  # Any reply may shorten it.
                    worst = max(worst, RUNNING_CALLS)
        if take.max_in_flight:
            taken = self.slots.count if self.slots else 0
            if taken + slots_ahead >= take.max_in_flight:
                worst, recheck = SLOT, self._until_a_lease_ends(now)
        return Refusal(longest, blamed, worst, recheck) if longest or worst else payers

    def _fit_behind_others(
        self, take: Take, tickets: Tickets, now: int, looks_only: bool
    ) -> Sequence[Rate] | Refusal:
        """A call that fits alone may pass those who wait only if there is room for them too."""
        owners = tickets.ahead_of(take, now)
        ahead, slots = dict(take.standing.ahead or ()), take.standing.slots_ahead
        for ticket in (tickets.by_owner[owner] for owner in owners):
            slots += ticket.slots
            for unit, cost in ticket.costs.items():
                ahead[unit] = ahead.get(unit, 0) + cost
        verdict = self._fit(take, now, ahead, slots, looks_only)
        if not (isinstance(verdict, Refusal) or any(tickets.bars(each, take) for each in owners)):
            return verdict
        recheck = 0
        if owners and not looks_only:
            self.changed |= tickets.alert(owners, now)
            recheck = min(tickets.by_owner[owner].expires for owner in owners) - now
        wait, rule = (verdict.wait, verdict.rule) if isinstance(verdict, Refusal) else (0, None)
        return Refusal(wait, rule, LINE, recheck)

    def _until_a_lease_ends(self, now: int) -> int:
        has_any = self.slots and self.slots.count
        return max(1, min(self.slots.soonest - now, MAX_WAIT)) if self.slots and has_any else 0

    def _meter(self, rate: Rate, take: Take, now: int, looks_only: bool) -> Meter | None:
        meter = self.meters.get(rate.id)
        if meter is None or meter.rate is rate:
            return meter
        current = meter.under(rate, now, take.rules_age)
        if current is not meter and not looks_only:
            self.meters[rate.id], self.changed = current, True
        return current

    def _wait(
        self, rate: Rate, take: Take, now: int, amount: int, others: int, looks_only: bool
    ) -> tuple[int, int]:
        """Return the time until `amount` fits beside what is held and what `others` wait for."""
        if amount > rate.size:
            return MAX_WAIT, TIME
        if amount + others > rate.size:
            return self._wait(rate, take, now, rate.size, 0, looks_only)[0], LINE
        meter, holds = self._meter(rate, take, now, looks_only), self.holds
        held = holds.by_rate.get(rate.id) if holds and holds.timers.count else None
        need = amount + others + (held.total if held else 0)
        if not (holds and held) or need <= rate.size:
            wait = meter.wait(rate, now, need) if meter else 0
            return (min(wait, MAX_WAIT), TIME) if wait else _NO_WAIT

        # Some holds must be charged and drain first. At best, the running calls return now.
        meter, at = meter.scratch(now) if meter else None, now
        if held.running:
            meter, need = self._charged(meter, rate, now, held.running), need - held.running
        for ends, _, _, (is_running, amounts) in holds.timers if need > rate.size else ():
            if not is_running and (part := amounts.get(rate.id)):
                meter, need, at = self._charged(meter, rate, ends, part), need - part, ends
                if need <= rate.size:
                    break
        wait = at - now + (meter.wait(rate, at, min(need, rate.size)) if meter else 0)
        return min(wait, MAX_WAIT), RUNNING_CALLS if held.running else TIME

    def _finish(self, finish: Finish, now: int) -> tuple[int, bool]:
        self.changed = True
        ending, holds, stamp = finish.ending, self.holds, finish.receipt.stamp
        had_slot = self.slots.pop(finish.slot_id) is not None if self.slots else False
        hold = holds.pop(finish.call_id) if holds else None
        amounts = hold[3][1] if hold else _NOBODY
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

    def _peek(self, take: Take, now: int) -> Snapshot:
        usage = []
        for _, main, burst, _ in take.charges.items:
            remaining = reset_after = 0
            for rate in (main, burst) if burst else (main,):
                meter = self._meter(rate, take, now, looks_only=True)
                has_holds = self.holds and self.holds.timers.count
                held = self.holds.by_rate.get(rate.id) if self.holds and has_holds else None
                used = (meter.used(now) if meter else 0) + (held.total if held else 0)
                remaining += max(0, rate.size - used)
                reset_after = max(reset_after, self._wait(rate, take, now, rate.size, 0, True)[0])
            usage.append((remaining, reset_after))
        verdict = self.judge(take, now, looks_only=True)
        return Snapshot(
            verdict if isinstance(verdict, Refusal) else None,
            usage,
            self.slots.count if self.slots else 0,
            self.pause[1] - now if self.pause else 0,
            self.learner.report(now) if self.learner else None,
        )

    def _new_learner(self, call_id: int, now: int) -> Learner:
        from .learner import Learner  # Only those who learn pay to load it.

        self.learner = Learner(self.host.timers("flight"), call_id, now)
        return self.learner

    def _charged(self, meter: Meter | None, rate: Rate, at: int, amount: int) -> Meter:
        meter = meter or METERS[rate.algorithm](rate, at)
        if rate.calendar and isinstance(meter, FixedWindow) and at >= meter.closes:
            offset = self.host.unix_offset()
            meter.open(at, rate.calendar.boundary_after(at + offset) - offset)
        meter.take(rate, at, amount, True)
        return meter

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
            if amounts[rate_id]:
                self._charge(holds.by_rate[rate_id].rate, at, amounts[rate_id], self.epoch != 0)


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
