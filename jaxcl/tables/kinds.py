"""Judge what a column holds: numbers, categories, or something that cannot be learned as it is."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.limits import LIMITS
from jaxcl.features.encoding import Encoding
from jaxcl.tables.faults import CellError
from jaxcl.tables.numbers import GAPS, is_number, plain_numbers
from jaxcl.tables.schema import Schema

ROWS_TO_JUDGE = 20  # In fewer rows, any column may happen to differ in every row.
MOST_NUMBERS = 20  # different numbers in a column that is taken for categories unasked
MOST_CATEGORIES = LIMITS["a column's categories"]
NEARLY_ALL = 0.9  # Text that differs in more of the rows than this is taken for ids.
WORDY, VERY_WORDY = 4, 8  # the mean number of words in a cell of free text
NAMES_SHOWN = 20

MONTH = r"((jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|[teo]+m?ber)?)"
DAY, YEAR = r"(\d\d?(\.|st|nd|rd|th)?)", r"((19|20)\d\d)"
DATE_FORMS = [
    r"\d{4}(?P<a>[-/.])\d\d?(?P=a)\d\d?(\b|T)",  # 2024-01-31
    r"\d\d?(?P<b>[-/.])(\d\d?|[a-z]{3})(?P=b)\d\d(\d\d)?\b",  # 31/01/2024, 31-Jan-24
    rf"\d\d?:\d\d\b|{YEAR}(\d{{4}}T\d\d|年\d\d?月)",  # 9:30, 20240131T0930, 2024年1月
    rf"([a-z]{{3,9}}\.? {DAY},|{MONTH}\.? {DAY}) \d{{4}}",  # January 31, 2024
    rf"{DAY} [^\W\d]{{3,9}} \d{{4}}",  # 31 January 2024
    rf"{YEAR}([-/M](0[1-9]|1[0-2])|[- ]?(Q[1-4]|W[0-5]\d|{MONTH}))$",  # 2024-01, 2024Q1
    rf"((0?[1-9]|1[0-2])/|Q[1-4][-/ ]?){YEAR}$",  # 01/2024, Q1 2024
    rf"(\d\d?{MONTH}|{MONTH}[- ])(19|20)?\d\d($|:)",  # 05JAN2024, Jan-24
]
DATE = re.compile(rf"(?i)((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?({'|'.join(DATE_FORMS)})")
QUANTITY = re.compile(r"[-+(]?([A-Z]{3} |[^\w\s] ?)?[-+]?\d[\d.,' ]*[^\d-]{0,12}")  # $5, 12 kg


def infer_kind(cells: np.ndarray, gaps_allowed: bool) -> str:
    """Return "numbers" or "categories", or raise a `CellError` if the column holds neither.

    Most of the rows decide. One slip among numbers is thus reported as a slip, and does not turn
    the column into categories. A column of only `NA` holds gaps, if those are allowed.
    """
    if not gaps_allowed and len(cells) and all(type(x) is str and x.strip() in GAPS for x in cells):
        return "categories"
    if plain_numbers(cells) is not None:
        return "numbers"
    codes, distinct = pd.factorize(cells)
    pairs = zip(distinct, np.bincount(codes + 1)[1:].tolist(), strict=True)
    counts = {cell: count for cell, count in pairs if str(cell).strip() not in GAPS}
    rows = sum(counts.values())

    def mostly(holds: Callable[[str], Any]) -> bool:
        return 2 * sum(count for cell, count in counts.items() if holds(str(cell).strip())) >= rows

    numbers = sum(map(is_number, counts))
    if numbers == len(counts) or mostly(lambda text: is_number(text) and not text.isalpha()):
        return "numbers"
    remedies = ["ignore", "categorical"] if len(counts) <= MOST_CATEGORIES else ["ignore"]
    if mostly(DATE.match) or any(isinstance(cell, timedelta) for cell in counts):
        raise CellError("it", "holds dates or times", remedies=remedies)
    if len(counts) > MOST_NUMBERS and mostly(QUANTITY.fullmatch):
        raise CellError("it", "holds numbers with units or signs", remedies=remedies)
    words = sum(count * len(str(cell).split()) for cell, count in counts.items()) / rows
    variety = len(counts) / rows if rows >= ROWS_TO_JUDGE else 0
    if words >= WORDY and (variety > 0.5 or (words >= VERY_WORDY and len(counts) == rows)):
        raise CellError("it", "holds free text", remedies=["ignore", "text"])
    if numbers > MOST_NUMBERS:
        return "numbers"
    if variety > NEARLY_ALL:
        raise CellError("its text", "differs in nearly every row", remedies=remedies)
    return "categories"


def describe_kinds(schema: Schema, encoding: Encoding) -> str:
    """Say how a model read each column, or return "" if all are numbers without gaps."""
    text, categories = schema.text_columns, encoding.categories
    if not (text or categories or encoding.flags):
        return ""
    numbers = set(range(schema.count)).difference(categories, text, encoding.blank)
    kinds = {
        "numbers": [schema.describe(column) for column in sorted(numbers)],
        "categories": [
            f"{schema.describe(at)} ({len(categories[at])})" for at in sorted(categories)
        ],
        "text": [schema.describe(column) for column in text],
        "with gaps": [schema.describe(column) for column in sorted(encoding.flags)],
    }
    parts = []
    for kind, names in kinds.items():
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        if names:
            parts.append(f"{kind}: {', '.join(names[:NAMES_SHOWN])}{more}")
    return f"Columns: {'; '.join(parts)}."
