"""A limiter's live parts, behind its public face."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from .._model.charges import Charges
from .._model.checks import Cost, check_choice
from .._model.events import Listener, log
from .._model.keys import check_hashable
from .._model.rule import Rules, rules_to_json
from .._system.locks import Guarded
from .._system.process import is_worker, process
from ..stores.base import key_check_of
from .home import Home, Storage, open_home
from .hosts import Hosts
from .labels import Labels
from .line import scheduler
from .listeners import Listeners
from .policy import Policy, Tiers

ParentKey = Callable[[Hashable], Hashable]
Move = Callable[["Core"], Home | None]  # gives a limiter another home, or leaves it


class Core:
    """What calls pass through.

    While nobody is `waiting`, a call whose int cost is in `shortcut` needs nothing but
    `backend.try_acquire`. The table stays empty if the limiter uses a feature that needs more. A
    limiter `is_simple` if admitting a call involves no I/O, no parent and no setting in its record.
    `policy` is `own_policy`, unless that is overridden.
    """

    __slots__ = (
        *("name", "policy", "storage", "parent", "parent_key", "listeners", "cancelled_before"),
        *("home", "backend", "waiting", "shortcut", "needs_io", "is_simple"),
        *("own_policy", "hosts", "labels", "is_unused"),
        *("_homes", "_children", "__weakref__"),
    )

    def __init__(
        self,
        name: str | None,
        policy: Policy,
        storage: Storage,
        parent: Core | None,
        parent_key: ParentKey | None,
        labels: Labels,
    ) -> None:
        self.name = name
        self.labels = labels
        self.policy = self.own_policy = policy
        self.listeners = Listeners(name)
        self.cancelled_before = 0  # Calls that came before this id are not to wait.
        self._children: WeakSet[Core] | None = None
        self.parent: Core | None = None
        self.open(storage)
        self.nest(parent, parent_key)

    def open(self, storage: Storage) -> None:
        """Keep usage in `storage` from now on."""
        own = self.home_in(storage, key_check_of(storage.store))
        self.storage = storage
        self.hosts = own.callers.hosts
        self.is_unused = not storage.is_chosen  # in this process, if it might share no quota
        self._homes: dict[Move | None, Home] = {None: own}
        with _moves.lock:
            _cores.add(self)
            self.follow_moves()

    def home_in(self, storage: Storage, check_key: Callable[[Hashable], None]) -> Home:
        """Return a home for this limiter."""
        home = open_home(self.name, storage, check_key, self.listeners.tell_of_store_error)
        home.backend.settings.add(self)
        return home

    def note_first_use(self) -> None:
        """Say, once in a worker process, that the quota is not shared with the others."""
        self.is_unused = False
        self._refresh()
        if is_worker() and self.name not in _moves.warned_of:
            _moves.warned_of.add(self.name)
            log.warning(
                "limiter %r counts in memory, so each worker process has its own quota: give it "
                "name= and store= to share one, or store='memory://' if this is meant",
                self.name,
            )

    def after_fork(self) -> None:
        """In the child, forget what was about the parent's calls."""
        self.cancelled_before, self.is_unused = 0, not self.storage.is_chosen
        self._refresh()

    def key_by_host(self) -> Hosts:
        """Note that a client's hosts are keys here."""
        if not self.hosts.is_in_use:
            self.hosts.is_in_use = True
            self._refresh()
        return self.hosts

    def nest(self, parent: Core | None, parent_key: ParentKey | None) -> None:
        """Have calls pay `parent` too."""
        self.parent, self.parent_key = parent, parent_key
        if parent:
            parent._children = parent._children or WeakSet()
            parent._children.add(self)
            parent.home.callers.has_children = True
        self._refresh()

    def follow_moves(self) -> None:
        """Take up the home that the latest move gives."""
        homes = {None: self._homes[None]} | {
            move: home for move in _moves.in_force if (home := self._homes.get(move) or move(self))
        }
        self._homes = homes
        self._refresh()

    def replace_rules(self, model: Policy, rules: Rules | None, tiers: Tiers | None) -> None:
        """Follow `model` with other rules or tiers, for waiting calls too."""
        self.own_policy = model.replacing(rules, tiers, self._stopwatch())
        self.follow_settings()

    def follow_settings(self) -> None:
        """Take up a change of rules or settings, for waiting calls too."""
        self._refresh()
        for home in self._homes.values():
            scheduler.wake_all(home.queues)

    def describe(self) -> dict[str, Any]:
        """Return what a shell is to know of its options."""
        policy = self.own_policy
        return {
            "rules": rules_to_json(policy.untiered.rules),
            "tiers": {name: rules_to_json(tier.rules) for name, tier in policy.tiers.items()},
            "rules_of": policy.rules_of is not None,
            "learns": policy.learning is not None,
            "max_in_flight": policy.max_in_flight,
            "within": self.parent and self.parent.name,
            "units": list(policy.units | policy.units_given),
        }

    def waiters(self) -> list[tuple[Hashable, int, str]]:
        """Return each key that has waiters in this process, how many, and why."""
        return scheduler.waiters(self.home.queues)

    def parent_key_of(self, key: Hashable) -> Hashable:
        """Return the key that a key's calls have in the parent."""
        return self.parent_key(key) if self.parent_key else None

    def set_listeners(self, registry: int, listeners: tuple[Listener, ...]) -> None:
        """Replace the listeners that came from one registry."""
        self.listeners.follow(registry, listeners)
        self._refresh()

    def cancel_waiting(self) -> None:
        """Turn away the calls that wait here, or in a limiter within this one."""
        self.cancelled_before = process.next_id()
        for home in self._homes.values():
            scheduler.wake_all(home.queues, everyone=True)
            home.callers.end_backoffs()
        for child in self.children():
            child.cancel_waiting()

    def children(self) -> list[Core]:
        """Return the limiters that are within this one."""
        return list(self._children or ())

    def chain(self) -> Iterator[Core]:
        """Yield this limiter, its parent, and so on."""
        core: Core | None = self
        while core:
            yield core
            core = core.parent

    def check_cost(self, cost: Cost) -> None:
        """Refuse a cost that would fail at every call."""
        self.check_units(cost)
        for core in self.chain():
            if not (core.policy.tiers or core.policy.rules_of):
                core.own_policy.resolve(core.policy.untiered, cost)

    def check_units(self, cost: Cost) -> None:
        """Refuse a unit that no level knows."""
        if not isinstance(cost, (dict, Mapping)):
            return
        for unit in cost:
            if unit not in self.policy.units:
                policies = [core.policy for core in self.chain()]
                if not any(policy.takes_any_unit for policy in policies):
                    known = {each: None for policy in policies for each in policy.units}
                    check_choice(unit, "a unit of cost", known)

    def _stopwatch(self) -> Callable[[], int]:
        clock = self.home.clock
        since = clock.now()
        return lambda: max(0, clock.now() - since)

    def _refresh(self) -> None:
        self.home = home = next(reversed(self._homes.values()))
        self.backend, self.waiting = home.backend, home.queues
        home.callers.has_children |= bool(self._children)
        # A test's home in memory must still refuse the keys that the real store would.
        checks_keys = home.backend.needs_io or home.check_key is check_hashable
        settings, policy = home.backend.settings, self.own_policy
        if overrides := {field: each for field, each in settings.in_force.items() if each.rules}:
            policy = policy.overridden(overrides, self._stopwatch())
        self.policy, has_settings = policy, bool(settings.in_force)
        self.needs_io: bool = home.backend.needs_io or bool(self.parent and self.parent.needs_io)
        self.is_simple = not (self.needs_io or self.parent or has_settings)
        has_features = self.listeners.all or policy.max_in_flight or policy.learning
        checks_calls = self.is_unused or self.hosts.is_in_use or self.labels.is_in_use(home)
        needs_more = self.parent or has_settings or has_features or checks_calls
        self.shortcut: dict[int, Charges] = {}
        if checks_keys and not needs_more:
            self.shortcut = policy.untiered.by_cost
        for child in self.children():
            child._refresh()


class _Moves(Guarded):
    def __init__(self) -> None:
        super().__init__()
        self.in_force: list[Move] = []
        self.warned_of: set[str | None] = set()  # the names, by `note_first_use`

    def after_fork(self) -> None:
        self.warned_of.clear()
        for core in list(_cores):
            core.after_fork()


_moves = _Moves()
_cores: WeakSet[Core] = WeakSet()


@contextmanager
def moved(move: Move) -> Iterator[None]:
    """Have every limiter, those made meanwhile too, live where `move` says."""
    try:
        with _moves.lock:
            _moves.in_force.append(move)
            for core in list(_cores):
                core.follow_moves()
        yield
    finally:
        with _moves.lock:
            _moves.in_force.remove(move)
            for core in list(_cores):
                core.follow_moves()
