"""One account as rows: its own, and one for each timer, page of a log and notification."""

from __future__ import annotations

import json
from collections.abc import Collection

from ..._ledger.account import Account
from ..._ledger.codec import decode, decode_meter, encode, encode_meter
from ..._ledger.remote_queue import RemoteQueue
from ..._ledger.usage import Environment
from ..._model.charges import Charges
from ..._model.checks import MAX_WAIT
from ..._model.operations import PAID, Rejection, Result
from .migrations import upgrade_state
from .paged_log import PagedLogs
from .parts import Parts
from .row_timers import RowTimers, Summary
from .transaction import StoredAccount, Writes

_OF_A_BARE_METER = {"meters", "at", "epoch"}


class Rows(Environment):
    """One account within a transaction. `wanted` are the call ids that the batch may ask for."""

    def __init__(
        self,
        parts: Parts,
        account_id: bytes,
        stored: StoredAccount | None,
        owner: int,
        lease: int,
        now: int,
        wanted: Collection[int] = (),
    ) -> None:
        self.lease = lease
        self.account = account = Account(self)
        self.logs = PagedLogs(parts, account_id)
        self.written_at: int | None = None
        self._parts = parts
        self._id = account_id
        self._stored = stored
        self._wanted = wanted
        self._summaries: dict[str, Summary] = {}
        self._timers: dict[str, RowTimers] = {}
        account.remote_queue = self._remote_queue = RemoteQueue(owner)
        if stored:
            state = json.loads(stored.state)
            self.written_at = int(state["at"])
            self._summaries = {
                kind: Summary(*each) for kind, each in state.get("timers", {}).items()
            }
            in_rows = [
                kind for kind, each in self._summaries.items() if each.total > len(each.inline)
            ]
            parts.expect(account_id, in_rows, wanted)  # Decoding may need them already.
            scope = upgrade_state(state)
            decode(state, account, self.logs)
            if scope:
                account.open_learning().adopt(scope, now)
            parts.expect(account_id, in_rows + self.logs.paged(), wanted)
        self._owners_had = list(self._remote_queue.by_owner)

    def timers(self, kind: str) -> RowTimers:
        if kind not in self._timers:
            summary = self._summaries.pop(kind, Summary())
            self._timers[kind] = RowTimers(summary, self._parts, (self._id, kind), self._wanted)
        return self._timers[kind]

    def has(self, kind: str) -> bool:
        """Say whether there may be timers of a kind."""
        return kind in self._summaries or kind in self._timers

    def save(self, clock: str, now: int, writes: Writes) -> None:
        """Store the account, or delete it if nothing in it counts."""
        summaries = {kind: each.summary() for kind, each in self._timers.items() if each.count}
        summaries |= self._summaries
        expiry = max(
            [self.account.expiry(now), *(summary.latest for summary in summaries.values())]
        )
        if expiry <= now:
            if self._stored:
                writes.delete(self._id)
            return
        state = encode(self.account, self.logs) | {"at": now}
        if summaries:
            state["timers"] = summaries
        writes.put(self._id, self._stored, clock, now, expiry, state)
        self.logs.save(writes)
        for timers in self._timers.values():
            timers.save(writes)
        waiting = self._remote_queue.by_owner
        for owner in self._owners_had:
            if owner not in waiting:
                writes.delete_parts(self._id, "alert", owner, owner)
        for owner in self._remote_queue.notifications:
            if owner in waiting:
                writes.put_part(self._id, "alert", owner, None, "")


def acquire_from_bare_meter(
    parts: Parts, stored: StoredAccount, charges: Charges, clock: str, now: int, writes: Writes
) -> Result:
    """Decide a plain call if the account is its one meter and no more, or else return None."""
    state, logs = json.loads(stored.state), PagedLogs(parts, stored.id)
    if not state.keys() <= _OF_A_BARE_METER or len(state["meters"]) != 1 or now < state["at"]:
        return None
    meter = decode_meter(state["meters"][0], logs)
    if meter.rate is not charges.sole:
        return None
    if not meter.take(meter.rate, now, charges.amount):
        return Rejection(meter.wait(meter.rate, now, charges.amount), charges.items[0].rule)
    expiry = min(meter.expiry(now), now + MAX_WAIT)
    state |= {"meters": [encode_meter(meter, logs)], "at": now}
    writes.put(stored.id, stored, clock, now, expiry, state)
    logs.save(writes)
    return PAID
