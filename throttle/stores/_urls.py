"""From what `store=` was given to a store. A URL may hold a password, so none is ever shown."""

from urllib.parse import unquote

from .._errors import LimiterRuleInvalidError
from ._base import Store

REDIS_SCHEMES = ("redis", "rediss", "valkey", "redis+cluster")


def store_from(store: object) -> Store | None:
    """Return the store, or None for a limiter's own memory."""
    if store is None or isinstance(store, Store):
        return store
    if store == "memory://":
        return None
    if not isinstance(store, str):
        raise LimiterRuleInvalidError(
            f"store is a {type(store).__name__}: use a URL, or wrap it as SQLiteStore(path) or "
            "RedisStore(client) from throttle.stores"
        )
    scheme, separator, rest = store.partition("://")
    if scheme == "sqlite" and rest.startswith("/") and "?" not in rest:
        from ._sqlite import SQLiteStore

        return SQLiteStore(unquote(rest[1:]))
    if separator and scheme in REDIS_SCHEMES:
        from ._redis import RedisStore

        return RedisStore(store)
    shown = f"'{scheme}://...'" if separator and scheme.replace("+", "").isalnum() else "not a URL"
    raise LimiterRuleInvalidError(
        f"store is {shown}: use memory://, sqlite:///relative.db, sqlite:////absolute.db, "
        "redis://host:6379/0, rediss://, valkey:// or redis+cluster://"
    )
