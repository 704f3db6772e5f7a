"""What tells this process from others, and its signals from its faults."""

import os
import signal
import sys
from importlib import import_module
from itertools import count
from traceback import walk_tb

from .locks import Guarded


def random_id() -> int:
    """Return an id that is never 0, is exact in a double, and is unlikely anywhere else."""
    return int.from_bytes(os.urandom(7)) % 2**52 + 1


class Process(Guarded):
    """`next_id` counts up from a random start, and `forks` changes in a forked child."""

    def __init__(self) -> None:
        super().__init__()
        self.forks = 0
        self.next_id = count(random_id()).__next__

    def after_fork(self) -> None:
        self.forks += 1
        self.next_id = count(random_id()).__next__


process = Process()


def is_worker() -> bool:
    """Say whether this process is one of several that were started to run the same code."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_spawned = multiprocessing is not None and multiprocessing.parent_process() is not None
    # gunicorn imports the application after it forks.
    return is_spawned or process.forks > 0 or "gunicorn.arbiter" in sys.modules


def preload(*modules: str) -> None:
    """Import now what calls will need. A fork during an import leaves the child its lock, held."""
    for name in modules:
        import_module(name)


def raise_if_from_signal(error: BaseException | None) -> None:
    """Raise the exception of a signal handler, if `error` is one or was caused by one.

    A soft time limit is an ordinary Exception that strikes anywhere. Code that catches a
    callback's or a driver's failure calls this first, so that it still reaches the caller.
    """
    codes = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        codes.add(getattr(handler, "__code__", None) or _code_of_instance(handler))
    for _ in range(3):  # Drivers wrap an OSError in one or two of their own.
        if error is None:
            return
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        if any(frame.f_code in codes for frame in frames[1:]):
            raise error
        # An exception that the caller is still handling has arrived already.
        earlier = error.__context__
        caught_in = earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame
        error = earlier if caught_in in frames else None


def _code_of_instance(handler: object) -> object:
    return getattr(type(handler).__call__, "__code__", None)
