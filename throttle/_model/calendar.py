"""The moments at which a zone's clock begins a new minute, hour, day, week or month."""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import cache
from reprlib import repr as brief
from zoneinfo import ZoneInfo, available_timezones

from .checks import SECOND
from .errors import LimiterRuleInvalidError

_HOUR, _DAY, _WEEK, _MONTH = 3600, 86_400, 7 * 86_400, 30 * 86_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST_MONDAY = 4 * _DAY


def zone_named(name: str) -> ZoneInfo:
    """Return the zone, whatever the case of its name, or say how to name one."""
    try:
        return ZoneInfo(_spellings().get(str.lower(name).strip(), name))
    except (LookupError, ValueError, TypeError, OSError):
        raise LimiterRuleInvalidError(
            f"zone is {brief(name)}: use an IANA name, such as 'America/Los_Angeles' or 'UTC'"
        ) from None


@cache
def _spellings() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


class Calendar:
    """Windows of one length on one zone's clock. A length of 30 days stands for a month."""

    def __init__(self, zone: str, window: int) -> None:
        self.zone = zone
        self._zone = zone_named(zone)
        self._length = window // SECOND

    def boundary_after(self, unix_micros: int) -> int:
        """Return the first boundary after a moment, both in Unix microseconds."""
        now = unix_micros // SECOND
        offset = self._offset(now)
        target = self._next_reading(now + offset)
        boundary = target - offset
        if self._offset(boundary) != offset:
            # The clocks change first: find when, and what they read then.
            span = range(now, boundary + 1)
            change = span[bisect_left(span, True, key=lambda at: self._offset(at) != offset)]
            reading = change + self._offset(change)
            # An hour that is repeated is a new hour, but a repeated midnight is not a new day.
            repeats = self._length <= _HOUR and reading % self._length == 0
            boundary = change if reading >= target or repeats else target - self._offset(change)
        return boundary * SECOND

    def _next_reading(self, reading: int) -> int:
        if self._length == _MONTH:
            today = _EPOCH + timedelta(days=reading // _DAY)
            first = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
            return (first - _EPOCH).days * _DAY
        origin = _FIRST_MONDAY if self._length == _WEEK else 0
        return reading + self._length - (reading - origin) % self._length

    def _offset(self, unix_seconds: int) -> int:
        local = (_EPOCH + timedelta(seconds=unix_seconds)).astimezone(self._zone)
        return int((local.utcoffset() or timedelta()).total_seconds())
