"""One key's account: whether a call fits beside what has been spent, and what changes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model import causes
from .._model.charges import Rate
from .._model.checks import MAX_WAIT
from .._model.operations import (
    ADMITTED,
    PAID,
    Blocker,
    Finish,
    Note,
    Notes,
    Operation,
    Pause,
    Peek,
    Receipt,
    Refusal,
    Renew,
    Reset,
    Role,
    Snapshot,
    Take,
    Verdict,
)
from .._model.timers import Timers
from .tickets import Tickets
from .usage import NOBODY, Host, Usage

if TYPE_CHECKING:
    from .._learning.scopes import Scopes

_SLOT_HINT = 4  # A caller is told to wait this much less than the slots have stayed taken.


class Paused(NamedTuple):
    """A key's pause."""

    since: int
    ends: int
    reason: str = ""


class Account(Usage):
    """Call `advance` before the operations of each moment.

    Only a shared store gives it `tickets`.
    """

    __slots__ = ("slots", "pause", "tickets", "learning", "slot_taken_at", "notes")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.slots: Timers | None = None
        self.pause: Paused | None = None
        self.tickets: Tickets | None = None
        self.learning: Scopes | None = None
        self.slot_taken_at = 0
        self.notes: dict[str, tuple[str, int]] | None = None  # if it is a record: (text, ends)

    def advance(self, now: int) -> None:
        """Charge the holds whose time is up, and drop the leases and the like that have run out."""
        holds, slots, learning = self.holds, self.slots, self.learning
        if holds and holds.timers.count and holds.timers.soonest <= now:
            self.land_ended_holds(now)
        if self.counted and self.is_idle(now):
            self.counted = None
        if slots and slots.count and slots.soonest <= now:
            slots.drop_ended(now)
        if learning:
            for timers in learning.timers:
                timers.drop_ended(now)
        if self.pause and self.pause.ends <= now:
            self.pause = None
        if self.tickets and self.tickets.by_owner:
            self.tickets.expire(now)

    def apply(self, operation: Operation, now: int) -> Any:
        """Run one operation, and return what it gives."""
        if type(operation) is Finish:
            return self._finish(operation, now)
        if type(operation) is Take:
            verdict = self.judge(operation, now)
            if type(verdict) is Refusal:
                return self.refuse(operation, verdict, now)
            return self.admit(operation, verdict, now)  # type: ignore[arg-type]
        if type(operation) is Peek:
            return self._peek(operation, now)
        if type(operation) is Note:
            return self._note(operation, now)
        self.changed = True
        if type(operation) is Renew:
            return self._renew(operation, now)
        if type(operation) is Pause:
            self._pause(operation.length, operation.reason, now)
        elif type(operation) is Reset:
            self.reset()
            if operation.frees_slots and self.slots:
                self.slots.clear()
        self._alert_everyone(now)
        return None

    def judge(self, take: Take, now: int, looks_only: bool = False) -> Sequence[Rate] | Refusal:
        """Return the rate that would pay for each rule, or why the call cannot pass."""
        verdict = self._fit(take, now, NOBODY, 0, looks_only)
        has_others = take.standing.ahead or (self.tickets and self.tickets.by_owner)
        if not has_others or isinstance(verdict, Refusal) or take.standing.role == Role.SKIPS:
            return verdict
        return self._fit_behind_others(take, self.tickets or Tickets(0), now, looks_only)

    def refuse(self, take: Take, refusal: Refusal, now: int) -> Refusal:
        """Leave a ticket, if the call is going to wait here."""
        if self.tickets and take.standing.role in (Role.JOINS, Role.LEADS):
            self.tickets.leave(take, refusal, now)
            self.changed = True
        return refusal

    def step_aside(self, take: Take, now: int) -> None:
        """Withdraw the call's ticket, as it no longer waits here."""
        if self.tickets and self.tickets.by_owner:
            self.changed |= self.tickets.step_aside(take, now)

    def admit(self, take: Take, payers: Sequence[Rate], now: int) -> Receipt:
        """Charge a call that `judge` has just passed."""
        self.changed = True
        if self.tickets:
            self.step_aside(take, now)
        charges, call_id = take.charges, take.call_id
        stamp = self.spend(take, payers, now) if payers else now
        cleared = None
        if charges.learns and not charges.exempt and (self.learning or call_id):
            cleared = self.open_learning().depart(take, now)
        if not call_id:
            return PAID
        if take.max_in_flight:
            self.slots = self.slots or self.host.timers("slot")
            self.slots.add((now + self.host.lease, call_id, now, None))
            self.slot_taken_at = now
        if take.refundable:
            self.epoch = self.epoch or call_id
        elif not cleared:
            return ADMITTED
        return Receipt(payers, stamp, self.epoch, cleared)

    def open_learning(self) -> Scopes:
        """Return what the key has learned."""
        if self.learning is None:
            from .._learning.scopes import Scopes  # Only those who learn pay to load it.

            self.learning = Scopes(self.host.timers)
        return self.learning

    def learning_timers(self) -> Sequence[Timers]:
        """Return those in which it keeps what it has learned."""
        return self.learning.timers if self.learning else ()

    def reset(self) -> None:
        """Forget usage, holds, the pause and what was learned."""
        for timers in (self.holds and self.holds.timers, *self.learning_timers()):
            if timers:
                timers.clear()
        self.meters = {}
        self.holds = self.counted = self.pause = self.learning = None
        self.epoch = 0

    def rewind(self, now: int) -> None:
        """After a clock has stepped back, move whatever starts in the future to `now`."""
        for meter in self.meters.values():
            meter.rewind(now)
        for timers in (self.holds and self.holds.timers, self.slots):
            if timers:
                timers.rewind(now)
        if self.learning:
            self.learning.rewind(now)
        if self.pause and self.pause.since > now:
            self.pause = Paused(now, now + self.pause.ends - self.pause.since, self.pause.reason)
        if self.tickets:
            self._alert_everyone(now)
            self.tickets.by_owner = {}
        self.epoch = 0  # Receipts name stamps that have now moved.
        self.changed = True

    def expiry(self, now: int) -> int:
        """Return the time from which the account can be forgotten."""
        ends = [self.drained_at(now), self.pause.ends if self.pause else now]
        for timers in (self.slots, *self.learning_timers()):
            if timers and timers.count:
                ends.append(timers.latest())
        if self.tickets:
            ends += [ticket.expires for ticket in self.tickets.by_owner.values()]
        ends += [until for _, until in (self.notes or {}).values()]
        return min(max(ends), now + MAX_WAIT)

    def _fit(
        self, take: Take, now: int, ahead: Mapping[str, int], slots_ahead: int, looks_only: bool
    ) -> Sequence[Rate] | Refusal:
        charges = take.charges
        verdict = self.fit_rules(take, now, ahead, looks_only) if charges.items else ()
        refusal = verdict if type(verdict) is Refusal else None
        if self.pause:
            refusal = _worse(
                Refusal(
                    self.pause.ends - now, None, Blocker.TIME, 0, causes.PAUSE, self.pause.reason
                ),
                refusal,
            )
        if take.max_in_flight and (full := self._lack_of_slots(take, slots_ahead, now)):
            refusal = _worse(refusal, full)
        if self.learning and charges.learns and not charges.exempt:
            learned = self.learning.refusal(take, ahead, now)
            if learned and not (refusal and learned.is_advisory):
                refusal = _worse(refusal, learned)
        return refusal or verdict

    def _lack_of_slots(self, take: Take, slots_ahead: int, now: int) -> Refusal | None:
        slots = self.slots
        taken = slots.count if slots else 0
        if taken + slots_ahead < take.max_in_flight:
            return None
        recheck = max(1, min(slots.soonest - now, MAX_WAIT)) if slots and taken else 0
        refusal = Refusal(0, None, Blocker.SLOT, recheck, causes.SLOTS)
        refusal.hint = min(max(0, now - self.slot_taken_at) // _SLOT_HINT, recheck)
        return refusal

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
        if isinstance(verdict, Refusal):
            return Refusal(
                verdict.wait, verdict.rule, Blocker.QUEUE, recheck, causes.LINE, "", verdict.lane
            )
        return Refusal(0, None, Blocker.QUEUE, recheck, causes.LINE)

    def _peek(self, peek: Peek, now: int) -> Snapshot:
        verdict = self.judge(take := peek.take, now, looks_only=True)
        snapshot = Snapshot(
            verdict if isinstance(verdict, Refusal) else None,
            self.left_under_rules(take, now),
            self.slots.count if self.slots else 0,
            self.pause.ends - now if self.pause else 0,
            () if take.charges.items else self.meters_in_use(now),
        )
        if self.learning:
            self.learning.report(snapshot, peek, now)
        return snapshot

    def _finish(self, finish: Finish, now: int) -> tuple[int, bool]:
        self.changed = True
        had_slot = self.slots.pop(finish.slot_id) is not None if self.slots else False
        stamp = self.settle(finish, now) if self.holds or finish.changes else finish.receipt.stamp
        if finish.learning:
            self.open_learning().hear(finish.learning, now)
        if self.tickets and self.tickets.by_owner:
            self.tickets.withdraw(finish.call_id, now)
            self._alert_everyone(now)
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
            self._alert_everyone(now)
        return ends

    def _pause(self, length: int | None, reason: str, now: int) -> None:
        if length is None:
            self.pause = None
            if self.learning:
                self.learning.resume(now)
        elif now + length > (self.pause.ends if self.pause else now):
            self.pause = Paused(now, now + length, reason)

    def _note(self, note: Note, now: int) -> Notes:
        notes = dict(self.notes or ())
        for field, change in note.changes.items():
            text, length = change or ("", 0)
            if not (note.only_extends and now + length < notes.get(field, ("", now))[1]):
                notes[field], self.changed = (text, now + length), True
        self.notes = {field: (text, ends) for field, (text, ends) in notes.items() if ends > now}
        return {
            field: (text, ends - now)
            for field, (text, ends) in self.notes.items()
            if note.wanted is None or field.partition(":")[0] in note.wanted
        }

    def _alert_everyone(self, now: int) -> None:
        if self.tickets:
            self.tickets.alert(self.tickets.by_owner, now)


def _worse(first: Refusal | None, second: Refusal | None) -> Refusal | None:
    """Return one refusal for two: the longer wait with its cause, and the less certain blocker."""
    if not (first and second):
        return first or second
    longer = second if second.wait > first.wait else first
    longer.blocker, longer.recheck, longer.hint = (
        max(first.blocker, second.blocker),
        first.recheck or second.recheck,
        first.hint or second.hint,
    )
    return longer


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
