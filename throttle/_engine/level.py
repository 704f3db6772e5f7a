"""One call's dealings with one limiter: its own, or a parent."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from .._model.charges import Charges, Rate
from .._model.checks import REQUESTS, Cost
from .._model.feedback import Feedback
from .._model.operations import ADMITTED, Finish, Receipt, Take
from ..stores.base import Accounts, Part
from .core import Core
from .line import lines
from .places import Stop
from .policy import Tier
from .slots import SlotUse

_PLAIN_KEYS = (str, type(None), int)  # which every store can hold


class Level:
    """One call at one limiter.

    `take` is set while the store may have something of a call that is not yet admitted, and
    `receipt` once it is. `issuer` is the accounts that gave that.
    """

    # Most calls leave these as they are, and so need not set them.
    take: Take | None = None
    receipt: Receipt | None = None
    use: SlotUse | None = None
    feedback: Feedback | None = None
    _changes: dict[str, int] | None = None  # by unit, yet to be sent
    _costs: dict[str, tuple[int, int]] | None = None  # by unit: (counted, of which refundable)

    def __init__(self, core: Core, key: Hashable, tier: Tier, charges: Charges) -> None:
        self.core = core
        self.home = core.home
        self.issuer: Accounts = core.accounts
        self.key = key
        self.policy = core.policy
        self.tier = tier
        self.charges = charges

    def follow_policy(self, cost: Cost) -> None:
        """Work the charges out again, under the rules now in force."""
        self.policy = policy = self.core.policy
        self.tier = policy.tier_for(self.key, self.tier.name if policy.tiers else None)
        self.charges = policy.resolve(self.tier, cost)

    def follow_home(self) -> None:
        """Go where the limiter lives now, for a call that was made ready earlier."""
        self.home = self.core.home
        self.issuer = self.home.accounts

    def start_over(self) -> None:
        """Forget an attempt that has ended."""
        self.take = self.receipt = self.use = self._costs = None

    def correct(self, actual_costs: dict[str, int]) -> None:
        """Note what the call really cost, for the next `finish` to send."""
        self._changes, self._costs = self._changes or {}, self._costs or {}
        for unit, actual in actual_costs.items():
            estimate = self.charges.costs.get(unit, 0)
            counted, refundable = self._costs.get(unit, (estimate, estimate))
            change = max(actual - counted, -refundable)
            self._costs[unit] = (counted + change, refundable + min(change, 0))
            self._changes[unit] = self._changes.get(unit, 0) + change

    def finish(self, call_id: int, ending: int, frees_slot: bool, is_open: bool) -> Finish | None:
        """Return what tells the `issuer` how far the call has come. News is given only once.

        `is_open` says to tell it even if there is no news.
        """
        receipt, use, slot_id = self.receipt, self.use, 0
        if use and frees_slot:
            issuer, slot_id = use.issuer or self.issuer, use.give_up()
            is_all = receipt is ADMITTED and not (is_open or self.issuer.is_shared)
            # A call can outlive the one that it was nested in, whose slot may be elsewhere.
            if slot_id and (is_all or receipt is None or issuer is not self.issuer):
                issuer.free_slot(self.key, slot_id)
                slot_id = 0
            if is_all:
                return None
        if receipt is None:
            return None
        changes, feedback = self._changes, self.feedback
        by_rate: Sequence[tuple[Rate, int]] = ()
        if feedback:
            self.feedback = None
        if changes:
            self._changes = None
            paid = zip(receipt.payers, self.charges.items, strict=True)
            by_rate = [(payer, n) for payer, (rule, *_) in paid if (n := changes.get(rule.unit))]
        if is_open or slot_id or by_rate or receipt.departure:
            return Finish(call_id, receipt, ending, slot_id, by_rate, feedback)
        return None

    def note_landing(self, stamp: int | None) -> None:
        """Note when the call's charge lands, since a later refund must say."""
        if (old := self.receipt) and stamp is not None and stamp != old.stamp:
            self.receipt = Receipt(old.payers, stamp, old.epoch, old.departure, old.from_stand_in)

    def wake_line(self) -> None:
        """Have the key's waiters look at what has changed."""
        if self.key in self.home.lines:
            lines.wake(self.home.lines, self.key)


def level_of(core: Core, key: Hashable, cost: Cost, tier: str | None, query: bool = False) -> Level:
    """Check a call's key, cost and tier at one limiter. It spends nothing."""
    policy = core.policy
    core.home.check_key(key)
    chosen = policy.tier_for(key, tier)
    level = Level(core, key, chosen, policy.resolve(chosen, cost, query))
    level.policy = policy  # `tier_of` may have taken long enough for the rules to change.
    return level


def levels_of(
    core: Core, key: Hashable, cost: Cost, tier: str | None, query: bool = False
) -> list[Level]:
    """Return a call's levels, its own first."""
    if type(cost) is not int:
        core.check_units(cost, "cost")
    elif type(key) in _PLAIN_KEYS and tier is None and not core.parent:
        known = core.policy.untiered  # which has no charges if calls choose their rules
        if cost in known.by_cost:
            return [Level(core, key, known, known.by_cost[cost])]
    levels = [level_of(core, key, cost, tier, query)]
    while core.parent:
        key = core.parent_key(key) if core.parent_key else None
        core = core.parent
        levels.append(level_of(core, key, cost, None, query))
    return levels


def stops_of(levels: Sequence[Level], has_end: bool) -> list[Stop]:
    """Return the lines that a call must get through."""
    stops, is_nested = [], any(level.use for level in levels)
    for number, level in enumerate(levels):
        table, key, charges = level.home.lines, level.key, level.charges
        slots = 1 if has_end and level.policy.max_in_flight else 0
        lane = (charges.exempt, is_nested)
        if number == 0:
            stops.append(Stop(table, key, (*lane, False), 0, charges.costs, slots, 0.0))
        if number or level.home.traffic.has_children:
            # A turn weighs the time that its cost takes to come back, under the tightest rule.
            times = (amount * rate.window / rate.count for _, rate, _, amount in charges.items)
            weight = max(times, default=charges.costs[REQUESTS]) or 1.0
            stops.append(Stop(table, key, (*lane, True), number, charges.costs, slots, weight))
    return stops


def in_groups(parts: Sequence[Part]) -> list[list[Part]]:
    """Split operations into runs that a store can do in one atomic step."""
    if len(parts) < 2:
        return [list(parts)] if parts else []
    groups: list[list[Part]] = []
    last = None
    for part in parts:
        group = part[0].group_of(part[1])
        if not groups or group != last:
            groups.append([])
        groups[-1].append(part)
        last = group
    return groups
