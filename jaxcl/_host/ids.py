"""Check and number ids: labels, and the names of tasks, users and batches.

An id is kept as it was given. All of a model's labels must be of one kind, and so must all its
tasks or users. Otherwise `7` and `"7"` would silently be two things, and `1` and `True` one.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.notices import FloatIdsWarning, warn

Id = Any  # text, a number or a boolean; None is the task or user of rows that name none
Encoded = tuple[list[Id], np.ndarray]  # the distinct ids, and each row's position among them
NAMES_SHOWN = 8  # in a message
FEW = 256  # Up to this many values, Python's own dict numbers them faster than pandas.


def _kind(value: Id) -> str:
    return "text" if isinstance(value, str) else "boolean" if isinstance(value, bool) else "number"


def plain(value: Any, name: str) -> Id:
    """Return an id as a Python scalar, which can be saved, or refuse it."""
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufU" else value
    if value is not None and not isinstance(value, (str, int, float)):
        raise ValueError(f"{name} must be text, numbers or booleans, not {type(value).__name__}")
    if isinstance(value, float) and not np.isfinite(value):
        raise ValueError(f"{name} contains {'NaN' if np.isnan(value) else 'infinity'}")
    return value


def check_kinds(name: str, new: Iterable[Id], known: Iterable[Id] = ()) -> None:
    """Refuse a mixture such as `7` and `"7"`, which would silently be two things."""
    by_type = {type(value): value for value in (*known, *new) if value is not None}
    if len(by_type) < 2:
        return
    examples = {_kind(value): value for value in by_type.values()}
    if len(examples) > 1:
        found = " and ".join(f"{kind} ({value!r})" for kind, value in examples.items())
        raise ValueError(f"{name} would mix {found}. Convert them to one kind.")


def check_one_for_each_row(name: str, x: np.ndarray, rows: int) -> None:
    """Refuse an argument whose shape is not (rows,)."""
    if x.shape != (rows,):
        raise ValueError(f"{name} must have one value for each of {rows} rows, not shape {x.shape}")


def factorize(array: np.ndarray) -> tuple[np.ndarray, Any]:
    """Do what `pandas.factorize` does, but quickly for a few values."""
    if len(array) > FEW or array.dtype.kind not in "biufUO":
        return pd.factorize(array)
    if array.dtype.kind in "fO":
        array = np.where(pd.isna(array), np.array(None), array)
    values = array.tolist()
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    code = {value: position for position, value in enumerate(distinct)} | {None: -1}
    return np.fromiter(map(code.__getitem__, values), np.intp), distinct


def encode(values: Any, name: str, rows: int) -> Encoded:
    """Return the distinct ids in order of appearance, and each row's position among them.

    `values` is one id for all rows, or one for each. `name` is what a refusal calls it.
    """
    if values is None or type(values) in (int, str) or np.ndim(values) == 0:
        value = values.item() if hasattr(values, "shape") and values.dtype.kind != "M" else values
        return [plain(value, name)] * (rows > 0), np.zeros(rows, np.intp)
    # A list stays objects, or NumPy would turn 7 beside "7" into text.
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    check_one_for_each_row(name, array, rows)
    try:
        codes, distinct = factorize(array)
    except TypeError:
        raise ValueError(f"{name} must be text, numbers or booleans, not lists of them") from None
    if array.dtype.kind not in "biuU" and (codes < 0).any():
        raise ValueError(f"{name} is missing (None or NaN) in row {int(codes.argmin())}")
    if array.dtype.kind in "iu":  # Thousands of users are often numbered, and need no check.
        return np.asarray(distinct, array.dtype).tolist(), codes
    ids = [plain(value, name) for value in distinct]
    # Hashing takes True for 1, so look at every type that is there. Text hides nothing.
    if array.dtype == object and not all(isinstance(each, str) for each in ids):
        check_kinds(name, [plain(value, name) for value in {type(v): v for v in array}.values()])
    return ids, codes


def encode_owners(values: Any, name: str, rows: int, known: Iterable[Id]) -> Encoded:
    """Encode task or user ids, which must be of the same kind as some that are `known`.

    Floats get a warning, since scikit-learn takes weights in that place.
    """
    ids, codes = encode(values, name, rows)
    check_kinds(name, ids, known)
    if ids and isinstance(ids[0], float) and np.ndim(values):
        message = (
            f"{name} holds floats ({listing(ids, 3)}), and each is taken for the id of a {name}. "
            "If they are weights, pass them as sample_weight=. If not, give integers or text."
        )
        warn(FloatIdsWarning(message))
    return ids, codes


def encode_labels(y: Any, rows: int, estimator: object) -> Encoded:
    """Encode class labels, and refuse others with the messages that scikit-learn gives."""
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None")
    y = y if isinstance(y, list | tuple) else np.asarray(y)
    if np.ndim(y) != 1:
        from sklearn.utils.validation import column_or_1d  # `jaxcl predict` starts without it.

        y = column_or_1d(y, warn=True)
    labels, codes = encode(y, "y", rows)
    for label in labels:
        if isinstance(label, float) and not label.is_integer():
            raise ValueError(f"Unknown label type: continuous. y holds {label}, which is no class.")
    return labels, codes


def ordered(ids: Iterable[Id]) -> list[Id]:
    """Sort ids, with None first."""
    return sorted(ids, key=lambda value: (value is not None, value))


def positions_in(some: Iterable[Id], known: Collection[Id]) -> np.ndarray:
    """Return each id's position among the known ones, or -1."""
    position = dict(zip(known, range(len(known)), strict=True))
    return np.array([position.get(each, -1) for each in some], np.int64)


def as_array(ids: Collection[Id]) -> np.ndarray:
    """Return the ids as an array that gives each of them back unchanged."""
    array = np.array(list(ids))
    exact = array.dtype.kind != "U" and array.tolist() == list(ids)
    return array if exact else np.array(list(ids), object)


def listing(ids: Iterable[Id], most: int = NAMES_SHOWN) -> str:
    """List the first few ids, for a message."""
    ids = list(ids)
    more = f" and {len(ids) - most:,} more" if len(ids) > most else ""
    return ", ".join(map(repr, ids[:most])) + more if ids else "none"


def check_known(name: str, asked: Iterable[Id], known: Collection[Id], advice: str = "") -> None:
    """Refuse ids that are not among the known ones."""
    if new := [value for value in asked if value not in known]:
        raise ValueError(f"unknown {name} {listing(new)}; the model has {listing(known)}{advice}")


def check_saved(name: str, ids: Collection[Id]) -> None:
    """Refuse a file's list of ids, unless they are different ids of one kind."""
    if len({plain(value, f"its {name}") for value in ids}) < len(ids):
        raise ValueError(f"its {name} repeat")
    check_kinds(f"its {name}", ids)
