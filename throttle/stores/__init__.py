"""Where usage is kept: in this process, in a SQLite file, or in Redis."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._memory import MemoryStore

__all__ = ["MemoryStore", "RedisStore", "SQLiteStore"]

if TYPE_CHECKING:
    from ._redis import RedisStore
    from ._sqlite import SQLiteStore
else:

    def __getattr__(name: str) -> type:
        # Loaded on demand, so that `import throttle` pays for no driver.
        module = {"RedisStore": "._redis", "SQLiteStore": "._sqlite"}.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(module, __name__), name)
