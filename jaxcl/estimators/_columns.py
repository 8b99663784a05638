"""A table's columns: matched by name where they have names, and checked before any is used."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import listing

FLOATS = (np.float64, np.float32)
LARGEST_VALUE = 1e15  # Sums of squares must fit float32.


@dataclass(frozen=True)
class Columns:
    """The columns that a model was first given."""

    count: int
    names: tuple[str, ...] | None

    @staticmethod
    def of(table: Any, count: int) -> "Columns":
        """Remember a table's names if all are text."""
        names = tuple(table.columns) if isinstance(table, pd.DataFrame) else ()
        named = names and all(isinstance(name, str) for name in names)
        return Columns(count, names if named else None)

    def order_in(self, names: tuple[Any, ...]) -> list[int]:
        """Where each of these columns stands among those names."""
        if self.names is None or names == self.names:
            return list(range(len(names)))
        if repeated := [name for name, n in Counter(names).items() if n > 1]:
            raise ValueError(
                f"columns cannot be matched by name, as these repeat: {listing(repeated)}"
            )
        position = {name: index for index, name in enumerate(names)}
        missing = [name for name in self.names if name not in position]
        if missing or len(names) != self.count:
            unexpected = [name for name in names if name not in self.names]
            raise ValueError(
                f"the columns differ from those learned. Missing: {listing(missing)}. "
                f"Unexpected: {listing(unexpected)}."
            )
        return [position[name] for name in self.names]

    def arrange(self, table: Any) -> Any:
        """Put a data frame's columns in this order."""
        names = Columns.of(table, 0).names
        if names in (None, self.names):
            return table
        return table.iloc[:, self.order_in(tuple(table.columns))]

    def extended(self, new: tuple[Any, ...], what: str) -> "Columns":
        """These columns and some more, given by name or, if these have none, also by position."""
        count, labels = self.count + len(new), (*(self.names or ()), *new)
        for position, label in enumerate(new, self.count):
            if not isinstance(label, str) and (self.names or label != position):
                allowed = "its name" if self.names else f"a name or its position, {position}"
                raise ValueError(f"give each new {what} by {allowed}, not {label!r}")
        if repeated := [name for name, n in Counter(labels).items() if n > 1]:
            raise ValueError(f"there would be more than one {what} {listing(repeated)}")
        return Columns(count, labels if self.names else None)

    def describe(self, index: int) -> str:
        """How a message names a column."""
        return repr(self.names[index]) if self.names else str(index)


def _as_floats(X: Any, estimator: str) -> np.ndarray:
    if isinstance(X, pd.DataFrame):
        kinds = set(X.dtypes)
        if len(kinds) == 1 and kinds.pop() in FLOATS:
            return X.to_numpy()
        for name, dtype in X.dtypes.items():
            if dtype.kind in "mM" or (dtype.kind not in "biuf" and _has_text(X[name])):
                raise ValueError(
                    f"column {name!r} is not numeric. Drop it, or encode it as numbers."
                )
    if type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2 and X.shape[1]:
        return X
    # For one row of floats, loading or calling this would take longer than all the rest.
    from sklearn.utils.validation import check_array

    return check_array(
        X,
        dtype=FLOATS,
        ensure_all_finite=False,
        ensure_min_samples=0,
        estimator=estimator,
        input_name="X",
    )


def read_features(X: Any, known: Columns | None, estimator: str) -> tuple[np.ndarray, Columns]:
    """Rows as finite floats, in the order of the known columns. Messages name the `estimator`."""
    X = known.arrange(X) if known else X
    array = _as_floats(X, estimator)
    columns = known or Columns.of(X, array.shape[1])
    if array.shape[1] != columns.count:
        raise ValueError(
            f"X has {array.shape[1]} features, but {estimator} is expecting "
            f"{columns.count} features as input."
        )
    flat = array.ravel("K")
    with np.errstate(all="ignore"):  # One pass clears nearly every table.
        suspect = not flat @ flat <= LARGEST_VALUE**2
    if suspect and not np.abs(flat).max() <= LARGEST_VALUE:
        row, column = np.argwhere(~(np.abs(array) <= LARGEST_VALUE))[0]
        value = array[row, column]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        raise ValueError(
            f"X holds {what} in row {row}, column {columns.describe(column)}. "
            f"Values must be finite and at most {LARGEST_VALUE:g} in size."
        )
    return array, columns


def _has_text(column: Any) -> bool:
    return any(isinstance(value, str) for value in np.ravel(column))
