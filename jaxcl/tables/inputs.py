"""Choose a model's input columns in a table file, and read them as features or votes."""

import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing
from jaxcl._host.notices import NewGapWarning, warn
from jaxcl._host.terminal import say
from jaxcl.features.encoding import Encoding
from jaxcl.tables.faults import CellError, ColumnsError
from jaxcl.tables.kinds import ROWS_TO_JUDGE
from jaxcl.tables.numbers import is_number
from jaxcl.tables.readers import Chunk, Table, TableError
from jaxcl.tables.roles import like, looks_of
from jaxcl.tables.rows import Rows, check_count, read_columns
from jaxcl.tables.schema import Schema
from jaxcl.tables.sentences import TEXTS_WITHOUT_A_BAR

UNNAMED = re.compile(r"#\d+$|Unnamed: |__index_level_")  # as we, pandas and pyarrow fill in a name


class InputColumns:
    """The columns that feed a model: those that it has learned, or else all without another role.

    Args:
        table: The table.
        model: The model, which may be new. Only its public attributes are read.
        roles: The columns that have another role, such as the label.
        extra_allowed: Whether to pass over columns that the model does not have, as in predicting.

    Attributes:
        columns: The inputs' positions in the table, in the model's order.
        names: The inputs' names, unless the model was learned from an array.
        unnamed: A fault for each input that has no name.
    """

    def __init__(
        self, table: Table, model: Any, roles: Iterable[int | None], *, extra_allowed: bool = False
    ) -> None:
        self.table, self.is_predicting = table, extra_allowed
        taken = table.ignored.union(roles)
        written = [column for column in range(len(table.header)) if column not in taken]
        # A column of lists stands for the columns that it adds.
        spare = [at for x in written for at in table.places.get(x, [x]) if at not in taken]
        self.columns, self.names = spare, tuple(getattr(model, "feature_names_in_", ()))
        if self.names:
            self.columns = table.find_all(self.names)
            self._check_lists()
            spare = [] if extra_allowed else sorted(set(spare) - set(self.columns))
            if spare:
                names = listing(table.columns[column] for column in spare)
                raise TableError(
                    f"{table.name}: the model has no column {names}. Leave it out with --ignore."
                )
        elif not hasattr(model, "n_features_in_"):
            self.names = tuple(table.columns[column] for column in spare)
        elif table.header_is_a_row:
            _check_is_header(table, [table.header[column].strip() for column in written], model)
        if not self.columns:
            raise TableError(f"{table.name} has no columns but {listing(table.columns)}")
        self.unnamed = [
            CellError("it", "has no name, so is probably an index", None, column, ["ignore"])
            for column in spare
            if UNNAMED.match(table.columns[column])
        ]
        options = getattr(model, "options", model)  # A `Predictor` keeps its options apart.
        if getattr(options, "text", None) is not None:
            # Embedding is slow, and the progress bar moves only with the chunks.
            table.chunk_rows = min(table.chunk_rows, TEXTS_WITHOUT_A_BAR)

    def _check_lists(self) -> None:
        """Refuse lists longer than those learned, since part of an embedding means nothing."""
        for column, places in self.table.places.items():
            given = set(places) - self.table.ignored
            if 0 < (used := len(given.intersection(self.columns))) < len(given):
                raise TableError(
                    f"{self.table.name}: column {self.table.columns[column]!r} holds lists of "
                    f"{len(given)} numbers, but the model learned from {used}"
                )


class Features(InputColumns):
    """The input columns of a classifier."""

    sums: np.ndarray | None = None  # of each column, over the chunks that have been learned

    def read(self, chunk: Chunk) -> "ChunkFeatures":
        """Return what a classifier's methods take as X."""
        return ChunkFeatures(self, chunk)


class ChunkFeatures:
    """A chunk's features. They wait until `read_rows` brings what the model knows of each column.

    So a file's columns are judged and parsed by the same code as a data frame's, and only once.
    """

    def __init__(self, inputs: Features, chunk: Chunk) -> None:
        self._inputs, self._chunk = inputs, chunk
        self._rows: Rows | None = None

    def read_rows(
        self, schema: Schema | None, encoding: Encoding | None, options: Any, estimator: str
    ) -> Rows:
        """Do as `rows.read_rows`, with errors that name places in the file."""
        if self._rows is not None:
            return self._rows
        inputs, chunk, columns = self._inputs, self._chunk, self._inputs.columns
        schema = schema or Schema(len(columns), inputs.names)
        if schema.names:  # A new model has names already if it shares another's feature map.
            columns = [columns[at] for at in schema.order_in(inputs.names)]
        check_count(len(columns), schema, estimator)

        def as_typed(at: int) -> np.ndarray:
            return chunk.text(columns[at], padded=True)

        cells, faults = [*map(chunk.cells, columns)], list(inputs.unnamed)
        try:
            rows = read_columns(cells, schema, encoding, options, chunk.table.decimal, as_typed)
        except ColumnsError as error:
            faults += [replace(fault, column=columns[fault.column]) for fault in error.faults]
        if faults:
            raise chunk.error(*faults)
        _warn_of_slips(rows, encoding, inputs.is_predicting)
        if not inputs.is_predicting:
            rows = replace(rows, earlier_sums=inputs.sums)
            inputs.sums = rows.sums()
        self._rows = rows
        return rows


def _warn_of_slips(rows: Rows, encoding: Encoding | None, is_predicting: bool) -> None:
    name = rows.schema.describe
    if encoding is None and len(rows.X) >= ROWS_TO_JUDGE:
        for counter in map(name, np.flatnonzero((np.diff(rows.X, axis=0) == 1).all(0)).tolist()):
            say(f"warning: column {counter} only counts the rows. Drop it with --ignore {counter}.")
    if encoding is not None and is_predicting and rows.has_gaps:
        gappy = set(np.flatnonzero(np.isnan(rows.X).any(0)).tolist())
        if new := gappy.difference(encoding.flags, rows.categories, rows.schema.text_columns):
            names = ", ".join(map(name, sorted(new)))
            message = f"Gaps were never learned in {names}, and are filled with the mean."
            warn(NewGapWarning(message))


class VoteColumns(InputColumns):
    """The input columns of an ensemble: one column of votes for each expert."""

    def read(self, chunk: Chunk, classes: list[Id]) -> Any:
        """Return the votes (rows, experts), spelled like `classes`. An empty cell is None."""
        labels, faults = set(classes), list(self.unnamed)
        spellings = {each.removesuffix(".0"): each for each in classes if isinstance(each, str)}
        labels_have_points = any(each.endswith(".0") for each in spellings.values())

        def respelled(vote: Id) -> Id:
            """In a column with gaps, the vote 1 is often saved as 1.0."""
            if whole := vote not in labels and re.fullmatch(r"(-?\d+)([.,]0+)?", str(vote)):
                vote = spellings.get(whole[1], vote if labels_have_points else whole[1])
            return like(vote, classes)

        votes = np.column_stack([chunk.text(column, respelled) for column in self.columns])
        for column, own in zip(self.columns, votes.T, strict=True):
            given, row = own[~pd.isna(own)], int(pd.isna(own).argmin())
            if not len(given) or not labels.isdisjoint(given):
                continue
            looks = looks_of(given[0])
            twins = [label for label in classes if looks_of(label) == looks]
            if twins and isinstance(looks, Decimal):
                complaint = f"is not spelled like the label {twins[0]!r}"
                faults.append(CellError(f"the vote {given[0]!r}", complaint, row, column))
            elif len(given) >= ROWS_TO_JUDGE and len(set(given)) > len(labels) > 1:
                faults.append(CellError("no value in it", "is a label", row, column, ["ignore"]))
        if faults:
            raise chunk.error(*faults)
        return pd.DataFrame(votes, columns=self.names, dtype=object) if self.names else votes


def check_label_is_a_name(table: Table, label: str) -> None:
    """Refuse a row of data that was taken for the header, because it holds the label's number."""
    numbers = [int(name) for name in map(str.strip, table.header) if name.isdecimal()]
    if label.isdecimal() and len(numbers) > 2 and (np.diff(numbers) <= 0).any():
        raise _no_header(table)


def _check_is_header(table: Table, names: list[str], model: Any) -> None:
    """Refuse a header that looks like data. A model without column names would not notice it."""
    if all(map(str.isdecimal, names)):
        steps = set(np.diff(list(map(int, names))).tolist())
        if names in (["0"], ["1"]) or (len(steps) == 1 and min(steps) > 0):
            return  # pandas and R number columns in this way, and spectra name them by wavelength.
    classes = set(map(looks_of, model.classes_)) if hasattr(model, "users_") else set()
    if all(not name or is_number(name) or looks_of(name) in classes for name in names):
        raise _no_header(table)


def _no_header(table: Table) -> TableError:
    return TableError(
        f"{table.name} seems to have no header: it starts with {listing(table.header)}. "
        "Add a row of names above it, or give --no-header."
    )
