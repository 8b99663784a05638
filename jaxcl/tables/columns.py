"""A table's columns: matched by name where they have names, and checked before any is used."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxcl._host.ids import listing
from jaxcl.tables.frames import Frame

FLOATS = (np.float64, np.float32)
LARGEST_VALUE, MOST_WEIGHT = 1e15, 1e18  # Weighted sums of squares must fit float32.


class Text(NamedTuple):
    """Which columns hold text, and what embeds it."""

    columns: tuple[int, ...]  # in the order of their embeddings
    model: str
    digest: str  # of the model's files
    width: int  # of one embedding

    def check_same(self, other: "Text") -> None:
        """Refuse another model. The same files under another name are not one."""
        if self.digest != other.digest:
            raise ValueError(
                f"the text models differ: {self.model!r} ({self.digest[:8]}) was learned with, "
                f"and not {other.model!r} ({other.digest[:8]})"
            )


@dataclass(frozen=True)
class Columns:
    """The columns that a model was first given."""

    count: int
    names: tuple[str, ...] | None
    spelled: tuple[str, ...] | None = None  # a frame's names, if they were not all text
    text: Text | None = None

    @property
    def width(self) -> int:
        """Of a row, with its embeddings."""
        return self.count + (len(self.text.columns) * self.text.width if self.text else 0)

    @staticmethod
    def of(frame: Frame | None, count: int) -> "Columns":
        """Remember a frame's names."""
        if frame is None or not frame.names:
            return Columns(count, None)
        if all(isinstance(name, str) for name in frame.names):
            return Columns(count, frame.names)
        return Columns(count, None, tuple(map(str, frame.names)))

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

    def among(self, frame: Frame | None) -> list[int] | slice:
        """The index that puts a frame's columns in this order, if it has any names."""
        if frame is not None and self.spelled:
            # As in scikit-learn, such names need not be the same. If they are, they are heeded.
            given = tuple(map(str, frame.names))
            if len(set(given)) == len(given) and sorted(given) == sorted(self.spelled):
                return Columns(self.count, self.spelled).order_in(given)
        if frame is None or self.names in (None, frame.names):
            return slice(None)
        named = any(isinstance(name, str | tuple) for name in frame.names)
        return self.order_in(frame.names) if named else slice(None)

    def check_same_text(self, other: "Columns", order: list[int]) -> None:
        """Refuse columns that, in this order, have their text elsewhere or from another model."""
        ours, theirs = (each.text.columns if each.text else () for each in (self, other))
        if [order[column] for column in ours] != list(theirs):
            raise ValueError("the models differ in which columns hold text")
        if self.text and other.text:
            self.text.check_same(other.text)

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
        return repr(self.names[index]) if self.names and index < self.count else str(index)


class WrongTypeError(ValueError, TypeError):
    """Bad input is a `ValueError` here, and this kind of it a `TypeError` in scikit-learn."""


def as_floats(X: Any, estimator: str) -> np.ndarray:
    """(rows, columns). Messages name the `estimator`."""
    if type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2 and X.shape[1]:
        return X
    # For one row of floats, loading or calling this would take longer than all the rest.
    from sklearn.utils.validation import check_array

    X = np.ma.filled(X.astype(float), np.nan) if isinstance(X, np.ma.MaskedArray) else X
    if getattr(getattr(X, "dtype", None), "kind", None) in ("m", "M"):
        raise ValueError("X holds dates or times. Encode them as numbers.")
    try:
        return check_array(
            X,
            dtype=FLOATS,
            ensure_all_finite=False,
            ensure_min_samples=0,
            estimator=estimator,
            input_name="X",
        )
    except TypeError as error:
        raise WrongTypeError(str(error)) from None


def check_values(array: np.ndarray, columns: Columns, gaps_allowed: bool) -> bool:
    """Refuse values that are not finite, or are too large. Returns whether there are gaps."""
    flat = array.ravel("K")
    with np.errstate(all="ignore"):  # One pass clears nearly every table.
        if flat @ flat <= LARGEST_VALUE**2:
            return False
    gaps = np.isnan(array)
    if (bad := (np.abs(array) > LARGEST_VALUE) | (gaps & (not gaps_allowed))).any():
        row, column = np.argwhere(bad)[0]
        value, where = array[row, column], f"row {row}, column {columns.describe(column)}"
        if np.isnan(value):
            raise ValueError(f"X holds NaN in {where}. To take gaps, set missing='impute'.")
        raise ValueError(
            f"X holds {'infinity' if np.isinf(value) else f'{value:g}'} in {where}. "
            f"Values must be finite and at most {LARGEST_VALUE:g} in size."
        )
    return bool(gaps.any())


def read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """A finite weight that is not negative for each row, or None if none were given."""
    if sample_weight is None:
        return None
    try:
        weights = np.array(sample_weight, float)
    except (TypeError, ValueError):
        raise ValueError("sample_weight must hold numbers") from None
    if weights.shape not in ((), (rows,)):
        raise ValueError(
            f"sample_weight must have one value for each of {rows} rows, not shape {weights.shape}"
        )
    weights = np.broadcast_to(weights, rows)
    if (bad := ~((weights >= 0) & (weights <= MOST_WEIGHT))).any():
        raise ValueError(
            f"sample_weight holds {weights[bad.argmax()]:g} in row {bad.argmax()}. "
            f"Weights must be finite, not negative and at most {MOST_WEIGHT:g}."
        )
    return weights
