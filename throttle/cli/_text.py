"""The command's output for people. It goes through `plain`, since a store can hold anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def plain(text: str) -> str:
    """Return one line with no control characters."""
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


def span(seconds: float) -> str:
    """Return a duration in its two largest units."""
    parts: list[str] = []
    left = round(seconds)
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        parts += [f"{count}{unit}" if count else ""] if count or parts else []
    return "".join(parts[:2]) or f"{seconds:.1g}s"


def of_list(limiters: Sequence[dict[str, Any]]) -> str:
    """Return a table of limiters."""
    rows = [
        (
            each["name"],
            _limits(each),
            len(each["processes"]),
            each["waiting"],
            "; ".join(_orders(each)),
        )
        for each in limiters
    ]
    header = ("NAME", "LIMITS", "PROCESSES", "WAITING", "IN FORCE")
    return _table(header, rows) if rows else "No limiter has used this store."


def of_status(status: dict[str, Any]) -> str:
    """Return a limiter, and a table of its keys."""
    lines = [
        f"{status['name']}: {_limits(status)}",
        f"{len(status['processes'])} processes, {status['waiting']:,} calls waiting",
        *_orders(status),
    ]
    rows = [
        (
            key["key"],
            ", ".join(f"{each['remaining']:,} of {each['rule']}" for each in key["rules"]),
            *(key["in_flight"], key["waiting"], key["reason"]),
            "" if key["done_in"] is None else span(key["done_in"]),
            key["learned"]["summary"] if key["learned"] else "",
        )
        for key in status["keys"]
    ]
    header = ("KEY", "LEFT", "IN FLIGHT", "WAITING", "WHY", "DONE IN", "LEARNED")
    parts = ["\n".join(map(plain, lines)), _table(header, rows) if rows else "No key is in use."]
    if not status["is_complete"]:
        parts.append(
            f"Looked at only {status['looked_at']:,} keys, those with waiters first: more exist."
        )
    elif status["looked_at"] > len(rows):
        parts.append(f"These are the busiest of {status['looked_at']:,} keys.")
    return "\n\n".join(parts)


def _limits(limiter: dict[str, Any]) -> str:
    parts = [
        *limiter["rules"],
        *(f"{tier}: {', '.join(rules)}" for tier, rules in limiter["tiers"].items()),
        limiter["rules_of"] and "rules by key",
        limiter["learns"] and "learns",
        limiter["max_in_flight"] and f"{limiter['max_in_flight']} in flight",
        limiter["within"] and f"within {limiter['within']}",
    ]
    return "; ".join(filter(None, parts))


def _orders(limiter: dict[str, Any]) -> list[str]:
    found = []
    for verb, order in (("set to", limiter["override"]), ("paused", limiter["pause"])):
        if order:
            left = order["seconds_left"] and f"for {span(order['seconds_left'])}"
            why = order["reason"] and f"({order['reason']})"
            found.append(" ".join(filter(None, [verb, "; ".join(order["rules"]), left, why])))
    return found


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Leave out the columns that are empty."""
    columns = [
        [plain(str(cell)) or "-" for cell in column] for column in zip(header, *rows, strict=True)
    ]
    columns = [column for column in columns if set(column[1:]) != {"-"}]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
