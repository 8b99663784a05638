"""A table's columns as a model's inputs: which they are, votes, and ids."""

import contextlib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing
from jaxcl._host.terminal import say
from jaxcl.tables.readers import Chunk, Fault, Table, is_number

BOOLEANS = {"true": True, "false": False}
ROWS_TO_SUSPECT = 20  # A column that names no class in this many rows holds no votes.
NUMBER = r"[-+]?\d+([.,]\d+)?(e[-+]\d\d?)?"  # as a spreadsheet may have written it


def known(model: Any, attribute: str) -> list[Any]:
    """A fitted attribute, or nothing for a new model."""
    return list(getattr(model, attribute, ()))


def known_classes(model: Any) -> list[Id]:
    """The model's labels, as Python values."""
    return model.classes_.tolist() if hasattr(model, "classes_") else []


def like(value: Id, known: Iterable[Id]) -> Id:
    """An id in the kind that a model already uses, if it is spelled just as that kind would be."""
    example = next((each for each in known if each is not None), None)
    if value is None or example is None:
        return value
    if isinstance(example, bool):
        return BOOLEANS.get(value.casefold(), value) if isinstance(value, str) else value
    if isinstance(example, str):
        if isinstance(value, bool) and example.casefold() in BOOLEANS:
            spelling = next(x for x in (str.lower, str.upper, str) if x(example) == example)
            return spelling(str(value))
        return str(value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed = json.loads(value)
            if isinstance(parsed, int | float) and str(parsed) == value:
                return parsed
    return value


def ids(chunk: Chunk, column: int, kind: Iterable[Id]) -> np.ndarray:
    """A column that may have no gaps, in the kind of some known ids."""
    values = _converted(chunk.text(column), kind)
    if (gaps := pd.isna(values)).any():
        raise chunk.error(Fault(int(gaps.argmax()), column, "the value is missing"))
    return values


def owners(chunk: Chunk, column: int | None, name: str | None, kind: Iterable[Id]) -> Any:
    """The ids in a column or, if there is none, one name for all rows."""
    return like(name, kind) if column is None else ids(chunk, column, kind)


def weights(chunk: Chunk, column: int) -> np.ndarray:
    """A column of numbers that are not negative."""
    values = chunk.numbers([column])[:, 0]
    if (values < 0).any():
        raise chunk.error(Fault(int((values < 0).argmax()), column, "a weight cannot be negative"))
    return values


def _converted(values: np.ndarray, kind: Iterable[Id]) -> np.ndarray:
    codes, distinct = pd.factorize(values)
    example = [each for each in kind if each is not None][:1]
    return np.array([*(like(value, example) for value in distinct.tolist()), None], object)[codes]


def looks_of(name: Id) -> Any:
    """What is left of an id once case, accents' encoding and the spelling of numbers are gone."""
    text = unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".")
    return Decimal(text.replace(",", ".")) if re.fullmatch(NUMBER, text) else text


def warn_of_lookalikes(kind: str, before: Iterable[Id], after: Iterable[Id]) -> None:
    """Ids are kept as typed, so say when a new one differs from another only as a slip would."""
    alike, old = defaultdict(list), set(before)
    for name in after:
        if isinstance(name, str):
            alike[looks_of(name)].append(name)
    twins = [names for names in alike.values() if len(names) > 1 and not old.issuperset(names)]
    if twins:
        say(f"warning: {kind} that look alike are kept apart: {listing(twins)}")


class Inputs:
    """The columns that feed a model: all that have no other role, or those that it learned."""

    def __init__(
        self, table: Table, model: Any, roles: Iterable[int | None], *, extra_allowed: bool = False
    ) -> None:
        self.table = table
        self.columns = spare = table.others(set(roles))
        self.names: list[str] | None = known(model, "feature_names_in_") or None
        if self.names:
            self.columns = table.find_all(self.names)
            _check_lists(table, set(self.columns))
            spare = [] if extra_allowed else sorted(set(spare) - set(self.columns))
            if spare:
                names = listing(table.columns[column] for column in spare)
                raise ValueError(
                    f"{table.name}: the model has no column {names}. "
                    "Leave it out with --ignore COLUMN."
                )
        elif not hasattr(model, "n_features_in_"):
            self.names = [table.columns[column] for column in self.columns]
        elif table.delimiter or table.ids_are_text:
            _check_header(
                table, [table.header[at] for at in spare if at < len(table.header)], model
            )
        if not self.columns:
            raise ValueError(f"{table.name} has no columns but {listing(table.columns)}")
        self._faults = [
            Fault(None, column, "it has no name, so is probably an index", ignorable=True)
            for column in sorted(table.unnamed.intersection(spare))
        ]

    def _framed(self, values: np.ndarray) -> Any:
        if not self.names:
            return values
        return pd.DataFrame(values, columns=self.names, dtype=values.dtype, copy=False)

    def votes(self, chunk: Chunk, classes: list[Id]) -> Any:
        """Labels (rows, experts), with None where a cell is empty."""
        votes = np.column_stack([_respelled(chunk.text(at), classes) for at in self.columns])
        labels, faults = set(classes), list(self._faults)
        for column, own in zip(self.columns, votes.T, strict=True):
            given = own[~pd.isna(own)]
            if len(given) and labels.isdisjoint(given) and column not in chunk.table.unnamed:
                row, looks = int(pd.isna(own).argmin()), looks_of(given[0])
                twins = [
                    each
                    for each in classes
                    if isinstance(looks, Decimal) and looks_of(each) == looks
                ]
                if twins:
                    what = f"the vote {given[0]!r} is not spelled like the label {twins[0]!r}"
                    faults.append(Fault(row, column, what))
                elif len(given) >= ROWS_TO_SUSPECT and len(set(given)) > len(labels) > 1:
                    faults.append(Fault(row, column, "no value in this column is a label", True))
        if faults:
            raise chunk.error(*faults)
        return self._framed(votes)


def _respelled(votes: np.ndarray, classes: list[Id]) -> np.ndarray:
    """Beside a gap whole numbers are written as `1.0`. They get the spelling of the labels."""
    labels, (codes, distinct) = set(classes), pd.factorize(votes)
    spellings = {each.removesuffix(".0"): each for each in classes if isinstance(each, str)}
    decimals = any(each.endswith(".0") for each in spellings.values())

    def respelled(vote: Id) -> Id:
        whole = vote not in labels and re.fullmatch(r"(-?\d+)([.,]0+)?", str(vote))
        if not whole:
            return vote
        return spellings.get(whole[1], vote if decimals else whole[1])

    return _converted(np.array([*map(respelled, distinct.tolist()), None], object), classes)[codes]


def _check_lists(table: Table, used: set[int]) -> None:
    """The start of a longer embedding means nothing."""
    for source, places in table.places.items():
        given = set(places) - table.ignored
        if 0 < len(given & used) < len(given):
            raise ValueError(
                f"{table.name}: column {table.columns[source]!r} holds lists of {len(given)} "
                f"numbers, but the model learned from {len(given & used)}"
            )


def check_label_is_a_name(table: Table, label: str) -> None:
    """A column's number may well stand in some row of data, which then looks like the header."""
    numbers = [int(name) for name in map(str.strip, table.header) if name.isdecimal()]
    if label.isdecimal() and len(numbers) > 2 and (np.diff(numbers) <= 0).any():
        raise ValueError(
            f"{table.name} seems to have no header: the row that holds {label!r} is "
            f"{listing(table.header)}. Give --no-header."
        )


def _check_header(table: Table, names: list[str], model: Any) -> None:
    """A model with no column names cannot show a missing header by the names that it lacks."""
    names = [name.strip() for name in names]
    if all(map(str.isdecimal, names)):
        steps = set(np.diff(list(map(int, names))).tolist())
        if names in (["0"], ["1"]) or (len(steps) == 1 and min(steps) > 0):
            return  # pandas and R number columns so, and spectra name them by wavelength.
    classes = {looks_of(each) for each in known_classes(model)} if hasattr(model, "users_") else ()
    if all(not name or is_number(name) or looks_of(name) in classes for name in names):
        raise ValueError(
            f"{table.name} seems to have no header: its first row is {listing(names)}. "
            "Add a row of names above it, or give --no-header."
        )
