"""Learning on Redis: the script keeps a log, and a process plays it to the learner."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from ..._learning import stored
from ..._learning.learner import Learner
from ..._ledger.scopes import Scope, is_telling
from ..._model.feedback import Quota
from ..._model.operations import Departure, Publish, Reply


@cache
def first_gates() -> str:
    """Return the gates of a key that has learned nothing yet."""
    return json.dumps([gate.encode() for gate in Learner().gates])


def reply_to_send(reply: Reply) -> list[Any]:
    """Return what the script needs of a reply, and then all of it as text for the log."""
    born = reply.departure.born if reply.departure else False
    whole = json.dumps(reply, default=vars, separators=(",", ":"))
    left_at = reply.departure.at if reply.departure else False
    basics = [reply.scope, born, reply.outcome, reply.costs, reply.wait]
    return [*basics, is_telling(reply), whole, reply.max_pause, left_at]


def folded(found: Mapping[str, Any]) -> Scope:
    """Return a scope whose learner has heard all of its log."""
    log = found["log"]
    # Gates that stand in for a lost state have had the log's calls taken from them already.
    is_new = not found["state"] and not any(gate[0] in ("quota", "pace") for gate in found["gates"])
    scope = Scope.decode({**found, "gates": []} if is_new else found)
    for kind, at, *details in log:
        if kind == "left":
            scope.learner.depart(at, *details)
        elif kind == "heard":
            sent, text, noted_now, _ = details
            reply = _reply_in(text)
            scope.learner.hear(reply, reply.departure or Departure(*noted_now), at, sent)
        else:
            scope.learner.resume(at)
    return scope


def publication(number: int, found: Mapping[str, Any]) -> Publish:
    """Return what gives a scope the gates that follow from its log."""
    learner = folded(found).learner
    last, gates = found["folded"] + len(found["log"]), [gate.encode() for gate in learner.gates]
    return Publish(number, found["born"], last, stored.dump(learner), gates)


def _reply_in(text: str) -> Reply:
    reply = Reply(*json.loads(text))
    departure: Any = reply.departure
    quotas: Any = reply.quotas
    return reply._replace(
        departure=departure and Departure(*departure), quotas=[Quota(**each) for each in quotas]
    )
