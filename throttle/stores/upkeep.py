"""Work for a shared store between calls: renewing leases, and polling for notifications."""

from __future__ import annotations

from collections.abc import Callable

from .._model.checks import SECOND
from .._model.events import log
from .._model.operations import Renew
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .._system.sleepers import Sleeper
from .._system.threads import Worker
from .requests import Address, Driver, Request
from .settings import Settings

# Seconds.
_CLOSE_WATCH = 0.02  # between looks for notifications
_WATCH = 0.1
_WATCH_WHILE_DOWN = 0.25
_LOOK = 0.5  # between looks at whether there are leases
_CLOSE_WATCH_LASTS = 3.5  # longer than a caller who wants it sleeps


class Leases(Guarded):
    """Renews what this process's calls have, three times in a lease.

    That is each slot, and each hold that lasts until an inner limiter lets the call start.
    """

    def __init__(self, lease: int, send_later: Callable[[Request], None]) -> None:
        super().__init__()
        self._lease = lease
        self._period = lease / SECOND / 3
        self._send_later = send_later
        self._worker = Worker(self._step, "throttle-leases")
        self.after_fork()

    def after_fork(self) -> None:
        self._kept: dict[tuple[Address, int, bool], Request | None] = {}  # with the latest renewal
        self._due = 0.0

    def keep(self, address: Address, call_id: int, is_hold: bool) -> None:
        """Start renewing a slot or a hold."""
        with self.lock:
            if not self._kept:
                self._due = real_seconds() + self._period
            self._kept[address, call_id, is_hold] = None
        if not self._worker.is_busy:
            self._worker.wake()

    def drop(self, address: Address, call_id: int, is_hold: bool) -> bool:
        """Stop renewing. Say whether it was thought to be held."""
        with self.lock:
            return self._kept.pop((address, call_id, is_hold), self) is not self

    def _step(self) -> float | None:
        with self.lock:
            nap = self._due - real_seconds()
            if not self._kept:  # It stays a moment, rather than be woken for each of many calls.
                is_recent = self._period - nap < _LOOK
                return min(self._period, _LOOK) if is_recent else None
            if nap > 0:
                return min(nap, _LOOK)
            self._due = real_seconds() + self._period
            kept = self._kept.copy()
        for (address, call_id, is_hold), last in kept.items():
            if last and last.answers and last.answers[0] is None:
                if self.drop(address, call_id, is_hold) and not is_hold:
                    warn_of_lost_lease(address.name)
            elif last is None or last.is_done:
                request = Request(
                    [(address, Renew(call_id, self._lease if is_hold else None, True))]
                )
                with self.lock:
                    if (address, call_id, is_hold) not in self._kept:
                        continue
                    self._kept[address, call_id, is_hold] = request
                self._send_later(request)
        return 0


def warn_of_lost_lease(name: str) -> None:
    """Log that a slot was given away while its call ran."""
    log.warning(
        "limiter %r: a running call lost its slot, because its lease could not be renewed in time",
        name,
    )


class Watcher(Guarded):
    """Polls once for all the keys that this process waits for."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver
        self._worker = Worker(self._step, "throttle-watcher")
        self.after_fork()

    def after_fork(self) -> None:
        self._sleepers: dict[bytes, set[Sleeper]] = {}
        self._records: dict[bytes, Settings] = {}
        self._in_time = self._driver.new_runner()
        self._closely_until = self._due = 0.0
        self._has_failed = False

    def watch(self, account_id: bytes, sleeper: Sleeper, closely: bool, settings: Settings) -> None:
        """Wake `sleeper` at each notification from an account, and keep the `settings` fresh."""
        now = real_seconds()
        with self.lock:
            is_news = not self._sleepers or (closely and now > self._closely_until)
            self._sleepers.setdefault(account_id, set()).add(sleeper)
            self._records[account_id] = settings
            if closely:
                self._closely_until = now + _CLOSE_WATCH_LASTS
            if is_news:
                self._due = now + _CLOSE_WATCH
        if is_news:
            self._worker.wake()

    def unwatch(self, account_id: bytes, sleeper: Sleeper) -> None:
        """Undo `watch`."""
        with self.lock:
            sleepers = self._sleepers.get(account_id, set())
            sleepers.discard(sleeper)
            if not sleepers:
                self._sleepers.pop(account_id, None)
                self._records.pop(account_id, None)

    def _step(self) -> float | None:
        began, driver = real_seconds(), self._driver
        if not self._sleepers:
            return None
        if began < self._due:
            return self._due - began
        for settings in set(self._records.copy().values()):
            settings.begin_reading(is_call=True)
        had_failed, notified = self._has_failed, []
        try:
            notified = self._in_time(driver.collect_notifications)
            self._has_failed = False
        except driver.errors:
            self._has_failed = True
        with self.lock:
            # Notifications may have been lost, and those who wait must follow `on_store_error`.
            ids = list(self._sleepers) if had_failed or self._has_failed else notified
            sleepers = [each for id_ in ids for each in self._sleepers.get(id_, ())]
        for sleeper in sleepers:
            sleeper.wake()
        period = _CLOSE_WATCH if began < self._closely_until else _WATCH
        self._due = began + (_WATCH_WHILE_DOWN if self._has_failed else period)
        return 0
