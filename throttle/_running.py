"""This process's running calls: who has which slot, and whose cost is still an estimate."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from threading import get_ident
from typing import TypeVar

from ._locks import Guarded
from ._operations import PAID
from ._runtimes import running_loop, running_task

T = TypeVar("T")

# The context alone would also let in child tasks, and the thread alone a pool's next job.
_claims: ContextVar[tuple[Claim, ...]] = ContextVar("throttle_claims", default=())


class Slot:
    """One of a key's `max_in_flight` slots, in use by a call and by those nested in it."""

    __slots__ = ("id", "receipt", "users")

    def __init__(self, call_id: int) -> None:
        self.id = call_id
        self.receipt = PAID
        self.users: set[Claim] = set()


class Claim:
    """A call's use of a slot. It is `active` while code of the call is under way."""

    __slots__ = ("key", "slot", "thread", "task", "active", "inherited")

    def __init__(self, key: Hashable, slot: Slot) -> None:
        self.key = key
        self.slot = slot
        self.active = self.inherited = False

    def activate(self) -> None:
        """Let the calls that this thread or task makes from now on use the slot."""
        others = [claim for claim in _claims.get() if claim is not self and claim.active]
        self.thread = get_ident()
        self.task = running_task()
        self.active = True
        _claims.set((*others, self))


class Running(Guarded):
    """The running calls of one limiter. Ending one can be repeated, after an interrupt."""

    def __init__(self) -> None:
        super().__init__()
        self._claims: dict[Hashable, set[Claim]] = {}
        self.estimates: dict[Hashable, set[object]] = {}  # the calls that may yet bring a refund

    def after_fork(self) -> None:
        for claims in self._claims.values():
            for claim in claims:
                claim.inherited = True
        self._claims = {}
        self.estimates = {}

    def enclosing_slot(self, key: Hashable) -> Slot | None:
        """Return the slot of the call that the caller is nested in."""
        for claim in _claims.get():
            # A sync call that runs an event loop lends its slot to one task at a time.
            if (
                claim.active
                and claim in self._claims.get(key, ())
                and claim.thread == get_ident()
                and (
                    claim.task is running_task() or (not claim.task and len(claim.slot.users) == 1)
                )
            ):
                return claim.slot
        return None

    def add(self, claim: Claim) -> None:
        """Start using a slot."""
        claim.activate()
        with self.lock:
            self._claims.setdefault(claim.key, set()).add(claim)
            claim.slot.users.add(claim)

    def give_up(self, claim: Claim) -> Slot | None:
        """Stop using a slot. Return it if it is now this process's to free."""
        claim.active = False
        claim.task = None
        with self.lock:
            _discard(self._claims, claim.key, claim)
            claim.slot.users.discard(claim)
            return None if claim.slot.users or claim.inherited else claim.slot

    def slots_stuck_behind(self, key: Hashable, is_async: bool) -> int:
        """Count the slots that cannot come free while the caller waits.

        A sync wait blocks the tasks of its thread. A task's wait holds up the sync call that
        runs its loop.
        """
        thread, enclosing = get_ident(), _claims.get()
        with self.lock:
            claims = [claim for claim in self._claims.get(key, ()) if claim.thread == thread]
        if is_async:
            return len({c.slot for c in claims if c.active and not c.task and c in enclosing})
        return len({c.slot for c in claims if c.task}) if running_loop() else 0

    def open_estimate(self, key: Hashable, call: object) -> None:
        """Note that `call` may bring a refund."""
        with self.lock:
            self.estimates.setdefault(key, set()).add(call)

    def close_estimate(self, key: Hashable, call: object) -> None:
        """Note that `call` has settled."""
        with self.lock:
            _discard(self.estimates, key, call)


def _discard(sets: dict[Hashable, set[T]], key: Hashable, member: T) -> None:
    if key in sets:
        sets[key].discard(member)
        if not sets[key]:
            del sets[key]
