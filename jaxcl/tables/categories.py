"""What a column of text holds: numbers, categories, or something that is neither."""

import contextlib
import hashlib
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import pandas as pd

GAPS = frozenset({"", "?", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A"})
ANSWERS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}  # in any case
ROWS_TO_JUDGE = 20  # In fewer, any column may differ in every row.
MOST_NUMBERS = 20  # different ones, in a column that is taken for categories unasked
NEARLY_ALL, WORDY, VERY_WORDY = 0.9, 4, 8  # a share of the rows; words in a cell
WHOLE = re.compile(r"(-?\d+)\.0+")  # Beside a gap, whole numbers are often saved so.
DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d\d?\b|\d{4}-\d\d-\d\dT|\d\d?([-/.])(\d\d?|[A-Za-z]{3})\2\d\d(\d\d)?\b"
    r"|\d\d?:\d\d\b|[A-Za-z]{3,9}\.? \d\d?, \d{4}|\d\d? [A-Za-z]{3,9} \d{4}"
)
QUANTITY = re.compile(r"[-+(]?([A-Z]{3} |[^\w\s] ?)?[-+]?\d[\d.,' ]*[^\d-]{0,12}")

Kind = Literal["numbers", "categories", "dates", "quantities", "ids", "free text"]
UNUSABLE = {
    "dates": "it holds dates or times",
    "quantities": "it holds numbers with units or signs",
    "ids": "its text differs in nearly every row",
    "free text": "it holds free text",
}


def spelled(value: Any) -> str | None:
    """A category as it is remembered, or None for a gap."""
    if value is None:
        return None
    text = unicodedata.normalize("NFC", str(value).strip())
    whole = WHOLE.fullmatch(text)
    return None if text in GAPS else whole[1] if whole else ANSWERS.get(text.lower(), text)


def code(category: str) -> float:
    """48 bits of a hash, which stand for a category in rows."""
    digest = hashlib.blake2b(category.encode(errors="surrogatepass"), digest_size=6).digest()
    return float(int.from_bytes(digest))


def number(value: Any) -> float | None:
    """A cell's value, which is NaN for a gap and None for anything else."""
    if isinstance(value, str):
        text = value.strip()
        value = np.nan if text in GAPS else {"true": 1, "false": 0}.get(text.lower(), text)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return None if "_" in str(value) else float(value)
    return None


def _is_number(value: Any) -> bool:
    return number(value) is not None


def kind_of(values: np.ndarray, is_number: Callable[[Any], bool] = _is_number) -> Kind:
    """Judge a column by most of its rows, so that one slip among numbers is found as such."""
    if values.dtype != object:
        return "numbers"
    codes, distinct = pd.factorize(values)
    counts = np.bincount(codes + 1)[1:]
    rows_of = {x: int(n) for x, n in zip(distinct, counts, strict=True) if spelled(x) is not None}
    rows = sum(rows_of.values())

    def mostly(holds: Callable[[str], Any]) -> bool:
        return 2 * sum(count for x, count in rows_of.items() if holds(str(x).strip())) >= rows

    numbers = sum(map(is_number, rows_of))
    if numbers == len(rows_of) or mostly(lambda x: is_number(x) and not x.isalpha()):
        return "numbers"
    if mostly(DATE.match) or any(isinstance(x, timedelta) for x in rows_of):
        return "dates"
    if len(rows_of) > MOST_NUMBERS and mostly(QUANTITY.fullmatch):
        return "quantities"
    words = sum(count * len(str(x).split()) for x, count in rows_of.items()) / rows
    varied = len(rows_of) / rows if rows >= ROWS_TO_JUDGE else 0
    if words >= WORDY and (varied > 0.5 or (words >= VERY_WORDY and len(rows_of) == rows)):
        return "free text"
    if numbers > MOST_NUMBERS:
        return "numbers"
    return "ids" if varied > NEARLY_ALL else "categories"


def seem_numbers(names: Iterable[str]) -> bool:
    """Whether too many of a column's categories are numbers, with either decimal mark."""
    return sum(_is_number(name.replace(",", ".")) for name in names) > MOST_NUMBERS


def as_numbers(values: np.ndarray) -> np.ndarray:
    """With NaN for a gap. It is always the same NaN, since rows are hashed by their bits."""
    if values.dtype == object:
        rows, distinct = pd.factorize(values)
        numbers = [*map(number, distinct), np.nan]
        if None in numbers:
            row = int(np.argmax(rows == numbers.index(None)))
            raise ValueError(f"{reprlib.repr(values[row])} in row {row} is not a number")
        values = np.array(numbers)[rows]
    return np.where(np.isnan(values), np.nan, values)


def as_codes(values: np.ndarray) -> tuple[np.ndarray, dict[float, str]]:
    """Each row's code, or NaN for a gap; and the category that each code stands for."""
    rows, distinct = pd.factorize(values)
    names = [*map(spelled, distinct.tolist()), None]
    codes = [np.nan if name is None else code(name) for name in names]
    return np.array(codes)[rows], {x: name for x, name in zip(codes, names, strict=True) if name}
