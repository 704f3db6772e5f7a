"""Where usage is kept: in this process, in a SQLite file, in Redis or in PostgreSQL."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from .._model.pickles import pickle_under as _pickle_under
from .memory import MemoryStore

__all__ = ["MemoryStore", "PostgresStore", "RedisStore", "SQLiteStore"]

_pickle_under(__name__, MemoryStore, formerly=("_sqlite", "_redis"))

if TYPE_CHECKING:
    from .redis.store import RedisStore
    from .sql.postgres_store import PostgresStore
    from .sql.sqlite import SQLiteStore
else:
    _HOMES = {
        "PostgresStore": ".sql.postgres_store",
        "RedisStore": ".redis.store",
        "SQLiteStore": ".sql.sqlite",
    }

    def __getattr__(name: str) -> type:
        # Loaded on demand, so that `import throttle` pays for no driver.
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_HOMES[name], __name__), name)
