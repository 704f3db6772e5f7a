"""What a store's result becomes for the caller: a decision or an error, with its figures."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from operator import itemgetter

from .._model.charges import Charge
from .._model.checks import SECOND
from .._model.operations import Rejection, RuleUsage
from .._model.results import Allowed, RateLimitExceeded, Rejected, RuleStatus

Standings = Sequence[tuple[Charge, RuleUsage]]  # what a call asked of each rule, and what is left


def allowed(standings: Standings, member: Hashable = None) -> Allowed:
    """Return the decision for a call that is admitted."""
    return Allowed(_tightest_first(standings), member)


def rejected(rejection: Rejection, name: str | None, standings: Standings) -> Rejected:
    """Return the decision for a call that is rejected."""
    rules = _blamed_first(standings, rejection)
    return Rejected(rejection.retry_after, rejection.rule, name, rejection.reason, rules)


def exceeded(
    rejection: Rejection, key: Hashable, name: str | None, standings: Standings
) -> RateLimitExceeded:
    """Return the error for a call that is rejected."""
    error = RateLimitExceeded(
        rejection.retry_after, key=key, name=name, rule=rejection.rule, reason=rejection.reason
    )
    error._rules = _blamed_first(standings, rejection)
    return error


def _tightest_first(standings: Standings) -> tuple[RuleStatus, ...]:
    """The tightest rule has room for the fewest more such calls, and then the latest reset."""
    ranked = [
        (
            (left // charge.amount if charge.amount else math.inf, -reset),
            RuleStatus(charge.rule, left, reset / SECOND),
        )
        for charge, (left, reset) in standings
    ]
    return tuple([status for _, status in sorted(ranked, key=itemgetter(0))])


def _blamed_first(standings: Standings, rejection: Rejection) -> tuple[RuleStatus, ...]:
    """A pause or a lack of slots has no figures, since any rule's would promise room."""
    rules = _tightest_first(standings)
    for at, each in enumerate(rules):
        if each.rule is rejection.rule:
            blamed = RuleStatus(each.rule, each.remaining, rejection.retry_after)
            return blamed, *rules[:at], *rules[at + 1 :]
    return ()
