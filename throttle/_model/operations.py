"""What goes to a store and what comes back. Times are microseconds.

These are values: nothing changes one. They are plain classes because those are quickest to make.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .charges import Charges, Rate
from .checks import MAX_WAIT, SECOND
from .feedback import Feedback
from .results import Learned
from .rule import Rule

MIN_HINT = SECOND // 20
UNTIL_RENEWED = -1  # as a hold: it lasts until a `Renew` gives it a length


# The blocker: what a refused call waits for. Only a wait for TIME is exact.
TIME, RUNNING_CALLS, SLOT, LINE = range(4)

# The role: how a call stands to those who wait. One that JOINS or LEADS leaves a ticket if refused.
PASSES_BY, JOINS, LEADS, SKIPS = range(4)

# The ending: how far a call has come. One that is CANCELLED never began.
RUNNING, RETURNED, FAILED, CANCELLED = range(4)


class Standing:
    """A call's place among others. `ahead` has the costs that it must leave room for."""

    __slots__ = ("role", "priority", "waited", "ahead", "slots_ahead")

    def __init__(
        self,
        role: int = PASSES_BY,
        priority: int = 0,
        waited: int = 0,
        ahead: Mapping[str, int] | None = None,
        slots_ahead: int = 0,
    ) -> None:
        self.role = role
        self.priority = priority
        self.waited = waited
        self.ahead = ahead
        self.slots_ahead = slots_ahead


PASSING_BY = Standing()


class Take:
    """Admit a call, or spend nothing. It gives a `Verdict`.

    A call with no `call_id` has no end. A `max_in_flight` of 0 takes no slot. One that
    `reports` will tell the learner its reply.
    """

    __slots__ = (
        *("charges", "call_id", "hold", "max_in_flight", "refundable", "reports", "standing"),
        "rules_age",
    )

    def __init__(
        self,
        charges: Charges,
        call_id: int = 0,
        hold: int = 0,
        max_in_flight: int = 0,
        refundable: bool = False,
        reports: bool = False,
        standing: Standing = PASSING_BY,
    ) -> None:
        self.charges = charges
        self.call_id = call_id
        self.hold = hold
        self.max_in_flight = max_in_flight
        self.refundable = refundable
        self.reports = reports
        self.standing = standing
        self.rules_age = charges.age() if charges.age else 0


class Refusal:
    """A no. The call should not pass before `wait`, but may after `recheck`, if that is set."""

    __slots__ = ("wait", "rule", "blocker", "recheck")

    def __init__(self, wait: int, rule: Rule | None, blocker: int = TIME, recheck: int = 0) -> None:
        self.wait = wait if wait < MAX_WAIT else MAX_WAIT
        self.rule = rule
        self.blocker = blocker
        self.recheck = recheck

    @property
    def retry_after(self) -> float:
        """The wait in seconds. A hint has a floor, so that retrying on it does not spin."""
        return (max(self.wait, MIN_HINT) if self.blocker else self.wait) / SECOND


class Receipt:
    """A yes: which rate paid for each rule, and when the charge lands.

    A refund needs the account to have the same `epoch`, which a reset changes. `departure` is the
    learner's note of the call. `from_stand_in` says that the store was down.
    """

    __slots__ = ("payers", "stamp", "epoch", "departure", "from_stand_in")

    def __init__(
        self,
        payers: Sequence[Rate] = (),
        stamp: int = 0,
        epoch: int = 0,
        departure: Any = None,
        from_stand_in: bool = False,
    ) -> None:
        self.payers = payers
        self.stamp = stamp
        self.epoch = epoch
        self.departure = departure
        self.from_stand_in = from_stand_in


PAID = Receipt()  # The yes to a call with no end.
ADMITTED = Receipt()  # The yes to one whose end will have nothing to correct.

# Levels are taken together. One that had room gives None if another refused.
Verdict = Receipt | Refusal | None


class Finish:
    """Correct a call's cost, record how far it has come, and free a slot unless `slot_id` is 0.

    It gives when the call's charge lands, and whether the slot was still there.
    """

    __slots__ = ("call_id", "receipt", "ending", "slot_id", "changes", "feedback")

    def __init__(
        self,
        call_id: int,
        receipt: Receipt,
        ending: int,
        slot_id: int = 0,
        changes: Sequence[tuple[Rate, int]] = (),
        feedback: Feedback | None = None,
    ) -> None:
        self.call_id = call_id
        self.receipt = receipt
        self.ending = ending
        self.slot_id = slot_id
        self.changes = changes
        self.feedback = feedback


class Renew:
    """Start a slot's lease afresh, or else, given a `hold`, the call's hold.

    It gives when that now ends, or None if it had run out. One that `is_routine` will be followed
    by another, so it may be lost.
    """

    __slots__ = ("call_id", "hold", "is_routine")

    def __init__(self, call_id: int, hold: int | None, is_routine: bool = False) -> None:
        self.call_id = call_id
        self.hold = hold
        self.is_routine = is_routine


class Peek:
    """Say what `take` would be told, and what is left, changing nothing. It gives a `Snapshot`."""

    __slots__ = ("take",)

    def __init__(self, take: Take) -> None:
        self.take = take


class Snapshot:
    """A key's standing, with (remaining, reset_after) for each rule."""

    __slots__ = ("refusal", "usage", "in_flight", "paused_for", "learned")

    def __init__(
        self,
        refusal: Refusal | None,
        usage: Sequence[tuple[int, int]],
        in_flight: int,
        paused_for: int,
        learned: Learned | None,
    ) -> None:
        self.refusal = refusal
        self.usage = usage
        self.in_flight = in_flight
        self.paused_for = paused_for
        self.learned = learned


class Pause:
    """Refuse every call for `length`, unless paused for longer. None ends the pause."""

    __slots__ = ("length",)

    def __init__(self, length: int | None) -> None:
        self.length = length


class Reset:
    """Forget usage, holds, the pause and what was learned. Slots stay: their calls still run."""

    __slots__ = ()


Operation = Take | Finish | Renew | Peek | Pause | Reset


def undoing(take: Take, receipt: Receipt | None = None) -> Finish:
    """Return what cancels `take`. Its charges come back only if there is a `receipt` for them."""
    paid = zip(receipt.payers, take.charges.items, strict=False) if receipt else ()
    refunds = [(payer, -charge[3]) for payer, charge in paid if charge[3]]
    slot_id = take.call_id if take.max_in_flight else 0
    return Finish(take.call_id, receipt or PAID, CANCELLED, slot_id, refunds)
