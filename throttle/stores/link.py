"""This process's way to one shared store, which all equal store objects use."""

from __future__ import annotations

import atexit
import math
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from .._model.errors import StoreUnavailable
from .._model.operations import Operation
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .._system.process import raise_if_from_signal
from .._system.sleepers import run_to_end
from .letters import Address, BadRecord, Driver, Letter
from .outbox import Outbox
from .upkeep import Leases, Watcher

_outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()


class Link(Guarded):
    """A driver, with an outbox for each of its servers. `shown` is the store, without secrets."""

    def __init__(self, driver: Driver, shown: str) -> None:
        super().__init__()
        self.driver = driver
        self.shown = shown
        self._by_node: dict[Hashable, Outbox] = {}
        # Threads hold on to what they serve, but not to this, so that it can go when unused.
        self.outbox_for = partial(_outbox_for, driver, self._by_node)
        self.leases = Leases(driver.lease, partial(_post, driver, self._by_node))
        self.watcher = Watcher(driver)
        self.records: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        weakref.finalize(self, driver.close).atexit = False

    def after_fork(self) -> None:
        self.driver.after_fork()

    def close(self) -> None:
        """Deliver what is on its way, and close the connections."""
        for outbox in list(self._by_node.values()):
            outbox.flush()
        self.driver.close()

    def digests_under(
        self, name: str, start: str = "", most: float = math.inf, seconds: float = math.inf
    ) -> tuple[list[bytes], bool]:
        """List a limiter's keys, up to `most` or for so many `seconds`. Say whether that is all."""
        found: list[bytes] = []
        pages, in_time = self.driver.digests_under(name, start), self.driver.new_runner()
        deadline = real_seconds() + seconds
        try:
            while (page := in_time(partial(next, pages, None))) is not None:
                found += page
                if len(found) > most or real_seconds() > deadline:
                    return found[: int(min(most, len(found)))], False
        except self.driver.errors as error:
            raise_if_from_signal(error)
            raise self.as_raised(error) from error
        return found, True

    def run_all(self, parts: Sequence[tuple[Address, Operation]]) -> list[Any]:
        """Run many operations, each by itself. Return their answers, or raise the first error."""
        letters = [Letter([part]) for part in parts]
        outboxes = [self.outbox_for(address.id) for address, _ in parts]
        last = dict(zip(outboxes, letters, strict=True))
        for outbox, letter in zip(outboxes, letters, strict=True):
            if letter is last[outbox]:
                run_to_end(outbox.deliver(letter, is_async=False))
            else:
                outbox.post(letter)
        for letter in letters:
            if letter.error:
                raise self.as_raised(letter.error)
        return [letter.answers[0] for letter in letters]

    def as_raised(self, error: Exception) -> Exception:
        """Return what a caller is to get for a letter's error."""
        if not isinstance(error, (*self.driver.errors, BadRecord)):
            return error
        cause = error.__cause__ if isinstance(error, BadRecord) and error.__cause__ else error
        reason = str(cause).partition(", with args")[0]  # Redis may echo a password there.
        raised = StoreUnavailable(f"{self.shown} is unavailable: {type(cause).__name__}: {reason}")
        raised.__cause__ = cause
        return raised


def _outbox_for(driver: Driver, by_node: dict[Hashable, Outbox], account_id: bytes) -> Outbox:
    node = driver.node_of(account_id)
    if node not in by_node:
        _outboxes.add(by_node.setdefault(node, Outbox(driver)))
    return by_node[node]


def _post(driver: Driver, by_node: dict[Hashable, Outbox], letter: Letter) -> None:
    _outbox_for(driver, by_node, letter.parts[0][0].id).post(letter)


@atexit.register
def _flush_at_exit() -> None:
    for outbox in list(_outboxes):
        outbox.flush()
        outbox.driver.close()
