"""The text that operators see for a key. It is kept with the key's account on a shared store."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from .._model.checks import SECOND, check_callback
from .._model.operations import Field, SetFields
from .._system.clock import real_seconds
from ..stores.base import Command
from ..stores.settings import LABEL_FIELD
from .home import Home
from .listeners import call_safely

Label = Callable[[Any], str]

_LONGEST = 80  # characters
_REFRESH = 600  # seconds, after which a key's label is written again
_MOST_REMEMBERED = 10_000


class Labels:
    """Writes a key's label at its first call, and then now and then."""

    def __init__(self, label: Label | None) -> None:
        if label is not None:
            check_callback(label, "label")
        self.label = label
        self._due: dict[Hashable, float] = {}

    def is_in_use(self, home: Home) -> bool:
        return self.label is not None and home.backend.needs_io

    def note_call(self, home: Home, key: Hashable, span: int, name: str | None) -> None:
        """Have the label outlast a call whose usage counts for `span` microseconds."""
        label = self.label or (home.callers.hosts.is_in_use and home.callers.hosts.label_of)
        if not label or (now := real_seconds()) < self._due.get(key, 0):
            return
        if len(self._due) >= _MOST_REMEMBERED:
            self._due.clear()
        self._due[key] = now + _REFRESH
        text = call_safely(name, "label", lambda: str(label(key) or ""))
        if text:
            text = text[:_LONGEST].encode(errors="replace").decode()
            update = SetFields({LABEL_FIELD: Field(text, span + _REFRESH * SECOND)}, (LABEL_FIELD,))
            home.backend.send_later([Command(home.backend, key, update)])
