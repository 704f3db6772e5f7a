"""The Lua script, joined from its parts."""

from hashlib import sha1
from importlib.resources import files

from ..._learning import replay


def _read(*parts: str) -> str:
    return "".join(
        (files(__package__) / "lua" / f"{part}.lua").read_text("utf-8") for part in parts
    )


SCRIPT = (
    _read("fields", "pages", "storing", "fixed_window", "sliding_window", "token_bucket")
    + _read("shortcut", "timers", "holds", "remote_queue")
    + replay.SCRIPT
    + _read("usage", "account", "migrations", "codec", "main")
)
SHA = sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
