"""Passing over callers whose event loop has stalled or closed, which cannot say so themselves."""

from __future__ import annotations

from .._system.clock import real_seconds
from .._system.threads import Worker
from .line import lines
from .places import Line

# Real seconds.
_PATIENCE = 0.5  # that a caller at the front may be late
_ROUND = 0.25


def patrol(line: Line, running: object = None) -> None:
    """Deal with those at the front of `line` who will not act. The `running` loop's will."""
    with lines.lock:
        while stalled := [
            place
            for place in line.through
            if place.sleeper.is_gone()
            or (
                place.sleeper.loop not in (None, running)
                and real_seconds() > place.expected + _PATIENCE
            )
        ]:
            place = stalled[0]
            if place.sleeper.is_gone():
                lines.hear_from(place.sleeper.loop)
                lines.leave(place)
            else:
                lines.away.setdefault(place.sleeper.loop, [])
                lines.advance(line)


def watch_mixed_lines() -> None:
    """Have a thread patrol for as long as one loop's callers can hold up others."""
    if lines.mixed and not _watchdog.is_busy:
        _watchdog.wake()


def _go_round() -> float | None:
    with lines.lock:
        for line in list(lines.mixed):
            patrol(line)
        return _ROUND if lines.mixed else None


_watchdog = Worker(_go_round, "throttle-watchdog")
