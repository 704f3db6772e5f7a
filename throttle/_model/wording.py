"""Durations as people read them."""

_UNITS = (("d", 86_400), ("h", 3600), ("m", 60))
_FINE_BELOW = 10  # seconds, under which a fraction is worth showing


def exact_span(seconds: float) -> str:
    """Return a duration in full, as in "1h 30m" or "0.25s"."""
    return " ".join(filter(None, _parts_of(seconds))) or "0s"


def span(seconds: float) -> str:
    """Return a duration in its two largest units, as in "10h 26m"."""
    rounded = float(f"{seconds:.2g}") if seconds < _FINE_BELOW else round(seconds)
    return " ".join(filter(None, _parts_of(rounded)[:2])) or "0s"


def _parts_of(seconds: float) -> list[str]:
    """Return a part for each unit from the largest that it has, with "" for a count of 0."""
    parts: list[str] = []
    for unit, size in _UNITS:
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count:,.0f}{unit}" if count else "")
    rest = f"{seconds:f}".rstrip("0").rstrip(".")
    return [*parts, "" if rest == "0" else f"{rest}s"]
