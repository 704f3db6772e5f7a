"""Telling a call's learners what became of it: which scope is to hear what."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from .._model.checks import CALLS, REQUESTS
from .._model.feedback import Feedback, Quota, kept_of, max_pause_of
from .._model.operations import (
    ACCEPTED,
    DOUBTFUL,
    OWN_FAULT,
    REFUSED,
    REFUSED_ELSEWHERE,
    UNREAD,
    UNSENT,
    WHOLE_KEY,
    Reply,
)
from .._model.route import Route
from .level import Level
from .outcomes import NOTHING_TO_READ

_KEYS_WATCHED = 256


def find_scopes(level: Level, route: Route) -> None:
    """Work out what a call draws on, as far as its route is known by now."""
    traffic = level.home.traffic
    with traffic.lock:
        quotas = traffic.routes.quotas_of(level.key, route)
    level.scopes, level.is_finding_out = (WHOLE_KEY, route.scope, *(quotas or ())), quotas is None


def note_leaving(level: Level, route: Route) -> None:
    """Count a call that goes to find out, since the quota that it finds will not have."""
    with level.home.traffic.lock:
        level.home.traffic.routes.count_finding_out(level.key, route, 1)


def note_reply(
    level: Level, route: Route | None, feedback: Feedback | None, caller: int, is_own_fault: bool
) -> None:
    """Note what the next `finish` is to tell each scope. No `feedback` teaches nothing."""
    departures, costs = level.departures, level.charges.costs
    level.departures = ()
    outcome, wait = UNREAD, 0.0
    quotas: Sequence[Quota] = ()
    if feedback:
        outcome = ACCEPTED if not feedback.refused else DOUBTFUL if feedback.doubtful else REFUSED
        wait, quotas = feedback.retry_after or 0.0, feedback.quotas and kept_of(feedback.quotas)
        if is_own_fault and not _spent(quotas, level):
            outcome, wait = OWN_FAULT, 0.0
    room = min([each.remaining for each in quotas]) if quotas else 0
    how = max_pause_of(feedback or NOTHING_TO_READ), feedback is NOTHING_TO_READ
    if route is None:
        left = departures[0] if departures else None
        level.replies = (
            Reply(WHOLE_KEY, left, outcome, costs, wait, quotas, caller, room, 0, *how),
        )
        if quotas and quotas[0].name:
            _watch_for_routes(level, quotas)
        return

    by_scope = {each.scope: each for each in departures}
    number = departures[0].sent[CALLS] if departures else 0
    blamed, strangers = WHOLE_KEY, 0
    with level.home.traffic.lock:
        routes = level.home.traffic.routes
        if level.is_finding_out and departures:
            strangers = routes.count_finding_out(level.key, route, -1)
        spent = _spent(quotas, level)
        # Were the credential new at each call, as a signed token is, no quota would ever stop one.
        is_placed = spent and routes.knows_context(level.key, route)
        if feedback and outcome in (REFUSED, DOUBTFUL) and not is_placed:
            has_own_limit = bool(spent) or route.scope in by_scope
            blamed = routes.blame(level.key, route, feedback, number, has_own_limit)
            spent = None if blamed == WHOLE_KEY else spent
        elif outcome == ACCEPTED:
            routes.accepted(level.key, number)
            blamed = route.scope if wait else blamed
        is_telling = quotas or outcome == ACCEPTED
        shown = routes.learn(level.key, route, quotas, feedback) if feedback and is_telling else {}
    blamed = next((scope for scope, group in shown.items() if spent in group), blamed)
    replies = []
    for scope in {**by_scope, **shown, blamed: None}:
        own = outcome
        if scope != blamed and outcome in (REFUSED, DOUBTFUL):
            may_be_keys = scope == WHOLE_KEY and outcome == REFUSED and not spent
            own = REFUSED_ELSEWHERE if may_be_keys else UNSENT
        asked, left = wait if scope == blamed else 0.0, by_scope.get(scope)
        replies.append(
            Reply(
                scope, left, own, costs, asked, shown.get(scope, ()), caller, room, strangers, *how
            )
        )
    level.replies = replies


def _spent(quotas: Sequence[Quota], level: Level) -> Quota | None:
    """Return a quota that had no room for the call. A cost that is not stated is unknown."""
    for quota in quotas:
        guess = 1 if quota.unit == REQUESTS else max(1, (quota.limit or 0) / 4)
        is_dated = quota.reset_after is not None or quota.window is not None
        if is_dated and quota.remaining < level.charges.costs.get(quota.unit, guess):
            return quota
    return None


def _watch_for_routes(level: Level, quotas: Sequence[Quota]) -> None:
    """Warn once if one key's replies name quotas that exclude each other."""
    core, key, names = level.core, hash(level.key), {each.name for each in quotas}
    if core.named_quotas is None:
        return
    if names.isdisjoint(core.named_quotas.setdefault(key, names)):
        core.named_quotas = None
        warnings.warn(
            f"the replies to {core.name or 'a limiter'} name quotas that exclude each other, and "
            "the tightest will stop every call: pass route= to say which calls are alike",
            RuntimeWarning,
            stacklevel=2,
        )
    elif len(core.named_quotas) > _KEYS_WATCHED:
        core.named_quotas = {}
