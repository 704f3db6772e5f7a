"""What one key has spent, and whether a call fits beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .._model.charges import Rate
from .._model.checks import MAX_WAIT
from .._model.operations import (
    LINE,
    RUNNING_CALLS,
    SKIPS,
    SLOT,
    TIME,
    Refusal,
    Snapshot,
    Take,
)
from .algorithms import METERS
from .fixed_window import FixedWindow
from .holds import Holds
from .meter import Meter
from .tickets import Tickets
from .timers import EndlessTimers, Timers

if TYPE_CHECKING:
    from .learner import Learner

NOBODY: Mapping[str, int] = {}
_NO_WAIT = (0, TIME)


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


class Room:
    """The state of one key, and the questions about it. `Account` adds the changes.

    Only a shared store gives it `tickets`. `changed` says that it must be stored again.
    """

    __slots__ = (
        *("host", "meters", "holds", "slots", "pause", "epoch", "tickets", "learner", "changed"),
    )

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

    def judge(self, take: Take, now: int, looks_only: bool = False) -> Sequence[Rate] | Refusal:
        """Return the rate that would pay for each rule, or why the call cannot pass."""
        verdict = self._fit(take, now, NOBODY, 0, looks_only)
        has_others = take.standing.ahead or (self.tickets and self.tickets.by_owner)
        if not has_others or isinstance(verdict, Refusal) or take.standing.role == SKIPS:
            return verdict
        return self._fit_behind_others(take, self.tickets or Tickets(0), now, looks_only)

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

    def _surely_fits(self, take: Take, now: int) -> bool:
        """Say cheaply that a call fits under one rule or none, where it does, as most do."""
        charges = take.charges
        if self.pause or take.standing.ahead or (self.tickets and self.tickets.by_owner):
            return False
        if take.max_in_flight and self.slots and self.slots.count >= take.max_in_flight:
            return False
        if (rate := charges.sole) is None:
            return not (
                charges.items or (self.learner and self.learner.wait(charges.costs, NOBODY, now))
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

    def _charged(self, meter: Meter | None, rate: Rate, at: int, amount: int) -> Meter:
        meter = meter or METERS[rate.algorithm](rate, at)
        if rate.calendar and isinstance(meter, FixedWindow) and at >= meter.closes:
            offset = self.host.unix_offset()
            meter.open(at, rate.calendar.boundary_after(at + offset) - offset)
        meter.take(rate, at, amount, True)
        return meter
