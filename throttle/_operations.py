"""What goes to a store and what comes back. Times are microseconds."""

import os
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ._algorithms import Quota
from ._checks import MAX_WAIT, SECOND
from ._rule import Rule

MIN_HINT = SECOND // 20


class Limit(NamedTuple):
    """A rule with its quotas worked out."""

    rule: Rule
    main: Quota
    burst: Quota | None


class Demand:
    """What one call asks of each limit. `sole` and `amount` are set if one quota decides alone."""

    __slots__ = ("costs", "charges", "exempt", "span", "sole", "amount", "wire")

    def __init__(self, limits: Sequence[Limit], costs: Mapping[str, int]) -> None:
        self.costs = costs
        self.charges = [(limit, costs.get(limit.rule.unit, 0)) for limit in limits]
        self.exempt = not any(costs.values())
        self.span = max((limit.main.window for limit in limits), default=SECOND)
        self.sole: Quota | None = None
        self.amount = 0
        self.wire: bytes | None = None  # the Redis store's encoding, kept for next time
        if len(limits) == 1 and limits[0].burst is None and self.charges[0][1]:
            self.sole, self.amount = limits[0].main, self.charges[0][1]


def new_id() -> int:
    """Return an id for a call: never 0, exact in a double, and unlikely in any other process."""
    return int.from_bytes(os.urandom(6)) + 1


class Terms(NamedTuple):
    """What a call with an end asks besides quota. A `max_in_flight` of 0 takes no slot."""

    call_id: int
    hold: int
    max_in_flight: int
    refundable: bool


class Blocker(IntEnum):
    """What a refused call waits for. Only a wait for TIME is exact."""

    TIME = 0
    HOLD = 1
    SLOT = 2
    LINE = 3


class Refusal:
    """A no. The call cannot pass sooner than `wait`."""

    __slots__ = ("wait", "rule", "blocker")

    def __init__(self, wait: int, rule: Rule | None, blocker: Blocker = Blocker.TIME) -> None:
        self.wait = wait if wait < MAX_WAIT else MAX_WAIT
        self.rule = rule
        self.blocker = blocker

    @property
    def retry_after(self) -> float:
        """The wait in seconds. A hint has a floor, so that retrying on it does not spin."""
        return (max(self.wait, MIN_HINT) if self.blocker else self.wait) / SECOND


class Receipt(NamedTuple):
    """A yes: which quota paid for each limit, and when the charge lands.

    A refund needs the account to have the same `epoch`, which a reset changes.
    `from_fallback` says that a stand-in answered for a store that was down.
    """

    payers: Sequence[Quota] = ()
    stamp: int = 0
    epoch: int = 0
    from_fallback: bool = False


PAID = Receipt()  # The yes to a call without terms.

Verdict = Receipt | Refusal


class Ending(IntEnum):
    """How far a call has come."""

    RUNNING = 0
    RETURNED = 1
    FAILED = 2


class Settlement(NamedTuple):
    """Corrections to a call's cost, its ending, and the slot to free (0 for none)."""

    call_id: int
    receipt: Receipt
    changes: Sequence[tuple[Quota, int]]
    ending: Ending
    slot_id: int


class Snapshot(NamedTuple):
    """What a demand would be told, with (remaining, reset_after) for each of its limits."""

    refusal: Refusal | None
    usage: Sequence[tuple[int, int]]
    in_flight: int
    paused_for: int
