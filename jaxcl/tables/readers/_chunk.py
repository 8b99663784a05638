"""Some rows of a table, read as text or as numbers."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcl._host.ids import listing
from jaxcl.tables.categories import GAPS
from jaxcl.tables.columns import LARGEST_VALUE
from jaxcl.tables.readers._numbers import NotANumberError, is_number

if TYPE_CHECKING:
    from jaxcl.tables.readers._table import Table

FAULTS_SHOWN, COLUMNS_NAMED = 8, 200


class Fault(NamedTuple):
    """Why a column cannot be used."""

    row: int | None  # in the chunk
    column: int
    what: str
    ignorable: bool = False  # whether the column may just be no input
    option: str = ""  # that would make it one


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows."""

    table: "Table"
    columns: Sequence[np.ndarray]  # those of the header
    rows: Sequence[int]  # their numbers as the user would count them: in text, the lines
    first: bool

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, row: int | None, column: int) -> str:
        """A cell's address, or a column's."""
        name = f"column {self.table.columns[column]!r}"
        return name if row is None else f"row {self.rows[row]}, {name}"

    def error(self, *faults: Fault) -> ValueError:
        """One message that names the file, and every fault's row and column."""
        names = self.table.columns
        shown = [f"{self.where(*fault[:2])}: {fault.what}" for fault in faults[:FAULTS_SHOWN]]
        if rest := [names[fault.column] for fault in faults[FAULTS_SHOWN:]]:
            shown.append(f"and there are faults in {listing(rest, COLUMNS_NAMED)}")
        message = f"{self.table.name}, {'; '.join(shown)}."
        ignorable = [f"--ignore {names[each.column]!r}" for each in faults if each.ignorable]
        if 0 < len(ignorable) <= COLUMNS_NAMED:
            message += f" Leave out what is not an input with {' '.join(ignorable)}."
        if uses := [f"{each.option} {names[each.column]!r}" for each in faults if each.option]:
            message += f" Or learn it with {' '.join(uses[:COLUMNS_NAMED])}."
        return ValueError(message)

    def text(self, column: int) -> np.ndarray:
        """A column as typed but for padding, with None for an empty cell."""
        values = self._cells(column)
        try:
            codes, distinct = pd.factorize(
                values.astype(str) if values.dtype.kind in "SmM" else values
            )
        except TypeError:
            row = next(
                row for row, cell in enumerate(values) if cell is not None and cell.__hash__ is None
            )
            raise self.error(
                Fault(row, column, "it holds a list or an object, not one value")
            ) from None

        def cleaned(value: Any) -> Any:
            value = str(value) if self.table.ids_are_text and type(value) is not bool else value
            return value.strip() or None if isinstance(value, str) else value

        return np.array([*map(cleaned, distinct.tolist()), None], object)[codes]

    def holds_plain_numbers(self, column: int) -> bool:
        """A quick check, which misses gaps and most ways to write a number."""
        values = self._cells(column)
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            return values.dtype.kind in "biufOU" and values.astype(float) is not None
        return False

    def numbers(
        self, columns: Sequence[int], known: Sequence[Fault] = (), *, gaps_allowed: bool = False
    ) -> np.ndarray:
        """Some columns (rows, columns), with NaN for a gap. Any `known` faults are raised too."""
        reader, cells = self.table.number_reader, [self._cells(column) for column in columns]
        reader.infer(cells)
        result, faults = np.empty((len(columns), len(self))), {each.column: each for each in known}
        for values, column, own in zip(result, columns, cells, strict=True):
            try:
                values[:] = reader.read(own)
            except NotANumberError as error:
                faults.setdefault(column, Fault(error.row, column, str(error), error.ignorable))
                continue
            if (
                bad := (np.abs(values) > LARGEST_VALUE) | (np.isnan(values) & (not gaps_allowed))
            ).any():
                value = values[bad.argmax()]
                what = (
                    "the value is missing (NaN)" if np.isnan(value) else f"{value:g} is too large"
                )
                faults.setdefault(column, Fault(int(bad.argmax()), column, what))
        if not faults:
            return result.T
        if self.first and len(self) > 1 and _are_units(cells):
            raise ValueError(
                f"{self.table.name}, row {self.rows[0]}: it holds {listing(x[0] for x in cells)} "
                "and no number, as a row of units or a second header would. Delete that row."
            )
        raise self.error(*faults.values())

    def _cells(self, column: int) -> np.ndarray:
        if column < len(self.columns):
            return self.columns[column]
        source = next(at for at, places in self.table.places.items() if column in places)
        if source not in self._unpacked:
            width = len(self.table.places[source])
            for row, cell in enumerate(self.columns[source]):
                if not isinstance(cell, list | np.ndarray) or len(cell) != width:
                    what = f"it is not a list of {width} numbers, as the first is"
                    raise self.error(Fault(row, source, what, ignorable=True))
            self._unpacked[source] = _stacked(self.columns[source].tolist())
        return self._unpacked[source][:, column - self.table.places[source].start]

    @functools.cached_property
    def _unpacked(self) -> dict[int, np.ndarray]:
        return {}


def _are_units(columns: list[np.ndarray]) -> bool:
    """Whether the first row has words and no number, and the second only numbers."""
    words = any(isinstance(own[0], str) and own[0].strip() not in GAPS for own in columns)
    return words and all(is_number(own[1]) and not is_number(own[0]) for own in columns)


def _stacked(lists: list[Any]) -> np.ndarray:
    try:
        return np.array(lists, float)
    except (TypeError, ValueError, OverflowError):  # Reading the cells as numbers will say where.
        return np.stack([np.fromiter(each, object) for each in lists])
