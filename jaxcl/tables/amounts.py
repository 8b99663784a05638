"""Tell a label column of amounts, such as prices, from one of classes.

A file's labels are text, so a classifier would otherwise make a class of every price.
"""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing
from jaxcl._host.notices import NumericLabelsWarning, warn
from jaxcl.tables.kinds import MOST_NUMBERS, QUANTITY
from jaxcl.tables.numbers import is_number

FEWEST_JUDGED = 5  # Fewer amounts than this may well be classes, even with a row each.
FRACTION = re.compile(r"\d[.,]\d*[1-9]")
ADVICE = "To predict a number, learn a new model with --quantiles 0.1,0.5,0.9."


def check_are_classes(labels: np.ndarray, classes: Collection[Id], column: str) -> None:
    """Refuse many different amounts as labels, and warn of whole numbers that seldom repeat.

    A few amounts that repeat are classes, as ratings from 0.5 to 5 are. Whole numbers may be ids.

    Args:
        labels: Each row's label, in one chunk of a table.
        classes: The model's classes. If many are amounts already, that is taken to be meant.
        column: The name of the labels' column.
    """
    known = set(classes)
    new = [label for label in pd.unique(labels).tolist() if label not in known]
    if amounts := list(filter(_is_amount, new)):
        before = sum(map(_is_amount, known))
        seldom_repeat = len(amounts) >= FEWEST_JUDGED and 2 * len(amounts) > len(labels)
        if before <= MOST_NUMBERS and (seldom_repeat or before + len(amounts) > MOST_NUMBERS):
            raise ValueError(
                f"column {column!r} holds amounts, not classes: {listing(amounts, 3)}. {ADVICE} "
                f"If each is really a class, give --categorical {column!r}."
            )
    elif sum(map(is_number, new)) > max(MOST_NUMBERS, len(labels) / 2):
        message = f"nearly every number in column {column!r} is a class of its own. {ADVICE}"
        warn(NumericLabelsWarning(message))


def _is_amount(label: Id) -> bool:
    """Return whether a label is a number with a fraction or a currency: 1.5, 1,5 kg or $15."""
    text = str(label)
    digits = re.sub(r"^\D+|\D+$", "", text)
    if not is_number(digits) or not (is_number(text) or QUANTITY.fullmatch(text)):
        return False
    return bool(FRACTION.search(digits)) or "Sc" in map(unicodedata.category, text)
