"""Keeping locks safe across a fork, and from the garbage collector."""

import os
import threading
from _thread import RLock
from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

_serials = count()

# What each limiter has one of borrows its lock from here, so that the locks stay few enough to ask.
_POOL = [RLock() for _ in range(32)]
_is_owned: Callable[[RLock], bool] = RLock._is_owned  # type: ignore[attr-defined]


class Guarded:
    """State behind a lock, which a forked child can go on using.

    Nothing sleeps or does network I/O under the lock, so a native one serves greenlets too. Under a
    lock that is `borrowed`, take only other such locks, and in the order of their `rank`.
    """

    def __init__(self, borrowed: bool = False) -> None:
        serial = next(_serials)
        self.rank = serial % len(_POOL)
        self.lock = _POOL[self.rank] if borrowed else RLock()
        (_borrowers if borrowed else _owners)[serial] = self

    def before_fork(self) -> None:
        """Prepare for a fork. Its own lock is held, so the state is whole."""

    def after_fork(self) -> None:
        """In the child, drop what belonged to the parent's other threads."""


_owners: WeakValueDictionary[int, Guarded] = WeakValueDictionary()
_borrowers: WeakValueDictionary[int, Guarded] = WeakValueDictionary()
_forking: dict[int, list[RLock]] = {}  # the locks held, by the thread that is forking


def put_off_if_locked(action: Callable[..., object], *args: object) -> bool:
    """If this thread holds any lock of ours, run a clean-up in a new one, and return True.

    The collector and signal handlers can close a generator or a response at any moment. To wait
    for one lock then, while holding another, could be a deadlock.
    """
    if not any(map(_is_owned, [*_POOL, *(each.lock for each in _alive(_owners))])):
        return False
    threading.Thread(target=action, args=args, name="throttle-cleanup", daemon=False).start()
    return True


def _alive(guarded: WeakValueDictionary[int, Guarded]) -> list[Guarded]:
    """Return them oldest first."""
    return [each for reference in guarded.valuerefs() if (each := reference()) is not None]


def _before_fork() -> None:
    held = _forking[threading.get_ident()] = []
    for each in _alive(_owners):
        each.lock.acquire()
        held.append(each.lock)
        each.before_fork()
    for lock in _POOL:
        lock.acquire()
        held.append(lock)


def _release() -> None:
    for lock in _forking.pop(threading.get_ident(), []):
        lock.release()


def _after_fork_in_child() -> None:
    _release()
    _forking.clear()
    for each in _alive(_owners) + _alive(_borrowers):
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release, after_in_child=_after_fork_in_child
    )
