"""Whether a request that was refused can safely be sent again."""

from __future__ import annotations

from ._refusals import OVERLOADED, is_named_a_refusal
from ._replies import reply_in

_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")
_NOT_ACTED_ON = (401, 307, 308)  # after which a client sends the same request again by itself


def is_safe_to_repeat(outcome: object, method: str | None = None) -> bool:
    """Say whether a refused call is known to have done nothing that it must not do twice.

    `method` is the request's, for a reply that does not know it.
    """
    reply = reply_in(outcome)
    if reply is None:  # A reader of the user's own has called it a refusal.
        return True
    if "false" in (reply.first(name).lower() for name in ("x-should-retry", "stripe-should-retry")):
        return False
    for earlier in reply.history:
        if earlier.method not in _IDEMPOTENT and earlier.status not in _NOT_ACTED_ON:
            return False
    method = method or reply.method
    if method in _IDEMPOTENT:
        return True
    if reply.status == 403 and method and not is_named_a_refusal(reply):
        return False  # Only a spent quota suggests a refusal, and its last call shows that too.
    return not (reply.status in OVERLOADED or reply.errors.has_begun)
