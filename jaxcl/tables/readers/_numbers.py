"""Numbers as people write them. Where the decimal mark is in doubt, nothing is guessed."""

import contextlib
import itertools
import re
import reprlib
from decimal import Decimal
from typing import Any

import numpy as np

from jaxcl.tables.categories import GAPS

CELLS_TO_INFER = 2000
WORDS = {"true": 1.0, "false": 0.0}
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
    if text in GAPS:
        return np.nan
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


def is_number(cell: Any) -> bool:
    """Whether a cell holds one, with either mark."""
    readings = (_reading(str(cell), mark) for mark in OTHER)
    return any(each is not None and each == each for each in readings)


class NumberReader:
    """Reads one table's columns, all with one decimal mark."""

    def __init__(self, mark: str | None, delimiter: str | None) -> None:
        if mark not in (None, *OTHER):
            raise ValueError(f"--decimal must be . or , not {mark!r}")
        self.mark, self._delimiter = mark, delimiter

    def infer(self, columns: list[np.ndarray]) -> None:
        """Take the mark from the first cells with a single reading, if they agree."""
        texts = (own for own in columns if self.mark is None and own.dtype.kind in "OU")
        marked = (c for own in texts for c in own if isinstance(c, str) and ("," in c or "." in c))
        possible = ([mark for mark in OTHER if _reading(c, mark) is not None] for c in marked)
        sure = (marks[0] for marks in possible if len(marks) == 1)
        if len(only := set(itertools.islice(sure, CELLS_TO_INFER))) == 1:
            self.mark = only.pop()

    def read(self, values: np.ndarray) -> np.ndarray:
        """A column as floats, with NaN for a gap."""
        if values.dtype.kind in "biuf":
            return values
        doubtful = self._doubtful(values)
        if values.dtype.kind in "OU" and self.mark != "," and "." not in doubtful:
            with contextlib.suppress(ValueError, TypeError):
                if "_" not in "".join(values):  # Python would read 1_000.
                    return values.astype(float)
        return np.array([self._cell(cell, row, doubtful) for row, cell in enumerate(values)])

    def _doubtful(self, values: np.ndarray) -> str:
        """The marks that may stand between thousands, where no cell has said which does."""
        if self.mark is not None:
            return ""
        # Semicolons go with decimal commas, so there 1.250 beside 900 may well be 1250.
        mixed = (
            self._delimiter == ";" and len({"." in x for x in values if x.strip() not in GAPS}) > 1
        )
        return ",." if mixed else ","

    def _cell(self, cell: Any, row: int, doubtful: str) -> float:
        if isinstance(cell, float | Decimal):
            return float(cell)
        cell, mark = "" if cell is None else str(cell), self.mark or "."
        value = _reading(cell, mark)
        other = _reading(cell, OTHER[mark]) if "," in cell or "." in cell else None
        if other is not None and (value is None or any(each in cell for each in doubtful)):
            message = (
                f"the decimal mark of {cell!r} is in doubt. Say which with --decimal . "
                "or --decimal ,"
            )
            raise NotANumberError(message, row, ignorable=False)
        if value is None:
            raise NotANumberError(f"{reprlib.repr(cell)} is not a number", row, ignorable=True)
        return value
