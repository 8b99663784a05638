"""A row as river gives it: a dict from names to numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcl._host.ids import listing
from jaxcl.estimators._columns import LARGEST_VALUE, Columns


def _names(columns: Columns) -> tuple[str, ...]:
    """Columns without names go by their positions."""
    return columns.names or columns.spelled or tuple(map(str, range(columns.count)))


def _check_is_dict(x: Any) -> None:
    if not isinstance(x, dict | Mapping):
        raise ValueError(f"x must be a dict from names to numbers, not {type(x).__name__}")


def columns_with(x: Mapping[Any, Any], known: Columns | None) -> Columns:
    """The known columns, and then the row's new ones."""
    _check_is_dict(x)
    old = _names(known) if known else ()
    named = all(isinstance(name, str) for name in x) and (known is None or known.names)
    given = sorted(x) if all(isinstance(name, int) for name in x) else x
    names = tuple(dict.fromkeys([*old, *map(str, given)]))
    if known and len(names) == known.count:
        return known
    if not names:
        raise ValueError("x is empty, and the first row must have a column")
    return Columns(len(names), names) if named else Columns(len(names), None, names)


def read_row(x: Mapping[Any, Any], columns: Columns, sparse: bool) -> np.ndarray:
    """The values of these columns. Any others are passed over."""
    _check_is_dict(x)
    names = _names(columns)
    if not columns.names:
        x = {str(name): value for name, value in x.items()}
    try:
        values = [x.get(name, 0) for name in names] if sparse else [x[name] for name in names]
    except KeyError:
        raise ValueError(
            f"x lacks {listing(name for name in names if name not in x)}. "
            "If a name that is left out stands for zero, set sparse=True."
        ) from None
    if _are_usable(values):
        return np.array(values, float)
    name, value = next(
        each for each in zip(names, values, strict=True) if not _are_usable(each[1:])
    )
    raise ValueError(
        f"x holds {value!r} in column {name!r}. "
        f"Values must be numbers, finite and at most {LARGEST_VALUE:g} in size."
    )


def _are_usable(values: Any) -> bool:
    try:
        return sum(map(abs, values)) <= LARGEST_VALUE or all(
            abs(x) <= LARGEST_VALUE for x in values
        )
    except (TypeError, ValueError):
        return False
