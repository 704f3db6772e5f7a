"""This process's way to one shared store, which all equal store objects use."""

from __future__ import annotations

import atexit
import math
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from .._model.errors import StoreUnavailable
from .._model.operations import A, Operation
from .._system.clock import real_seconds
from .._system.locks import Guarded
from .._system.process import raise_if_from_signal
from .._system.sleepers import run_to_end
from .batcher import Batcher
from .maintenance import Maintenance
from .requests import Address, CorruptAccount, Driver, Request

_batchers: weakref.WeakSet[Batcher] = weakref.WeakSet()


class Connection(Guarded):
    """A driver, with a batcher for each of its servers. `shown` is the store, without secrets."""

    def __init__(self, driver: Driver, shown: str) -> None:
        super().__init__()
        self.driver = driver
        self.shown = shown
        self._by_node: dict[Hashable, Batcher] = {}
        # Threads hold on to what they serve, but not to this, so that it can go when unused.
        self.batcher_for = partial(_batcher_for, driver, self._by_node)
        self.maintenance = Maintenance(driver, partial(_send_later, driver, self._by_node))
        self.settings_by_name: weakref.WeakValueDictionary[Hashable, Any] = (
            weakref.WeakValueDictionary()
        )
        weakref.finalize(self, driver.close).atexit = False

    def after_fork(self) -> None:
        self.driver.after_fork()

    def close(self) -> None:
        """Deliver what is on its way, and close the connections."""
        for batcher in list(self._by_node.values()):
            batcher.flush()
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

    def run_all(self, parts: Sequence[tuple[Address, Operation[A]]]) -> list[A]:
        """Run many operations, each by itself. Return their answers, or raise the first error."""
        requests = [Request([part]) for part in parts]
        batchers = [self.batcher_for(address.id) for address, _ in parts]
        last = dict(zip(batchers, requests, strict=True))
        for batcher, request in zip(batchers, requests, strict=True):
            if request is last[batcher]:
                run_to_end(batcher.deliver(request, is_async=False))
            else:
                batcher.send_later(request)
        for request in requests:
            if request.error:
                raise self.as_raised(request.error)
        return [request.answers[0] for request in requests]

    def as_raised(self, error: Exception) -> Exception:
        """Return what a caller is to get for a request's error."""
        if not isinstance(error, (*self.driver.errors, CorruptAccount)):
            return error
        cause = error.__cause__ if isinstance(error, CorruptAccount) and error.__cause__ else error
        reason = str(cause).partition(", with args")[0]  # Redis may echo a password there.
        raised = StoreUnavailable(f"{self.shown} is unavailable: {type(cause).__name__}: {reason}")
        raised.__cause__ = cause
        return raised


def _batcher_for(driver: Driver, by_node: dict[Hashable, Batcher], account_id: bytes) -> Batcher:
    node = driver.node_of(account_id)
    if node not in by_node:
        _batchers.add(by_node.setdefault(node, Batcher(driver)))
    return by_node[node]


def _send_later(driver: Driver, by_node: dict[Hashable, Batcher], request: Request) -> None:
    _batcher_for(driver, by_node, request.address.id).send_later(request)


@atexit.register
def _flush_at_exit() -> None:
    for batcher in list(_batchers):
        batcher.flush()
        batcher.driver.close()
