"""Numbers as people write them. Where the decimal mark is in doubt, nothing is guessed."""

import contextlib
import itertools
import re

import numpy as np

CELLS_TO_INFER = 2000
WORDS = {"true": 1.0, "false": 0.0, "": np.nan}
# For each decimal mark: a number with thousands separators.
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
SPACE_IN_THOUSANDS = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}(?!\d))")
OTHER = {".": ",", ",": "."}


class NotANumberError(ValueError):
    """A cell that cannot be read."""

    def __init__(self, message: str, row: int, *, ignorable: bool) -> None:
        super().__init__(message)
        self.row, self.ignorable = row, ignorable


def _parse(text: str, mark: str) -> float:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    text = SPACE_IN_THOUSANDS.sub("", text)
    if text.casefold() in WORDS:
        return WORDS[text.casefold()]
    if GROUPED[mark].fullmatch(text):
        text = text.replace(OTHER[mark], "")
    if OTHER[mark] in text or "_" in text:
        raise ValueError(text)
    return float(text.replace(mark, "."))


def _reading(text: str, mark: str) -> float | None:
    with contextlib.suppress(ValueError):
        return _parse(text, mark)
    return None


class NumberReader:
    """Reads one table's columns, all with one decimal mark."""

    def __init__(self, mark: str | None) -> None:
        if mark not in (None, *OTHER):
            raise ValueError(f"--decimal must be . or , not {mark!r}")
        self.mark = mark

    def infer(self, columns: list[np.ndarray]) -> None:
        """Take the mark from the first cells with one, if those with a single reading agree."""
        cells = (
            cell
            for column in columns
            if self.mark is None and column.dtype.kind in "OU"
            for cell in column
        )
        marked = itertools.islice(
            (c for c in cells if isinstance(c, str) and ("," in c or "." in c)), CELLS_TO_INFER
        )
        possible = [[mark for mark in OTHER if _reading(cell, mark) is not None] for cell in marked]
        only = {marks[0] for marks in possible if len(marks) == 1}
        if len(only) == 1:
            self.mark = only.pop()

    def read(self, values: np.ndarray) -> np.ndarray:
        """A column as floats, with NaN for an empty cell."""
        if values.dtype.kind in "biuf":
            return values
        if values.dtype.kind in "OU" and self.mark != ",":
            with contextlib.suppress(ValueError, TypeError):
                if "_" not in "".join(values):  # Python would read 1_000.
                    return values.astype(float)
        return np.array(
            [self._cell("" if cell is None else str(cell), row) for row, cell in enumerate(values)]
        )

    def _cell(self, cell: str, row: int) -> float:
        mark = self.mark or "."
        value = _reading(cell, mark)
        other = _reading(cell, OTHER[mark]) if "," in cell or "." in cell else None
        if other is not None and (value is None or (self.mark is None and "," in cell)):
            message = (
                f"the decimal mark of {cell!r} is in doubt. Say which with --decimal . "
                "or --decimal ,"
            )
            raise NotANumberError(message, row, ignorable=False)
        if value is None:
            raise NotANumberError(f"{cell!r} is not a number", row, ignorable=True)
        return value
