"""What the body of an error says: its codes and its messages."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

# The fields that vendors put a code in, in lower case. Others may echo what the caller sent.
_CODE_FIELDS = frozenset(
    ("code", "type", "__type", "reason", "error", "errorcode", "error_code", "title", "quotaid")
)
_MESSAGE_FIELDS = frozenset(("message", "error", "errors", "detail", "details", "title"))
_XML_FIELD = re.compile(r"<(Code|Message)>([^<]{1,500})</")
_DEEPEST = 8  # levels of JSON


@dataclass(slots=True)
class Errors:
    """`has_begun` says that a GraphQL operation had begun to run, and `has_data` that it gave some.

    By GraphQL's specification, the sign is `data`, even if null, or an error with a `path`.
    """

    codes: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    has_begun: bool = False
    has_data: bool = False


def errors_in(body: str, is_success: bool) -> Errors:
    """Read JSON, XML or plain text. A success can have only GraphQL's errors."""
    found = Errors()
    if is_success and '"errors"' not in body:
        return found
    document: Any = None
    with suppress(ValueError, RecursionError):
        document = json.loads(body)
    if isinstance(document, dict) and isinstance(errors := document.get("errors"), list):
        has_path = any(isinstance(each, dict) and "path" in each for each in errors)
        found.has_begun, found.has_data = "data" in document or has_path, bool(document.get("data"))
        document = errors if is_success else document
    elif is_success:
        return found
    if isinstance(document, (dict, list)):
        _collect(document, "", found, _DEEPEST)
    elif fields := _XML_FIELD.findall(body):
        _collect([{name: value} for name, value in fields], "", found, _DEEPEST)
    elif text := body.strip():
        found.codes, found.messages = [text], [text]
    return found


def _collect(value: object, name: str, found: Errors, depth: int) -> None:
    if isinstance(value, str):
        if name in _CODE_FIELDS:
            found.codes.append(value.rpartition("#")[2])  # AWS puts a namespace first.
        if name in _MESSAGE_FIELDS:
            found.messages.append(value)
    elif isinstance(value, dict) and depth:
        for inner_name, inner in value.items():
            _collect(inner, inner_name.lower(), found, depth - 1)
    elif isinstance(value, list) and depth:
        for inner in value:
            _collect(inner, name, found, depth - 1)
