"""Read the columns of a table file that are not inputs: labels, ids, weights and outcomes.

A file's ids are text, while a model from Python may have numbers or booleans. Ids are converted
only where the spelling leaves no doubt. Otherwise they are kept as typed.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from jaxcl._host.ids import Id, listing
from jaxcl._host.terminal import say
from jaxcl.tables.faults import CellError
from jaxcl.tables.numbers import BOOLEANS, bad_values, parse_numbers
from jaxcl.tables.readers import Chunk

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]\d\d?)?")  # as a spreadsheet may have written it


def like(value: Id, known: Iterable[Id]) -> Id:
    """Convert an id to the type of the `known` ids, if it is spelled as Python would spell that."""
    example = next((each for each in known if each is not None), None)
    if value is None or example is None:
        return value
    if isinstance(example, str):
        if isinstance(value, bool) and example.casefold() in BOOLEANS:
            case = next(each for each in (str.lower, str.upper, str) if each(example) == example)
            return case(str(value))
        return str(value)
    if isinstance(value, str) and isinstance(example, bool):
        return BOOLEANS.get(value.casefold(), value)
    if isinstance(value, str) and NUMBER.fullmatch(value) and "," not in value:
        number = int(value) if value.lstrip("+-").isdecimal() else float(value)
        return number if str(number) == value else value
    return value


def ids(chunk: Chunk, column: int, known: Iterable[Id]) -> np.ndarray:
    """Read a column of labels or ids, in the type of the `known` ones. It may have no gaps."""
    examples = [each for each in known if each is not None][:1]
    return chunk.text(column, lambda value: like(value, examples), required=True)


def owners(chunk: Chunk, column: int | None, name: str | None, known: Iterable[Id]) -> Any:
    """Read each row's task or user from a column. Without a column, return `name` for all rows."""
    return like(name, known) if column is None else ids(chunk, column, known)


def numbers(
    chunk: Chunk, columns: Sequence[int], *, gaps_allowed: bool, faults: Iterable[CellError] = ()
) -> np.ndarray:
    """Read columns that must hold numbers. One error names all that do not, and any `faults`."""
    values, faults = np.zeros((len(chunk), len(columns))), list(faults)
    for at, column in enumerate(columns):
        try:
            values[:, at] = parse_numbers(chunk.cells(column), chunk.table.decimal)
        except CellError as fault:
            remedies = [
                x for x in fault.remedies if x != "ignore" or column not in chunk.table.roles
            ]
            faults.append(replace(fault, column=column, remedies=remedies))
    faults += [replace(x, column=columns[x.column]) for x in bad_values(values, gaps_allowed)]
    if faults:
        raise chunk.error(*faults)
    return values


def weights(chunk: Chunk, column: int) -> np.ndarray:
    """Read a column of weights, which are numbers that are not negative."""
    values = numbers(chunk, [column], gaps_allowed=False)[:, 0]
    if (negative := values < 0).any():
        raise chunk.error(
            CellError("a weight", "cannot be negative", int(negative.argmax()), column)
        )
    return values


def looks_of(name: Id) -> Any:
    """Return what is left of an id without case, a final full stop, or the spelling of numbers."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".")
    return Decimal(text.replace(",", ".")) if NUMBER.fullmatch(text) else text


def warn_of_lookalikes(what: str, before: Iterable[Id], after: Iterable[Id]) -> None:
    """Warn if a new id differs from another only as a slip of typing would."""
    alike, old = defaultdict(list), set(before)
    for name in after:
        if isinstance(name, str):
            alike[looks_of(name)].append(name)
    if twins := [names for names in alike.values() if len(names) > 1 and not old.issuperset(names)]:
        say(f"warning: {what} that look alike are kept apart: {listing(twins)}")
