"""Reading how long an HTTP server asks its client to stay away."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from ._checks import SECOND, Duration, duration

__all__ = ["retry_after"]

_Headers = dict[str, list[str]]

_LONGEST_HEADER = 2048
_IETF_NAMES = (("r", "t"), ("a", "w"))
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
# A reset is a delay, an epoch time in seconds or one in milliseconds. Its size tells which.
_LEAST_EPOCH_SECONDS = 1e9
_LEAST_EPOCH_MILLISECONDS = 1e12


def retry_after(
    outcome: object, *, default: Duration | None = 1.0, max_pause: Duration = 3600
) -> float | None:
    """Return the seconds that a server asks us to stay away, or None. Made for `pause_on=`.

    Args:
        outcome: A response or an exception from requests, httpx, httpx2, aiohttp or urllib, or an
            error with a `.response`. Anything else gives None.
        default: The seconds for a 429 with no usable hint.
        max_pause: The most seconds to return.
    """
    longest = duration(max_pause, "max_pause") / SECOND
    fallback = None if default is None else duration(default, "default") / SECOND
    found = _response_in(outcome)
    if found is None:
        return None
    status, headers = found
    now = _date(_first(headers, "date"))
    now = time.time() if now is None else now

    # On a redirect or a 202, Retry-After is about that one resource and not about the quota.
    seconds = _asked(headers, now) if status >= 400 else None
    if seconds is None and (status >= 400 or not _number(_first(headers, "age"))):
        seconds = max(_resets(headers, now, refused=status == 429), default=None)
        if status == 429 and not seconds:
            seconds = None
    if seconds is None and status == 429:
        seconds = fallback
    return None if seconds is None else min(seconds, longest)


def _response_in(outcome: Any) -> tuple[int, _Headers] | None:
    for inner in (False, True):
        try:
            response = outcome.response if inner else outcome
            status = getattr(response, "status_code", None) or response.status
            fields = () if response.headers is None else response.headers.items()
            headers: _Headers = {}
            for name, value in fields:
                if len(text := str(value).strip()) <= _LONGEST_HEADER:
                    headers.setdefault(name.lower(), []).append(text)
        except Exception:  # The outcome is any object at all, and its properties may raise.
            continue
        if isinstance(status, int):
            return status, headers
    return None


def _first(headers: _Headers, name: str) -> str:
    return headers.get(name, [""])[0]


def _asked(headers: _Headers, now: float) -> float | None:
    milliseconds = _number(_first(headers, "retry-after-ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    waits = [_until(_date(value), now) for value in headers.get("retry-after", ())]
    # Most clients join a repeated header with commas.
    for value in headers.get("retry-after", ()):
        numbers = [_number(part.strip()) for part in value.split(",")]
        waits += numbers if None not in numbers else []
    return max((wait for wait in waits if wait is not None), default=None)


def _resets(headers: _Headers, now: float, refused: bool) -> Iterator[float]:
    """Yield the time to the reset of each quota that is used up."""
    for name in headers:
        if "ratelimit" not in name.replace("-", "") or "reset" not in name:
            continue
        remaining = _first(headers, re.sub("reset(-after)?", "remaining", name))
        if _number(remaining) == 0 or (refused and not remaining):
            # A delay is better than a moment, which is measured against a Date in whole seconds.
            wait = _reset(_first(headers, f"{name}-after") or _first(headers, name), now)
            if wait is not None:
                yield wait

    # IETF drafts spell it `remaining=0, reset=5`, or as a list of `"name";r=0;t=5` or a= and w=.
    for value in headers.get("ratelimit", ()):
        value = re.sub(r'"(?:[^"\\]|\\.)*"', "", value)  # A quoted name may hold anything.
        spellings = [(value, "remaining", "reset")]
        spellings += [(item, left, to) for item in value.split(",") for left, to in _IETF_NAMES]
        for text, remaining, reset in spellings:
            pairs = dict(re.findall(r"\b([a-z]+)=([^;,\s]*)", text))
            wait = _number(pairs.get(reset, ""))
            if _number(pairs.get(remaining, "")) == 0 and wait is not None:
                yield wait


def _reset(text: str, now: float) -> float | None:
    number = _number(text)
    if number is not None:
        if number < _LEAST_EPOCH_SECONDS:
            return number
        return _until(number / 1000 if number >= _LEAST_EPOCH_MILLISECONDS else number, now)
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return sum(float(size) * _UNITS[unit] for size, unit in re.findall(_DURATION_PART, text))
    return _until(_date(text), now)


def _number(text: str) -> float | None:
    if not re.fullmatch(_NUMBER, text):
        return None
    return number if math.isfinite(number := float(text)) else None


def _date(text: str) -> float | None:
    """Read an HTTP or RFC 3339 date as an epoch time."""
    for parse in (parsedate_to_datetime, datetime.fromisoformat) if ":" in text else ():
        try:
            moment = parse(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError, IndexError):
            continue
    return None


def _until(moment: float | None, now: float) -> float | None:
    return None if moment is None else max(0.0, moment - now)
