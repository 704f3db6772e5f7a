"""Numbers, durations and moments as headers spell them. Whatever is malformed gives None."""

from __future__ import annotations

import math
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_IS_NUMBER = re.compile(_NUMBER).fullmatch
_LONGEST = 64

# A reset is a delay, an epoch time in seconds or one in milliseconds. Its size tells which.
_LEAST_EPOCH_SECONDS = 1e9
_LEAST_EPOCH_MILLISECONDS = 1e12


def number_in(text: str) -> float | None:
    """Read a number that is not negative."""
    if not _IS_NUMBER(text):
        return None
    return number if math.isfinite(number := float(text)) else None


def date_in(text: str) -> float | None:
    """Read an HTTP or RFC 3339 date as an epoch time."""
    return _date_in(text) if ":" in text and len(text) <= _LONGEST else None


def moment_in(text: str) -> float | None:
    """Read a date, or a number that is large enough to be one, as an epoch time."""
    number = number_in(text)
    if number is None:
        return date_in(text)
    if number < _LEAST_EPOCH_SECONDS:
        return None
    return number / 1000 if number >= _LEAST_EPOCH_MILLISECONDS else number


@lru_cache(maxsize=64)
def _date_in(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            moment = parse(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError, IndexError):
            continue
    return None
