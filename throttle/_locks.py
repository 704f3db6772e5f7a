"""Keeping locks safe across a fork, and from the garbage collector."""

import os
import threading
from collections.abc import Callable
from weakref import WeakValueDictionary


class Guarded:
    """State behind a lock, which a forked child can go on using."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _guarded[id(self)] = self

    def before_fork(self) -> None:
        """Prepare for a fork. The lock is held, so the state is whole."""

    def after_fork(self) -> None:
        """In the child, drop what belonged to the parent's other threads."""


_guarded: WeakValueDictionary[int, Guarded] = WeakValueDictionary()
_forking = threading.local()


def run_unlocked(action: Callable[[], object], *guarded: Guarded) -> None:
    """Run a clean-up now, or in a new thread if this one is inside one of the locks.

    The collector closes abandoned generators and coroutines at any allocation, which may be in
    the middle of an update to the very state that their clean-up changes.
    """
    if any(each.lock._is_owned() for each in guarded):  # type: ignore[attr-defined]
        threading.Thread(target=action, name="throttle-cleanup").start()
    else:
        action()


def _before_fork() -> None:
    # Any order will do, because no code holds two of these locks at once.
    _forking.held = held = []
    for reference in _guarded.valuerefs():
        if (each := reference()) is not None:
            each.lock.acquire()
            held.append(each)
            each.before_fork()


def _release() -> list[Guarded]:
    held: list[Guarded] = vars(_forking).pop("held", [])
    for each in held:
        each.lock.release()
    return held


def _after_fork_in_child() -> None:
    for each in _release():
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release, after_in_child=_after_fork_in_child
    )
