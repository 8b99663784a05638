"""A table's columns as a classifier's input: numbers, categories and text, with their gaps."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import listing
from jaxcl._host.limits import LIMITS
from jaxcl._host.notices import warn
from jaxcl._host.terminal import say
from jaxcl.cli._inputs import Inputs
from jaxcl.features.encoding import Encoding
from jaxcl.tables import categories
from jaxcl.tables.readers import Chunk, Fault, Table, is_number
from jaxcl.tables.reading import Reading, listed
from jaxcl.tables.sentences import TEXTS_WITHOUT_A_BAR

NAMES_SHOWN, MOST_CATEGORIES = 20, LIMITS["a column's categories"]


def _state(model: Any) -> Any:
    return model._fitted() if hasattr(model, "classes_") else None


class Features(Inputs):
    """A column's kind is the one that the model knows, or else is judged by its first values."""

    def __init__(
        self, table: Table, model: Any, roles: Iterable[int | None], *, extra_allowed: bool = False
    ) -> None:
        super().__init__(table, model, roles, extra_allowed=extra_allowed)
        self._model, self._reading = model, Reading.of(getattr(model, "options", model))
        self._only_reads = extra_allowed
        self._text, self._asked = (self._named(role) for role in ("text", "categorical"))
        if self._text:  # Embedding is slow, and the progress bar moves with the chunks.
            table.chunk_rows = min(table.chunk_rows, TEXTS_WITHOUT_A_BAR)

    def read(self, chunk: Chunk) -> Any:
        """(rows, columns), as the model takes them."""
        state = _state(self._model)
        kinds = {column: self._kind(chunk, at, state) for at, column in enumerate(self.columns)}
        faults = self._faults + [
            Fault(None, column, categories.UNUSABLE[kind], True, _use(kind, chunk.text(column)))
            for column, kind in kinds.items()
            if kind in categories.UNUSABLE
        ]
        numeric = [column for column, kind in kinds.items() if kind == "numbers"]
        words = {x: chunk.text(x) for x, kind in kinds.items() if kind in ("categories", "text")}
        gaps_allowed = self._reading.missing == "impute"
        for column, own in words.items():
            faults += [] if gaps_allowed else _gaps(own, column)
            if kinds[column] == "categories" and _are_too_many(own):
                what = f"it has over {MOST_CATEGORIES:,} categories"
                faults.append(Fault(None, column, what, True))
        numbers = chunk.numbers(numeric, faults, gaps_allowed=gaps_allowed)
        if state is None:
            self._warn_of_counters(numeric, numbers)
        elif self._only_reads:
            self._warn_of_new_gaps(state.encoding, numeric, numbers)
        if not words:
            return self._framed(numbers)
        cells = dict(zip(numeric, numbers.T, strict=True)) | words
        for column in words.keys() - {self.columns[at] for at in self._text}:
            cells[column] = pd.Categorical(_spelled(words[column]))
        frame = pd.DataFrame({at: cells[column] for at, column in enumerate(self.columns)})
        return frame.set_axis(self.names, axis=1) if self.names else frame

    def _named(self, role: str) -> set[int]:
        """The positions among the inputs of the columns that an option names."""
        names = listed(getattr(self._reading, role))
        columns = [self.table.find(x) for x in names if isinstance(x, str)]
        if others := [self.table.columns[x] for x in columns if x not in self.columns]:
            raise ValueError(
                f"{self.table.name}: --{role} names {listing(others)}, which is no input"
            )
        return {*map(self.columns.index, columns), *(x for x in names if isinstance(x, int))}

    def _kind(self, chunk: Chunk, at: int, state: Any) -> str:
        if at in self._text:
            return "text"
        if state is not None and (known := state.encoding.kind(at)):
            return known
        if at in self._asked:
            return "categories"
        if self.columns[at] in self.table.unnamed or chunk.holds_plain_numbers(self.columns[at]):
            return "numbers"
        return categories.kind_of(chunk.text(self.columns[at]), is_number)

    def _warn_of_new_gaps(
        self, encoding: Encoding, columns: list[int], numbers: np.ndarray
    ) -> None:
        flagged = {self.columns[at] for at in encoding.flags}
        gappy = (columns[at] for at in np.flatnonzero(np.isnan(numbers).any(0)))
        if names := [self.table.columns[column] for column in gappy if column not in flagged]:
            warn(f"Gaps were never learned in {listing(names)}, and are filled with the mean.")

    def _warn_of_counters(self, columns: list[int], numbers: np.ndarray) -> None:
        counts = (np.diff(numbers, axis=0) == 1).all(0) & (len(numbers) >= categories.ROWS_TO_JUDGE)
        for name in (self.table.columns[columns[at]] for at in np.flatnonzero(counts)):
            say(f"warning: column {name!r} only counts the rows. Drop it with --ignore {name!r}.")


def _use(kind: str, values: np.ndarray) -> str:
    """The option that would make a column an input, if any would."""
    return "--text" if kind == "free text" else "" if _are_too_many(values) else "--categorical"


def _are_too_many(values: np.ndarray) -> bool:
    return len(set(_spelled(values)) - {None}) > MOST_CATEGORIES


def _spelled(values: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(values)
    return np.array([*map(categories.spelled, distinct), None], object)[codes]


def _gaps(values: np.ndarray, column: int) -> list[Fault]:
    rows = np.flatnonzero(pd.isna(_spelled(values)))
    return [Fault(int(row), column, "the value is missing") for row in rows[:1]]


def kinds(model: Any) -> dict[str, list[str]]:
    """The columns of each kind, in words; nothing if all are numbers without gaps."""
    state = _state(model)
    if state is None or not (state.encoding.indicators or state.columns.text):
        return {}
    encoding, name = state.encoding, state.columns.describe
    text = state.columns.text.columns if state.columns.text else ()
    numbers = sorted({*range(state.columns.count)} - {*encoding.categories, *text, *encoding.blank})
    found = {
        "numbers": [*map(name, numbers)],
        "categories": [
            f"{name(at)} ({len(own)})" for at, own in sorted(encoding.categories.items())
        ],
        "text": [*map(name, text)],
        "with gaps": [*map(name, sorted(encoding.flags))],
    }
    return {kind: names for kind, names in found.items() if names}


def tell_kinds(model: Any) -> None:
    """Say how each column was read."""

    def some(names: list[str]) -> str:
        more = len(names) - NAMES_SHOWN
        return ", ".join(names[:NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)

    say("Columns: " + "; ".join(f"{kind}: {some(x)}" for kind, x in kinds(model).items()) + ".")


def known_categories(model: Any) -> dict[str, list[str]]:
    """For each column that has them, under a heading for messages."""
    if (state := _state(model)) is None or not hasattr(state, "encoding"):
        return {}
    name = state.columns.describe
    return {f"categories of {name(at)}": [*own] for at, own in state.encoding.categories.items()}
