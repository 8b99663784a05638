"""Read one row that is a dict from names to values, as river gives it."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import listing
from jaxcl.features.encoding import Encoding
from jaxcl.tables.numbers import LARGEST_VALUE
from jaxcl.tables.rows import Rows, expects_only_numbers, read_columns
from jaxcl.tables.schema import Schema, listed


def read_dict(
    x: Any,
    schema: Schema | None,
    encoding: Encoding | None,
    options: Any,
    *,
    sparse: bool,
    grow: bool,
) -> Rows:
    """Check a dict, and convert it to one row.

    Args:
        x: The values by name. Columns without names go by their positions.
        schema: As in `read_rows`.
        encoding: As in `read_rows`.
        options: As in `read_rows`, but `categorical` may name columns that are yet to come.
        sparse: Whether a name that is left out stands for zero. Otherwise that is an error.
        grow: Whether a new name adds a column to the returned schema. Otherwise it is passed over.
    """
    if not isinstance(x, (dict, Mapping)):  # `dict` comes first because it is quick to test.
        raise ValueError(f"x must be a dict from names to values, not {type(x).__name__}")
    old_count = schema.count if schema else 0
    if schema is None or (grow and (sparse or len(x) != old_count)):
        schema = _with_new_names(schema, x)
    if not (schema.count or sparse):
        raise ValueError("x is empty. If a name that is left out stands for zero, set sparse=True.")
    values = _values(x, schema, encoding or Encoding(), sparse)
    if expects_only_numbers(schema, encoding, options):
        try:
            if sum(map(abs, values)) <= LARGEST_VALUE:
                return Rows(np.array([values], float), schema, {}, False)
        except (TypeError, ValueError):
            pass  # Some value is not a number.

    row = np.fromiter(values, object)
    row[pd.isna(row)] = None
    if encoding and schema.count > old_count:  # A new column may hold anything.
        encoding = replace(encoding, blank=encoding.blank.union(range(old_count, schema.count)))
    asked = set(map(str, listed(options.categorical))).intersection(_keys(schema))
    present = SimpleNamespace(
        categorical=asked if schema.names or schema.odd_names else set(map(int, asked)),
        **{name: getattr(options, name) for name in ("missing", "text", "text_model")},
    )
    return read_columns(list(row[:, None]), schema, encoding, present)


def _keys(schema: Schema) -> tuple[str, ...]:
    return schema.names or schema.odd_names or tuple(map(str, range(schema.count)))


def _with_new_names(schema: Schema | None, x: Mapping[Any, Any]) -> Schema:
    given = sorted(x) if all(isinstance(name, int) for name in x) else x
    names = tuple(dict.fromkeys([*(_keys(schema) if schema else ()), *map(str, given)]))
    if schema and len(names) == schema.count:
        return schema
    text = schema.text if schema else None
    has_names = schema is None or schema.names or schema.count == 0
    if has_names and all(isinstance(name, str) for name in x):
        return Schema(len(names), names or None, None, text)
    return Schema(len(names), None, names, text)


def _values(x: Mapping[Any, Any], schema: Schema, encoding: Encoding, sparse: bool) -> list[Any]:
    keys = _keys(schema)
    if not schema.names:
        x = {str(name): value for name, value in x.items()}
    if sparse:  # Zero is not a category, so among categories a name that is left out is a gap.
        gaps = {keys[column]: None for column in (*encoding.categories, *encoding.blank)}
        return [x.get(key, gaps.get(key, 0)) for key in keys]
    try:
        return [x[key] for key in keys]
    except KeyError:
        raise ValueError(
            f"x lacks {listing(key for key in keys if key not in x)}. For a gap give None; "
            "or if a name that is left out stands for zero, set sparse=True."
        ) from None
