"""Which scopes a route draws on, and whose limit a refusal shows. The table is one process's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from .._model.feedback import Feedback, Quota, is_global, partition_of
from .._model.operations import WHOLE_KEY
from .._model.route import Route, scope_named

_GENERATION = 8192  # entries. Two are kept, in about 3 MB.
_SETTLED = 32  # routes in a row that agree, after which an earlier one that did not is forgotten
_SHORT_WAIT = 2.0  # seconds, for which blaming the whole key by mistake does little harm


class _Prefix(NamedTuple):
    """What the known routes under a prefix draw on. It counts if `doubt` is 0."""

    scopes: tuple[int, ...]
    last_branch: int
    doubt: int


class _Suspect(NamedTuple):
    """The route of a key's latest refusal. `is_cleared` once a later call has been accepted."""

    route: int
    number: int
    is_cleared: bool
    key_has_limit: bool


class Routes:
    """A bounded table of routes and their prefixes. Its owner's lock guards it."""

    def __init__(self) -> None:
        self._recent: dict[int, Any] = {}
        self._older: dict[int, Any] = {}
        self._finding_out: Counter[tuple[Hashable, int]] = Counter()

    def quotas_of(self, key: Hashable, route: Route) -> tuple[int, ...] | None:
        """Return the scopes of the quotas that a route draws on, or None if it must find out."""
        known: tuple[int, ...] | None = self._get(hash((key, route.scope)))
        if known is None:
            for prefix in reversed(_prefixes(key, route)[:-1]):
                if (found := self._get(prefix)) and not found.doubt:
                    return found.scopes  # type: ignore[no-any-return]
        return known

    def knows_context(self, key: Hashable, route: Route) -> bool:
        """Say whether any route with this one's credential and model has shown a quota."""
        return self._get(_prefixes(key, route)[0]) is not None

    def count_finding_out(self, key: Hashable, route: Route, change: int) -> int:
        """Note that a call of unknown quota leaves, or is back. Return how many like it are out."""
        count = self._finding_out[key, route.context] = (
            self._finding_out[key, route.context] + change
        )
        if count <= 0:
            del self._finding_out[key, route.context]
        return max(0, count)

    def learn(
        self, key: Hashable, route: Route, quotas: Sequence[Quota], feedback: Feedback
    ) -> dict[int, list[Quota]]:
        """Note the quotas that a route's reply showed, and return them by scope."""
        by_name: dict[str, list[Quota]] = {}
        for quota in quotas:
            by_name.setdefault(quota.name, []).append(quota)
        by_scope = {}
        for name, group in by_name.items():
            sizes = tuple((each.unit, each.limit, each.window) for each in group)
            by_scope[_scope_of(route.context, name or sizes, partition_of(feedback, name))] = group
        scopes, own = tuple(by_scope), hash((key, route.scope))
        known = self._get(own)
        if known is None or (scopes and scopes != known):
            self._put(own, scopes)
            prefixes = _prefixes(key, route) if scopes else []
            for prefix, branch in pairwise(prefixes):
                old = self._get(prefix)
                if old is None or old.scopes != scopes:
                    # One part of a host says too little of the whole, so that needs a second.
                    doubt = _SETTLED if old else int(prefix == prefixes[0])
                    self._put(prefix, _Prefix(scopes, branch, doubt))
                elif old.doubt and old.last_branch != branch:
                    self._put(prefix, _Prefix(scopes, branch, old.doubt - 1))
        return by_scope

    def accepted(self, key: Hashable, number: int) -> None:
        """Note that the key's call of this number has been accepted."""
        suspect = self._get(hash((key,)))
        if suspect and not suspect.is_cleared and number > suspect.number:
            self._put(hash((key,)), suspect._replace(is_cleared=True))

    def blame(
        self, key: Hashable, route: Route, feedback: Feedback, number: int, has_own_limit: bool
    ) -> int:
        """Return the scope whose limit a refusal shows, where no quota explains it."""
        suspect = self._get(hash((key,)))
        is_keys = is_global(feedback)
        if suspect and not (is_keys or has_own_limit):
            is_another = suspect.route != route.scope
            # A route that has never been accepted cannot have spent a quota of its own.
            is_new = is_another and self._get(hash((key, route.scope))) is None
            is_short = (feedback.retry_after or 0) <= _SHORT_WAIT
            is_keys = is_short and (is_new or suspect.key_has_limit)
        is_keys = is_keys or bool(
            suspect and not suspect.is_cleared and suspect.route != route.scope
        )
        key_has_limit = is_keys or bool(suspect and suspect.key_has_limit)
        self._put(hash((key,)), _Suspect(route.scope, number, False, key_has_limit))
        return WHOLE_KEY if is_keys else route.scope

    def _get(self, number: int) -> Any:
        found = self._recent.get(number)
        if found is None and (found := self._older.get(number)) is not None:
            self._put(number, found)
        return found

    def _put(self, number: int, value: object) -> None:
        if len(self._recent) >= _GENERATION:
            self._older, self._recent = self._recent, {}
        self._recent[number] = value


def _prefixes(key: Hashable, route: Route) -> list[int]:
    """Return a number for each prefix of a route, from the empty one to the whole."""
    numbers = [hash((key, route.context, None))]
    for step in route.steps:
        numbers.append(hash((numbers[-1], step)))
    return numbers


@lru_cache(maxsize=1024, typed=True)
def _scope_of(context: int, quota: object, partition: str) -> int:
    return scope_named(f"{context} {quota!a} {partition!a}".encode())
