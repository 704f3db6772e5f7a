"""Keeping locks safe across a fork, and from the garbage collector."""

import os
import threading
from _thread import RLock
from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

_serials = count()


class Guarded:
    """State behind a lock, which a forked child can go on using.

    Nothing sleeps or does network I/O under the lock, so a native one serves greenlets too.
    `is_held` says whether the calling thread has it. Code that needs several takes them in the
    order of `serial`.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self.is_held: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.serial = next(_serials)
        _guarded[self.serial] = self

    def before_fork(self) -> None:
        """Prepare for a fork. The lock is held, so the state is whole."""

    def after_fork(self) -> None:
        """In the child, drop what belonged to the parent's other threads."""


_guarded: WeakValueDictionary[int, Guarded] = WeakValueDictionary()
_forking: dict[int, list[Guarded]] = {}  # the locks held, by the thread that is forking


def clean_up_elsewhere(action: Callable[..., object], *args: object) -> None:
    """Run a clean-up in a new thread, because this one holds a lock that it needs.

    The collector closes abandoned generators and coroutines at any allocation, which may be in
    the middle of an update to the very state that their clean-up changes.
    """
    threading.Thread(target=action, args=args, name="throttle-cleanup").start()


def _before_fork() -> None:
    held = _forking[threading.get_ident()] = []
    for reference in _guarded.valuerefs():  # oldest first
        if (each := reference()) is not None:
            each.lock.acquire()
            held.append(each)
            each.before_fork()


def _release() -> list[Guarded]:
    held = _forking.pop(threading.get_ident(), [])
    for each in held:
        each.lock.release()
    return held


def _after_fork_in_child() -> None:
    for each in _release():
        each.after_fork()
    _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release, after_in_child=_after_fork_in_child
    )
