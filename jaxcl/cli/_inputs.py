"""A table's columns as a model's inputs: features or votes, and ids."""

import contextlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing
from jaxcl.cli._models import like
from jaxcl.cli._terminal import say
from jaxcl.cli.tables import Chunk, Table

ROWS_TO_SUSPECT = 20  # A column that names no class in this many rows holds no votes.


def known(model: Any, attribute: str) -> list[Any]:
    """A fitted attribute, or nothing for a new model."""
    return list(getattr(model, attribute, ()))


def known_classes(model: Any) -> list[Id]:
    """The model's labels, as Python values."""
    return model.classes_.tolist() if hasattr(model, "classes_") else []


def ids(chunk: Chunk, column: int, kind: Iterable[Id]) -> np.ndarray:
    """A column that may have no gaps, in the kind of some known ids."""
    values = _converted(chunk.text(column), kind)
    if (gaps := pd.isna(values)).any():
        raise chunk.fault(int(gaps.argmax()), column, "the value is missing")
    return values


def owners(chunk: Chunk, column: int | None, name: str | None, kind: Iterable[Id]) -> Any:
    """The ids in a column or, if there is none, one name for all rows."""
    return like(name, kind) if column is None else ids(chunk, column, kind)


def weights(chunk: Chunk, column: int) -> np.ndarray:
    """A column of numbers that are not negative."""
    values = chunk.numbers([column])[:, 0]
    if (values < 0).any():
        raise chunk.fault(int((values < 0).argmax()), column, "a weight cannot be negative")
    return values


def _converted(values: np.ndarray, kind: Iterable[Id]) -> np.ndarray:
    codes, distinct = pd.factorize(values)
    example = [each for each in kind if each is not None][:1]
    return np.array([*(like(value, example) for value in distinct.tolist()), None], object)[codes]


def warn_of_lookalikes(kind: str, before: Iterable[Id], after: Iterable[Id]) -> None:
    """Ids are kept as typed, so say when a new one differs from another only as a slip would."""
    alike, old = defaultdict(list), set(before)
    for name in after:
        if isinstance(name, str):
            alike[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    twins = [names for names in alike.values() if len(names) > 1 and not old.issuperset(names)]
    if twins:
        say(f"warning: {kind} that look alike are kept apart: {listing(twins)}")


@contextlib.contextmanager
def blaming(table: Table) -> Iterator[None]:
    """Name the table in what an estimator raises."""
    try:
        yield
    except (ValueError, MemoryError) as error:
        advice = " Options are set with --set NAME=VALUE." if "=" in str(error) else ""
        raise ValueError(f"{table.name}: {error}{advice}") from None


class Inputs:
    """The columns that feed a model: all that have no other role, or those that it learned."""

    def __init__(
        self, table: Table, model: Any, roles: Iterable[int | None], *, extra_allowed: bool = False
    ) -> None:
        taken = {*roles, *table.ignored}
        self.columns = [column for column in range(len(table.columns)) if column not in taken]
        self.names: list[str] | None = known(model, "feature_names_in_") or None
        spare = self.columns
        if self.names:
            self.columns = table.find_all(self.names)
            spare = [] if extra_allowed else sorted(set(spare) - set(self.columns))
            if spare:
                names = listing(table.columns[column] for column in spare)
                raise ValueError(
                    f"{table.name}: the model has no column {names}. "
                    "Leave it out with --ignore COLUMN."
                )
        elif not hasattr(model, "n_features_in_"):
            self.names = [table.columns[column] for column in self.columns]
        if not self.columns:
            raise ValueError(f"{table.name} has no columns but {listing(table.columns)}")
        for column in table.unnamed.intersection(spare):
            name = table.columns[column]
            raise ValueError(
                f"{table.name}: column {column + 1} has no name, so is probably an index. "
                f"Leave it out with --ignore {name!r}."
            )

    def _framed(self, values: np.ndarray) -> Any:
        if not self.names:
            return values
        return pd.DataFrame(values, columns=self.names, dtype=values.dtype, copy=False)

    def features(self, chunk: Chunk) -> Any:
        """Numbers (rows, features)."""
        return self._framed(chunk.numbers(self.columns))

    def votes(self, chunk: Chunk, classes: list[Id]) -> Any:
        """Labels (rows, experts), with None where a cell is empty."""
        votes = np.column_stack(
            [_converted(chunk.text(column), classes) for column in self.columns]
        )
        labels, spellings = set(classes), {_as_number(label): label for label in classes}
        for column, own in zip(self.columns, votes.T, strict=True):
            given = own[~pd.isna(own)]
            if len(given) and labels.isdisjoint(given):
                row, twin = int(pd.isna(own).argmin()), _as_number(given[0])
                if twin is not None and twin in spellings:
                    label = spellings[twin]
                    what = f"the vote {given[0]!r} is not spelled like the label {label!r}"
                    raise chunk.fault(row, column, what)
                if len(given) >= ROWS_TO_SUSPECT and len(set(given)) > len(labels) > 1:
                    what = "no value in this column is a label"
                    raise chunk.fault(row, column, what, ignorable=True)
        return self._framed(votes)


def _as_number(value: Id) -> float | None:
    try:
        return float(value)
    except ValueError:
        return None
