"""Warnings of what is allowed, but is probably not what was meant."""

import numpy as np

from jaxcl._host.notices import warn
from jaxcl.stats.store import Store
from jaxcl.tables.schema import Schema

FEWEST_ROWS, SAMPLED_ROWS = 10, 256
GAP = 10  # A wild value is this many times further out than any that is not.


class WildRowWarning(UserWarning):
    """A row holds a value far beyond all others of its column."""

    def __init__(self, message: str, row: int = 0, column: int = 0, what: str = "") -> None:
        super().__init__(message)
        self.row, self.column, self.what = row, column, what


def warn_of_wild_rows(
    X: np.ndarray, label: np.ndarray, weights: np.ndarray | None, columns: Schema, store: Store
) -> None:
    """Name the first row that holds a wild value."""
    usual = _usual(X, store)
    if usual is None:
        return
    low, high = usual
    middle, width = (low + high) / 2, high - low
    furthest = np.maximum(X.max(0) - middle, middle - X.min(0))
    found: dict[int, int] = {}
    for column in np.flatnonzero((width > 0) & (furthest > GAP * width)).tolist():
        distances = np.abs(X[:, column] - middle[column]) / width[column]
        ladder = np.r_[1, np.sort(distances[distances > 1])]
        if len(gaps := np.flatnonzero(ladder[1:] > GAP * ladder[:-1])):
            wild = distances > ladder[gaps[0]]
            # Among pixels, one that is seldom bright is not wild for being as bright as many.
            values = X[wild, column, None]
            common = ((values >= low - width) & (values <= high + width))[:, width > 0]
            wild[wild] = common.mean(1) <= 0.25
            # A class of several rows that all lie far out is just unlike the others.
            rows, its_wild = np.bincount(label), np.bincount(label, wild)
            wild &= ((rows == 1) | (its_wild < rows))[label]
            wild &= True if weights is None else weights > 0
            found = dict.fromkeys(np.flatnonzero(wild).tolist(), column) | found
    if found:
        row, column = min(found.items())
        others = f", and {len(found):,} rows in all hold such values" * (len(found) > 1)
        what = (
            f"{X[row, column]:g} lies far outside the column's usual {low[column]:.3g} to "
            f"{high[column]:.3g}{others}. If it stands for a missing value, make it a gap"
        )
        where = f"row {row}, column {columns.describe(column)}"
        warn(WildRowWarning(f"X, {where}: {what}.", row, column, what))


def _usual(X: np.ndarray, store: Store) -> np.ndarray | None:
    """Where most values lie (2, columns): by these rows or, if they are few, by those learned."""
    if len(X) >= FEWEST_ROWS:
        some = np.sort(X[:: -(-len(X) // SAMPLED_ROWS)], axis=0)
        return some[[len(some) // 10, -1 - len(some) // 10]].astype(float)
    if len(store.parts) < FEWEST_ROWS and store.counts().total() < FEWEST_ROWS:
        return None
    limits = store.extremes(store.limits)[:, : X.shape[1]]
    if (X.min(0) >= limits[0]).all() and (X.max(0) <= limits[1]).all():
        return None
    # A column that is nearly always at a limit, as a rare flag is, has shown no usual spread.
    means = np.array(
        [part.mean[: X.shape[1]] for part in list(store.parts.values())[:SAMPLED_ROWS]]
    )
    varies = ((means > limits[0]) & (means < limits[1])).mean(0) > 0.5
    return np.where(varies, limits, 0)
