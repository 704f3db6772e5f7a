"""Timers as rows, of which an operation loads only those it touches."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, starmap
from typing import NamedTuple

from ..._model.timers import Timer, Timers
from .parts import Parts, TimerRow
from .transaction import Writes, to_json

_MOST_INLINE = 8  # A few are kept in the account's own row, which saves statements.
_FIRST_READ = 4  # rows; each further read is four times the last


class Summary(NamedTuple):
    """What an account's own row keeps of one kind of timers."""

    total: int = 0
    soonest: int = 0
    latest: int = 0
    inline: Sequence[Timer] = ()


class RowTimers(Timers):
    """One kind of an account's timers. `changed` has those to store, or None for those to delete.

    `wanted` are the ids that the batch may ask for, which are read together.
    """

    def __init__(
        self, summary: Summary, parts: Parts, where: tuple[bytes, str], wanted: Collection[int]
    ) -> None:
        self.count, self.soonest, self._latest, inline = summary
        self.changed: dict[int, Timer | None] = {}
        self.is_cleared = False
        self._parts = parts
        self._where = where  # the account and the kind
        self._wanted = wanted
        self._known = Timers()
        self._looked_up: set[int] = set()
        self._read_up_to = (-(2**62), 0)
        self._next_read = _FIRST_READ
        self._inline = {timer.id: timer for timer in starmap(Timer, inline)}
        for timer in self._inline.values():
            self._known.add(timer)
            self._looked_up.add(timer.id)

    def summary(self) -> Summary:
        """Return what the account's own row keeps of them."""
        if len(self._inline) > _MOST_INLINE:
            self.changed |= self._inline
            self._inline = {}
        return Summary(self.count, self.soonest, self._latest, list(self._inline.values()))

    def __iter__(self) -> Iterator[Timer]:
        given = 0
        while given < self.count:
            for timer in islice(self._known, given, None):
                if self._known.count < self.count and (timer.ends, timer.id) > self._read_up_to:
                    break
                given += 1
                yield timer
            if self._known.count < self.count:
                rows = self._parts.timers_after(*self._where, self._read_up_to, self._next_read)
                self._load(rows)
                self._read_up_to, self._next_read = rows[-1][:2], self._next_read * 4

    def get(self, call_id: int) -> Timer | None:
        if call_id and call_id not in self._looked_up and self._known.count < self.count:
            ids = list({call_id, *self._wanted} - self._looked_up)
            self._load(self._parts.timers(*self._where, ids))
            self._looked_up.update(ids)
        return self._known.get(call_id)

    def add(self, timer: Timer) -> None:
        ends, call_id = timer.ends, timer.id
        self.soonest = min(self.soonest, ends) if self.count else ends
        self._latest = max(self._latest, ends) if self.count else ends
        self._known.add(timer)
        self._looked_up.add(call_id)
        self._inline[call_id] = timer
        self.count += 1

    def pop(self, call_id: int) -> Timer | None:
        timer = self.get(call_id) and self._known.pop(call_id)
        if timer:
            if self._inline.pop(call_id, None) is None:
                self.changed[call_id] = None
            self.count -= 1
        return timer

    def latest(self) -> int:
        return self._latest

    def clear(self) -> None:
        self.count, self.changed, self.is_cleared = 0, {}, True
        self._inline = {}
        self._known.clear()

    def save(self, writes: Writes) -> None:
        """Store the changes."""
        account_id, kind = self._where
        if self.is_cleared:
            writes.delete_parts(account_id, kind)
        for call_id, timer in self.changed.items():
            if timer:
                writes.put_part(
                    account_id, kind, call_id, timer.ends, to_json([timer.since, timer.about])
                )
            else:
                writes.delete_parts(account_id, kind, call_id, call_id)

    def _load(self, rows: Sequence[TimerRow]) -> None:
        for ends, call_id, data in rows:
            if call_id not in self._looked_up:
                self._looked_up.add(call_id)
                since, about = json.loads(data)
                self._known.add(Timer(ends, call_id, since, about))
