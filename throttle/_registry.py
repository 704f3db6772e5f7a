"""Finding limiters by name, and listening to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from ._checks import check_callback
from ._errors import LimiterRuleInvalidError
from ._events import Listener
from ._limiter import RateLimiter
from ._locks import Guarded

_serials = count()


class Registry:
    """The limiters that decorators use. Iterating gives each one, named or not."""

    def __init__(self) -> None:
        self._guard = Guarded()
        self._serial = next(_serials)
        self._named: dict[str, RateLimiter] = {}
        self._known: WeakKeyDictionary[RateLimiter, None] = WeakKeyDictionary()
        self._listeners: dict[int, Listener] = {}
        # By name. An origin is a function that may be defined again, or None for any other.
        self._definitions: dict[str, tuple[dict[str, Any], set[str | None]]] = {}
        self._keyed: dict[str, dict[str | None, bool]] = {}

    def get(self, name: str) -> RateLimiter:
        """Return the limiter called `name`, or raise KeyError."""
        try:
            return self._named[name]
        except KeyError:
            raise KeyError(
                f"no limiter is called {name!r} (there are {sorted(self._named)}): "
                "import the module that defines it, or add it to the registry"
            ) from None

    def add(self, limiter: RateLimiter) -> RateLimiter:
        """Let decorators join `limiter` by its name, and return it. Unnamed, it is held weakly."""
        if not isinstance(limiter, RateLimiter):
            raise TypeError(f"limiter is {limiter!r}: use a RateLimiter")
        with self._guard.lock:
            if limiter.name is not None:
                existing = self._named.setdefault(limiter.name, limiter)
                if existing is not limiter:
                    raise _conflict(existing, limiter, "remove the first, or use another name")
                self._definitions.setdefault(limiter.name, (limiter._options(), set()))
            self._track(limiter)
        return limiter

    def remove(self, name: str) -> None:
        """Free `name`, or raise KeyError. Functions that have the limiter go on using it."""
        with self._guard.lock:
            limiter = self.get(name)
            del self._named[name], self._definitions[name], self._known[limiter]
            self._keyed.pop(name, None)
            limiter._set_listeners(self._serial, ())

    def reset(self) -> None:
        """Call `reset_all` on every limiter, those on shared stores too."""
        for limiter in self:
            limiter.reset_all()

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Send `listener` an `Event` for all that the limiters do. Return a function to stop."""
        check_callback(listener, "listener")
        serial = next(_serials)

        def unsubscribe() -> None:
            with self._guard.lock:
                self._listeners.pop(serial, None)
                self._publish()

        with self._guard.lock:
            self._listeners[serial] = listener
            self._publish()
        return unsubscribe

    def __iter__(self) -> Iterator[RateLimiter]:
        with self._guard.lock:
            return iter(list(self._known))

    def __repr__(self) -> str:
        unnamed = len(self._known) - len(self._named)
        return f"<Registry of {sorted(self._named)} and {unnamed} more>"

    def _publish(self) -> None:
        for limiter in self:
            limiter._set_listeners(self._serial, tuple(self._listeners.values()))

    def _track(self, limiter: RateLimiter) -> None:
        """Hold `limiter` weakly, for events and `reset`."""
        if limiter not in self._known:
            with self._guard.lock:
                self._known[limiter] = None
                limiter._set_listeners(self._serial, tuple(self._listeners.values()))

    def _declare(
        self, name: str, new: RateLimiter | None, origin: str | None, keyed: bool
    ) -> RateLimiter | None:
        """Record a decorator that defines `name` as `new`, or joins it. Return its limiter."""
        with self._guard.lock:
            users = self._keyed.setdefault(name, {})
            if any(was != keyed for user, was in users.items() if user is None or user != origin):
                raise LimiterRuleInvalidError(
                    f"one decorator with name={name!r} has a key and another has none, so they "
                    "would not share a quota: give each a key, or none"
                )
            if new is None:
                users[origin] = keyed
                return None
            limiter = self._named.get(name) or self.add(new)
            options, origins = self._definitions[name]
            differs = new._options() not in (options, limiter._options())
            if differs and (origin is None or origin not in origins):
                raise _conflict(limiter, new, f"define it once, and join with name={name!r} alone")
            users[origin] = keyed
            self._definitions[name] = (new._options() if differs else options, origins | {origin})
        if differs:
            limiter._redefine(new)
        return limiter


def _conflict(old: RateLimiter, new: RateLimiter, mend: str) -> LimiterRuleInvalidError:
    return LimiterRuleInvalidError(f"one name is defined as both {old!r} and {new!r}: {mend}")


registry = Registry()
