"""Name the category that a cell holds. Its *spellings*, such as `1` and `1.0`, share a name."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd

from jaxcl.features.encoding import category_code

ANSWERS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}  # in any case
WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")  # In a column with gaps, 7 is often saved as 7.0.
FRACTION = re.compile(r"-?\d{1,7}\.\d+(e-\d+)?")
MOST_ZEROS = 6  # after a whole number's point, as C's printf writes them
WIDEST = 32  # characters that a column of fixed width usually has at most


def category_name(spelling: str, known: Container[str] = ()) -> str | None:
    """Return the name under which a category is remembered, or None for an empty cell.

    A name that is `known` to a model stays as it is.
    """
    text = unicodedata.normalize("NFC", spelling.strip())
    if not text or text in known:
        return text or None
    if whole := WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    if FRACTION.fullmatch(text) and text == repr(float(np.float32(text))):
        return repr(float(str(np.float32(text))))  # Python spells float32's 1.8 as 1.79999995...
    return ANSWERS.get(text.lower(), text)


def code_categories(
    cells: Any, known: Container[str]
) -> tuple[np.ndarray, dict[float, str], np.ndarray | None]:
    """Turn a column of categories into numbers.

    Returns:
        Each row's code, or NaN for a gap; each code's name; and each row's spelling if that is
        unusual, or else "". In place of the last comes None if all spellings are usual.
    """
    rows, distinct = pd.factorize(cells)
    spellings = list(map(str, distinct.tolist()))
    names = [category_name(each, known) for each in spellings]
    codes = [np.nan if name is None else category_code(name) for name in names]
    meanings = {code: name for code, name in zip(codes, names, strict=True) if name}
    unusual = [
        own if name and own != name and own not in usual_spellings(name) else ""
        for name, own in zip(names, spellings, strict=True)
    ]
    # A missing cell's position is -1.
    by_row = np.array([*unusual, ""], object)[rows] if any(unusual) else None
    return np.array([*codes, np.nan])[rows], meanings, by_row


@functools.lru_cache(1024)
def usual_spellings(name: str) -> frozenset[str]:
    """Return the spellings of a category that an exported file knows even if no row had them."""
    forms = [name, unicodedata.normalize("NFD", name)]
    forms += [f"{name}.{'0' * zeros}" for zeros in range(1, MOST_ZEROS + 1)]
    if FRACTION.fullmatch(name):
        forms.append(repr(float(np.float32(name))))
    for word in [word for word, answer in ANSWERS.items() if answer == name]:
        forms += map("".join, itertools.product(*zip(word, word.upper(), strict=True)))
    forms = [each for each in forms if category_name(each, [name]) == name]
    spaced = map("".join, itertools.product(("", " "), forms, ("", " ")))
    padded = (pad(width) for pad in (name.ljust, name.rjust) for width in range(WIDEST + 1))
    return frozenset([*spaced, *padded])
