"""Telling a refusal from other replies, and how long it asks callers to stay away."""

from __future__ import annotations

import json
import re
from contextlib import suppress

from ._quotas import Report
from ._replies import Reply
from ._values import date_in, number_in

_SECONDARY_LIMIT_WAIT = 60.0  # seconds, as GitHub advises

# Out of credit, over a monthly cap, no allowance at all, or a lock: no pace would help.
_FINAL = re.compile(
    r"insufficient_quota|enforced_spend_limit_reached|UsageCapExceeded|lock_timeout|\blimit: 0\b"
)
# The request is larger than the whole quota, or than gRPC allows a message to be.
_TOO_LARGE = re.compile(r"Request too large|MAX_COST_EXCEEDED|message (?:\w+ ){0,2}larger than max")
_THROTTLED = re.compile(
    r"Throttl(?:ing|ed)(?:Exception)?\b|RequestLimitExceeded|TooManyRequestsException|SlowDown"
    r"|ProvisionedThroughputExceeded|[rR]ateLimitExceeded|secondary rate limit"
    r"|REQUEST_LIMIT_EXCEEDED|BandwidthLimitExceeded|PriorRequestNotComplete"
)
# AWS says these of a rate, but also of a cap on resources or a conflict.
_PERHAPS_THROTTLED = re.compile(r"\bLimitExceededException|TransactionInProgressException")
_FOR_ALL_ROUTES = re.compile(r'"global":\s*true|secondary rate limit|REQUEST_LIMIT_EXCEEDED')
_OVERLOADED = (503, 529)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([0-9.]{1,20})s"')


def is_final(reply: Reply) -> bool:
    """Say whether the reply is a refusal that is not about pace."""
    return is_too_large(reply) or (reply.status >= 400 and bool(_FINAL.search(reply.body)))


def is_too_large(reply: Reply) -> bool:
    """Say whether the request was refused for its size, so that no wait can help it."""
    if reply.status == 200:
        return _graphql_error(reply.body, "MAX_COST_EXCEEDED")
    return reply.status >= 400 and bool(_TOO_LARGE.search(reply.body))


def is_refusal(reply: Reply, reports: list[Report]) -> bool:
    """Say whether the call was, or may have been, turned away for coming too fast."""
    status = reply.status
    if status == 429 or status in _OVERLOADED:
        return True
    if status in (403, 418) and (asked_wait(reply) or any(r.remaining == 0 for r in reports)):
        return True
    if status in (400, 403, 409, 509):
        return bool(
            _THROTTLED.search(text := _error_text(reply)) or _PERHAPS_THROTTLED.search(text)
        )
    return status == 200 and _graphql_error(reply.body, "THROTTLED", "RATE_LIMIT")


def is_doubtful(reply: Reply, reports: list[Report]) -> bool:
    """Say whether a refusal may have another cause than pace."""
    if asked_wait(reply) or any(report.remaining == 0 for report in reports):
        return False
    text = _error_text(reply)
    may_be_other = reply.status in _OVERLOADED or _PERHAPS_THROTTLED.search(text)
    return bool(may_be_other and not _THROTTLED.search(text))


def is_for_all_routes(reply: Reply) -> bool:
    """Say whether a refusal says that it is."""
    said = (reply.first("x-ratelimit-global").lower(), reply.first("x-ratelimit-scope").lower())
    return "true" in said or "global" in said or bool(_FOR_ALL_ROUTES.search(reply.body))


def asked_wait(reply: Reply) -> float | None:
    """Return the seconds in Retry-After, or in one of its other spellings."""
    for header in ("retry-after-ms", "x-amz-retry-after", "grpc-retry-pushback-ms"):
        if milliseconds := max(filter(None, map(number_in, reply.values(header))), default=0):
            return milliseconds / 1000
    waits = [number_in(value.partition(":")[0]) for value in reply.values("x-sentry-rate-limits")]
    for value in reply.values("retry-after"):
        date = date_in(value)
        waits.append(number_in(value) if date is None else max(0.0, date - reply.now))
    return max((wait for wait in waits if wait is not None), default=None)


def hinted_wait(reply: Reply, reports: list[Report]) -> float | None:
    """Return the wait that a refusal gives some other way, where no quota says it."""
    if delay := _RETRY_DELAY.search(reply.body):
        return number_in(delay[1])
    if any(report.remaining == 0 for report in reports):
        return None
    if "secondary rate limit" in reply.body:
        return _SECONDARY_LIMIT_WAIT
    return max((each.until_next_call() for each in reports if each.is_spent(True)), default=None)


def _error_text(reply: Reply) -> str:
    return f"{reply.first('x-amzn-errortype')} {reply.body}"


def _graphql_error(body: str, *codes: str) -> bool:
    if any(f'"{code}' in body for code in codes):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            parsed = json.loads(body)
            error = parsed["errors"][0]
            code = error.get("type") or error["extensions"]["code"]
            return not parsed.get("data") and code.startswith(codes)
    return False
