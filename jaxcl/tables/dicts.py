"""A row as river gives it: a dict from names to values."""

from collections.abc import Mapping
from typing import Any

from jaxcl._host.ids import listing
from jaxcl.features.encoding import Encoding
from jaxcl.tables.columns import LARGEST_VALUE, Columns
from jaxcl.tables.reading import Reading, listed


def _names(columns: Columns) -> tuple[str, ...]:
    """Columns without names go by their positions."""
    return columns.names or columns.spelled or tuple(map(str, range(columns.count)))


def _check_is_dict(x: Any) -> None:
    if not isinstance(x, dict | Mapping):
        raise ValueError(f"x must be a dict from names to values, not {type(x).__name__}")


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
    text = known.text if known else None
    return Columns(len(names), names if named else None, None if named else names, text)


def values(x: Mapping[Any, Any], columns: Columns, sparse: bool, encoding: Encoding) -> list[Any]:
    """Those of these columns. Any others are passed over."""
    _check_is_dict(x)
    names = _names(columns)
    if not columns.names:
        x = {str(name): value for name, value in x.items()}
    if sparse:  # Zero is no category.
        gaps = {names[at]: None for at in (*encoding.categories, *encoding.blank)}
        return [x.get(name, gaps.get(name, 0)) for name in names]
    try:
        return [x[name] for name in names]
    except KeyError:
        raise ValueError(
            f"x lacks {listing(name for name in names if name not in x)}. For a gap give None; "
            "or if a name that is left out stands for zero, set sparse=True."
        ) from None


def present(options: Reading, columns: Columns) -> Reading:
    """For a dict, `categorical` holds keys, of which some may be yet to come."""
    keys = set(map(str, listed(options.categorical)))
    named = columns.names or columns.spelled
    found = [name if named else int(name) for name in _names(columns) if name in keys]
    return options._replace(categorical=found or None)


def are_numbers(values: list[Any]) -> bool:
    """Whether they are plain ones, which need no more reading."""
    try:
        return bool(sum(map(abs, values)) <= LARGEST_VALUE)
    except (TypeError, ValueError):
        return False
