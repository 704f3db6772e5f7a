"""The Lua script, joined from its parts."""

from hashlib import sha1
from importlib.resources import files

_PARTS = (
    *("fields", "pages", "storing", "fixed_window", "sliding_window", "token_bucket", "shortcut"),
    *("timers", "holds", "tickets", "allowance", "scopes", "usage", "account"),
    *("codec", "main"),
)

SCRIPT = "".join((files(__package__) / "lua" / f"{part}.lua").read_text("utf-8") for part in _PARTS)
SHA = sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
