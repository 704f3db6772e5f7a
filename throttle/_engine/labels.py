"""The text that operators see for a key. It is kept with the key's account on a shared store."""

from __future__ import annotations

from collections.abc import Hashable

from .._model.checks import SECOND
from .._model.operations import Field, SetFields
from .._system.clock import real_seconds
from ..stores.base import Backend, Command
from ..stores.settings import LABEL_FIELD
from .config import Label
from .hosts import Hosts
from .listeners import call_safely

_LONGEST = 80  # characters
_REFRESH = 600  # seconds, after which a key's label is written again
_MOST_REMEMBERED = 10_000


class Labels:
    """Writes a key's label at its first call, and then now and then."""

    def __init__(self, label: Label | None) -> None:
        self.label = label
        self._due: dict[Hashable, float] = {}

    def note_call(
        self, backend: Backend, hosts: Hosts, key: Hashable, span: int, name: str | None
    ) -> None:
        """Have the label outlast a call whose usage counts for `span` microseconds."""
        label = self.label or (hosts.is_in_use and hosts.label_of)
        if not label or (now := real_seconds()) < self._due.get(key, 0):
            return
        if len(self._due) >= _MOST_REMEMBERED:
            self._due.clear()
        self._due[key] = now + _REFRESH
        text = call_safely(name, "label", lambda: str(label(key) or ""))
        if text:
            text = text[:_LONGEST].encode(errors="replace").decode()
            update = SetFields({LABEL_FIELD: Field(text, span + _REFRESH * SECOND)}, (LABEL_FIELD,))
            backend.send_later([Command(backend, key, update)])
