"""Check what a `PersonalizedClassifier` is given: features, a model's answers, and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.checks import Constraint, require
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl.tables.faults import refuse_rows
from jaxcl.tables.frames import Frame
from jaxcl.tables.rows import Rows

ROUNDING = 0.05  # Probabilities may have been rounded, so their sum may be this far from 1.


def _class_names(name: str, given: Any) -> tuple[Id, ...]:
    labels, _ = ids.encode(given, name, len(given))
    require(len(labels) == len(given), f"{name} has a label twice: {ids.listing(given)}")
    check_limit("classes", len(labels), "Each kept row has a probability for every one.")
    return tuple(labels)


CLASS_NAMES = Constraint(
    "a list of the labels of the columns of shipped",
    lambda given: np.ndim(given) == 1 and len(given),
    _class_names,
)


def filled(rows: Rows, means: Any) -> np.ndarray:
    """Return the features with their columns' `means` in any gaps. With None, a gap is an error."""
    if not rows.has_gaps:
        return rows.X
    if means is None:
        row, column = np.argwhere(np.isnan(rows.X))[0].tolist()
        place = f"row {row}, column {rows.schema.describe(column)}"
        raise ValueError(f'X holds NaN in {place}. To allow gaps, set missing="impute" and fit.')
    return np.where(np.isnan(rows.X), means, rows.X)


def read_shipped(shipped: Any, classes: Sequence[Id], rows: int) -> np.ndarray:
    """Return probabilities (rows, classes) that sum to 1. A data frame is matched by name."""
    shares = shipped if type(shipped) is np.ndarray else _as_matrix(shipped, classes)
    if shares.ndim != 2 or len(shares) != rows:
        raise ValueError(f"shipped must have one row for each of {rows}, not shape {shares.shape}")
    if shares.shape[1] != len(classes):
        raise _wrong_width(0, shares.shape[1], classes)
    if shares.dtype.kind not in "biuf":
        shares = pd.to_numeric(shares.ravel(), "coerce").reshape(shares.shape)
    sums = shares.sum(1, float)
    if not (is_sound := are_probabilities(shares, sums)).all():
        row = int(is_sound.argmin())
        raise _not_probabilities(row, shares[row])
    return shares / sums[:, None]


def are_probabilities(shares: Any, sums: Any) -> Any:
    """Mark the rows that are probabilities, given their sums. They may be JAX arrays."""
    return (shares >= 0).all(1) & (abs(sums - 1) <= ROUNDING)


def _as_matrix(shipped: Any, classes: Sequence[Id]) -> np.ndarray:
    if frame := Frame.of(shipped):
        given, names = [*map(str, frame.names)], [*map(str, classes)]
        if sorted(given) == sorted(names):
            return frame.labels()[:, [*map(given.index, names)]]
        complaint = f"the columns of shipped must be {ids.listing(classes)}"
        is_unnamed = frame.names == tuple(range(len(given)))
        require(is_unnamed, f"{complaint}, not {ids.listing(given)}")
        return frame.labels()
    for row, shares in enumerate(shipped if isinstance(shipped, list | tuple) else ()):
        if np.ndim(shares) and len(shares) != len(classes):
            raise _wrong_width(row, len(shares), classes)
    return np.asarray(shipped)


def _wrong_width(row: int, width: int, classes: Sequence[Id]) -> ValueError:
    expected = f"there are {len(classes)} classes: {ids.listing(classes)}"
    return ValueError(f"shipped has {width} columns in row {row}, but {expected}")


def _not_probabilities(row: int, shares: np.ndarray) -> ValueError:
    if np.isnan(shares).any():
        return ValueError(f"shipped holds NaN, or something that is not a number, in row {row}")
    found = f"holds {shares.min():g}" if shares.min() < 0 else f"sums to {shares.sum():g}"
    advice = "Probabilities must be at least 0 and sum to 1, so give logits a softmax"
    return ValueError(f"shipped {found} in row {row}. {advice}.")


def read_labels(y: Any, rows: int, classes: Sequence[Id]) -> ids.Encoded:
    """Return the distinct labels, and each row's position among them or -1 if it has none."""
    given = np.full(rows, None) if y is None else np.asarray(y, object)
    ids.check_one_for_each_row("y", given, rows)
    codes, has_label = np.full(rows, -1), ~pd.isna(given)
    labels, codes[has_label] = ids.encode_labels(given[has_label], has_label.sum(), None)
    ids.check_kinds("y and classes", labels, classes)
    if type(classes[0]) is int:  # A gap turns whole numbers into floats.
        labels = list(map(int, labels))
    for code, label in enumerate(labels):
        if label in (-1, "") and label not in classes:
            refuse_rows(codes == code, f"y is {label!r}. If the answer was let pass, give None")
    return labels, codes


def class_numbers(
    labels: ids.Encoded, rows: Any, shipped: Sequence[Id], added: tuple[Id, ...], room: int
) -> tuple[np.ndarray, tuple[Id, ...]]:
    """Return the class numbers of one person's `rows`, and the classes that they have now added."""
    (names, codes), known = labels, [*shipped, *added]
    numbers = {-1: -1}
    for row, code in zip(rows.tolist(), codes[rows].tolist(), strict=True):
        if code not in numbers:
            if names[code] not in known:
                known.append(names[code])
            if len(known) > len(shipped) + room:
                raise ValueError(
                    f"row {row}: there is no room for the class {names[code]!r}. Beside "
                    f"{ids.listing(shipped)}, a person may add {room}: the setting new_classes."
                )
            numbers[code] = known.index(names[code])
    return np.array([numbers[code] for code in codes[rows].tolist()]), tuple(known[len(shipped) :])
