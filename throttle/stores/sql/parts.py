"""Reading the rows of accounts' timers and pages: as they are needed, or many at once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .transaction import Transaction, marks, to_json

TimerRow = tuple[int, int, str]  # (ends, number, data)

_OF_A_KIND = "SELECT ends, number, data FROM {parts} WHERE account = ? AND kind = ? AND "


class Parts:
    """Reads each row when it is asked for, which suits a database in this process."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def expect(self, account: bytes, kinds: Iterable[str], numbers: Collection[int]) -> None:
        """Note which kinds of rows an account has, and which timers may be asked for."""

    def catch_up(self) -> None:
        """Read what has raised `NotRead`."""

    def timers(self, account: bytes, kind: str, numbers: Sequence[int]) -> list[TimerRow]:
        """Return those of these timers that exist."""
        condition = f"number IN ({marks(numbers)})"
        return self._transaction.read(_OF_A_KIND + condition, (account, kind, *numbers))

    def timers_after(
        self, account: bytes, kind: str, after: Sequence[int], count: int
    ) -> list[TimerRow]:
        """Return about `count` timers that follow (ends, number), in that order."""
        condition = "ends IS NOT NULL AND (ends, number) > (?, ?) ORDER BY ends, number LIMIT ?"
        return self._transaction.read(_OF_A_KIND + condition, (account, kind, *after, count))

    def page(self, account: bytes, kind: str, number: int) -> str:
        """Return a page of a log."""
        ((_, _, data),) = self.timers(account, kind, [number])
        return data


class NotRead(Exception):
    """A row is needed that has yet to be read. Call `catch_up`, and do the work again."""


# The rows to read from each end of each kind, at each try. So a batch makes three reads at most.
_WIDTHS = (16, 256, 2**62)
_SLICE = (
    "(SELECT * FROM {parts} WHERE account = decode(wanted.account, 'hex') AND kind = wanted.kind"
)
_FETCH = f"""SELECT found.*
    FROM json_to_recordset(?::json) AS wanted(account text, kind text, numbers json, width bigint),
    LATERAL ({_SLICE} AND ends IS NOT NULL ORDER BY ends, number LIMIT width)
    UNION {_SLICE} ORDER BY number LIMIT width)
    UNION {_SLICE} ORDER BY number DESC LIMIT width)
    UNION {_SLICE} AND number = ANY(ARRAY(SELECT json_array_elements_text(numbers)::bigint))))
    AS found"""


class PartsInBulk(Parts):
    """Reads for all the accounts that need more at once, where each read is a round trip."""

    def __init__(self, transaction: Transaction) -> None:
        super().__init__(transaction)
        self._expected: dict[bytes, tuple[list[str], Collection[int]]] = {}
        self._widths: dict[bytes, int] = {}
        self._rows: dict[tuple[bytes, str], dict[int, Any]] = {}
        self._lacking: set[bytes] = set()
        self._tries = 0

    def expect(self, account: bytes, kinds: Iterable[str], numbers: Collection[int]) -> None:
        _, known = self._expected.get(account, ((), ()))
        self._expected[account] = (list(kinds), {*known, *numbers})

    def catch_up(self) -> None:
        width, self._tries = _WIDTHS[min(self._tries, len(_WIDTHS) - 1)], self._tries + 1
        accounts = self._lacking if self._widths else set(self._expected)
        wanted = [
            {"account": account.hex(), "kind": kind, "numbers": [*numbers], "width": width}
            for account in accounts
            for kinds, numbers in [self._expected[account]]
            for kind in kinds
        ]
        for account, kind, number, ends, data in self._transaction.read(_FETCH, [to_json(wanted)]):
            self._rows.setdefault((account, kind), {})[number] = (ends, number, data)
        self._widths |= dict.fromkeys(accounts, width)
        self._lacking = set()

    def timers(self, account: bytes, kind: str, numbers: Sequence[int]) -> list[TimerRow]:
        rows = self._rows.get((account, kind), {})
        kinds, expected = self._expected[account]
        if account not in self._widths or not {*numbers} <= {*rows, *expected}:
            self._expected[account] = kinds, {*expected, *numbers}
            self._need_more(account)
        return [rows[number] for number in numbers if number in rows]

    def timers_after(
        self, account: bytes, kind: str, after: Sequence[int], count: int
    ) -> list[TimerRow]:
        first = sorted(self._rows.get((account, kind), {}).values())[: self._widths.get(account, 0)]
        if not (rows := [row for row in first if row[:2] > tuple(after)]):
            self._need_more(account)
        return rows

    def _need_more(self, account: bytes) -> None:
        if self._widths.get(account) != _WIDTHS[-1]:
            self._lacking.add(account)
            raise NotRead
