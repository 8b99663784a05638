"""Parse dates and times as people write them. If day and month are in doubt, nothing is guessed."""

import re
from typing import Any

import numpy as np
import pandas as pd

from jaxcl.tables.faults import CellError
from jaxcl.tables.numbers import plain_numbers

# Beside ISO 8601, a column may have any of these days and clocks. A space stands for any of "-/.,".
DAYS = ["%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m", "%m %Y", "%d%b%Y"]
DAYS += ["%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%b %y", "%d %B %Y", "%B %d %Y", "%B %Y"]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
QUARTER = re.compile(r"-?Q([1-4])$")
# These are dates, and no numbers: 20240131, 31012024 and 01.2024.
DATE_DIGITS = re.compile(r"(19|20)\d\d[01]\d[0-3]\d|(\d{3,4}|\d\d?\.)(19|20)\d\d")


def parse_times(cells: np.ndarray, form: str | None = None) -> np.ndarray:
    """Return a column as numbers if it holds numbers, and otherwise as `datetime64`, in UTC.

    Args:
        cells: Numbers, dates, or text.
        form: The dates' format, as for `strptime`. By default it is the only usual one that fits.

    Raises:
        CellError: If a cell is empty or is no time, or if the column can be read in two ways.

    Example:
        >>> print(parse_times(np.array(["31/01/2024", "1/2/2024"], object)).astype("M8[D]"))
        ['2024-01-31' '2024-02-01']
    """
    if (gaps := pd.isna(cells)).any():
        raise CellError("the time", "is missing", int(gaps.argmax()))
    are_dates = form or all(DATE_DIGITS.fullmatch(str(cell)) for cell in cells)
    numbers = None if are_dates else plain_numbers(cells)
    if cells.dtype.kind == "M" or (numbers is not None and np.isfinite(numbers).all()):
        return cells if numbers is None else numbers

    codes, distinct = pd.factorize(cells)
    readings = _readings([*map(str, distinct)], form)
    best = min(readings, key=lambda reading: reading.isna().sum())
    faults = [(best.isna(), "is not a date")]
    faults += [(x != best, "has its day and month in doubt") for x in readings if not x.hasnans]
    for found, complaint in faults:
        if found.any():
            row = int(found[codes].argmax())
            raise CellError(repr(str(cells[row])), complaint, row, remedies=["time-format"])
    return best.tz_localize(None).to_numpy()[codes]


def _readings(texts: list[str], form: str | None) -> list[Any]:
    """Read some texts in each format that may be theirs, with NaT where one does not fit."""

    def read(some: list[str], form: str) -> Any:
        return pd.to_datetime(some, format=form, errors="coerce", utc=True)

    texts = [QUARTER.sub(lambda found: f"-{3 * int(found[1]) - 2:02}", text) for text in texts]
    first = read(texts, form or "ISO8601")
    if form or not first.hasnans:
        return [first]
    texts = [re.sub(r"[-/.,\s]+", " ", text) for text in texts]
    forms = (day + clock for day in DAYS for clock in CLOCKS)
    return [first, *(read(texts, each) for each in forms if not read(texts[:1], each).hasnans)]
