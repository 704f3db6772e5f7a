"""What can stop a call. These words are in the stored formats, and in metrics."""

import re

RULE = "rule"
PAUSE = "pause"
SLOTS = "slots"  # max_in_flight
QUEUE = "line"

# What a learner has found.
QUOTA = "quota"  # that replies show
RETRY_AFTER = "retry_after"
PACE = "pace"
CONCURRENCY = "concurrency"
BACKOFF = "backoff"
SLOW_START = "caution"  # which is no evidence of a limit, and so stops only those who will wait

ASKED_BY_VENDOR = "the vendor asked for a wait"  # as the reason for a pause

_WORDS = {
    PAUSE: "a pause",
    SLOTS: "all max_in_flight slots are taken",
    QUEUE: "other calls are waiting",
    QUOTA: "the vendor's quota",
    RETRY_AFTER: ASKED_BY_VENDOR,
    PACE: "a pace learned from refusals",
    CONCURRENCY: "a cap on calls in flight, learned from refusals",
    BACKOFF: "backing off after a refusal",
    SLOW_START: "finding out what the vendor allows",
}
_LONGEST_TOKEN = 32
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_.-]+")


def reason_for(cause: str, name: str, rule: object) -> str:
    """Return a few words on what stops a call. `name` is a quota's, or the reason for a pause."""
    if cause == RULE:
        return f"the rule {rule}"
    if cause == QUOTA:
        return f"{_WORDS[cause]} {plain_token(name)}".strip()
    return f"{_WORDS[cause]}: {name}" if cause == PAUSE and name else _WORDS.get(cause, cause)


def plain_token(name: str) -> str:
    """Cut a vendor's text down to what is safe in a message."""
    return _NOT_PLAIN.sub("-", name).strip("-")[:_LONGEST_TOKEN]
