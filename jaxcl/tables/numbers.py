"""Parse numbers as people write them. Where the decimal mark is in doubt, nothing is guessed.

Data frames and table files share this parser. Its argument `decimal` is one of:

- `"."` or `","`: the decimal mark is known;
- `None`: it is unknown, so `1,250` is in doubt unless another cell of the column settles it;
- `LIKELY_COMMA`: the same, but `1.250` beside `900` is in doubt too.
"""

import contextlib
import itertools
import re
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxcl.tables.faults import CellError

LARGEST_VALUE = 1e15  # Weighted sums of squares must fit float32.
GAPS = frozenset({"", "?", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A"})
BOOLEANS = {"true": True, "false": False}  # in any case
LIKELY_COMMA = "likely ,"  # for a file with semicolons, which go with decimal commas
CELLS_TO_JUDGE = 2000

THOUSANDS_MARK = {".": ",", ",": "."}  # for each decimal mark
WITH_THOUSANDS = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
SPACE_IN_THOUSANDS = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}(?!\d))")


def parse_number(cell: Any, mark: str) -> float | None:
    """Return a cell's value under one decimal mark: NaN for a gap, and None if it is no number."""
    text = SPACE_IN_THOUSANDS.sub("", str(cell).strip().replace("\N{MINUS SIGN}", "-"))
    if text in GAPS:
        return np.nan
    if not isinstance(cell, str):
        mark = "."  # Python spelled it.
    if WITH_THOUSANDS[mark].fullmatch(text):
        text = text.replace(THOUSANDS_MARK[mark], "")
    if THOUSANDS_MARK[mark] not in text and "_" not in text:  # Python would read 1_000.
        with contextlib.suppress(ValueError):
            return float(BOOLEANS.get(text.lower(), text.replace(mark, ".")))
    return None


def _possible_marks(cell: Any) -> list[str]:
    return [mark for mark in ".," if parse_number(cell, mark) is not None]


def is_number(cell: Any) -> bool:
    """Return whether a cell holds a number, with either decimal mark. A gap is no number."""
    return str(cell).strip() not in GAPS and bool(_possible_marks(cell))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """Return the mark of the first cells that can be read in only one way, if they all agree."""
    marked = (cell for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell))
    certain = (marks[0] for marks in map(_possible_marks, marked) if len(marks) == 1)
    found = set(itertools.islice(certain, CELLS_TO_JUDGE))
    return found.pop() if len(found) == 1 else None


def plain_numbers(cells: np.ndarray) -> np.ndarray | None:
    """Convert a column at pandas' speed. Return None unless each cell is as Python writes it."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if cells.dtype == object:
            cells = pd.to_numeric(np.where(pd.Index(cells, object).isin(GAPS), np.nan, cells))
        return cells if cells.dtype.kind in "biuf" else None
    return None


def parse_numbers(cells: np.ndarray, decimal: str | None = None) -> np.ndarray:
    """Return a column as numbers, with NaN for a gap, or raise a `CellError`."""
    plain = plain_numbers(cells)
    # pandas takes a point for the decimal mark. That is safe where it is, or where there is none.
    if plain is not None and (decimal in (".", None) or plain is cells or plain.dtype.kind != "f"):
        return plain
    codes, distinct = pd.factorize(cells)
    mark = decimal if decimal in THOUSANDS_MARK else decimal_mark(distinct)
    doubtful = "" if mark else ","
    if mark is None and decimal == LIKELY_COMMA:
        has_point = {"." in str(cell) for cell in distinct if is_number(cell)}
        doubtful = ",." if len(has_point) > 1 else ","

    numbers = [parse_number(cell, mark or ".") for cell in distinct]
    for code, cell in enumerate(distinct):
        if numbers[code] is None or any(each in str(cell) for each in doubtful):
            row = int(np.argmax(codes == code))
            if is_number(cell):
                raise CellError(f"the decimal mark of {cell!r}", "is in doubt", row, 0, ["decimal"])
            raise CellError(reprlib.repr(cell), "is not a number", row, remedies=["ignore"])
    return np.array([*numbers, np.nan])[codes]


def is_bad_value(X: Any, gaps_allowed: bool) -> Any:
    """Mark each value that is too large, or is a gap that may not be. X may be a JAX array."""
    return abs(X) > LARGEST_VALUE if gaps_allowed else ~(abs(X) <= LARGEST_VALUE)


def bad_values(X: np.ndarray, gaps_allowed: bool) -> list[CellError]:
    """Find in each column of X the first value that `is_bad_value`."""
    bad, faults = is_bad_value(X, gaps_allowed), []
    for column in np.flatnonzero(bad.any(0)).tolist():
        row = int(bad[:, column].argmax())
        value = X[row, column]
        words = ("the value", "is missing") if np.isnan(value) else (f"{value:g}", "is too large")
        faults.append(CellError(*words, row, column))
    return faults
