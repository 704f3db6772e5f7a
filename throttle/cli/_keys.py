"""The keys that a person may mean by some text."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from uuid import UUID

from .._engine.hosts import Hosts
from .._model.keys import digest_of

NO_KEY = "-"  # as it is shown, and typed

_LONGEST = 1000  # characters, that are parsed


def spellings_of(text: str) -> list[bytes]:
    """Return their digests: first that of the text itself, and then any others."""
    keys: list[object] = [None if text == NO_KEY else text, text, text.strip()]
    keys.append(text.encode(errors="surrogateescape"))
    if len(text := text.strip()) <= _LONGEST:
        keys += Hosts().keys_meant_by(text)
        keys += [int(text)] if re.fullmatch(r"-?[0-9]+", text) else []
        with suppress(ValueError):
            keys.append(UUID(text.removeprefix("UUID('").removesuffix("')")))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            keys.append(ast.literal_eval(text))
        if "," in text:
            parts = [part.strip() for part in text.strip("()").split(",")]
            keys += [tuple(parts), tuple(int(each) if each.isdecimal() else each for each in parts)]
    digests = []
    for key in keys:
        with suppress(TypeError):  # A literal may be no key, such as a list.
            digests.append(digest_of(key))
    return list(dict.fromkeys(digests))
