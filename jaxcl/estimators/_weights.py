"""Weights as users give them: by row, by task id and by label."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from jaxcl.tables.batch import MOST_WEIGHT, read_weights
from jaxcl.tables.numbers import LARGEST_VALUE

LEAST_WEIGHT = 1 / MOST_WEIGHT  # A smaller one counts as zero.


def read_sample_weight(sample_weight: Any, X: np.ndarray) -> np.ndarray | None:
    """`read_weights`, for rows whose weighted squares are to be summed."""
    weights = read_weights(sample_weight, len(X))
    if weights is None:
        return None
    if (bad := np.sqrt(weights) * np.maximum(X.max(1), -X.min(1)) > LARGEST_VALUE).any():
        raise ValueError(
            f"sample_weight {weights[bad.argmax()]:g} is too large for the values in row "
            f"{bad.argmax()}. Scale all weights down: only their ratios matter."
        )
    return np.where(weights < LEAST_WEIGHT, 0, weights)


def check_numbers(name: str, values: Any, role: str) -> None:
    """Refuse anything but a mapping of ids to finite numbers that are not negative."""
    if not isinstance(values, Mapping):
        raise ValueError(f"{name} must map {role} ids to numbers, not be a {type(values).__name__}")
    for key, value in values.items():
        if not (isinstance(value, Real) and 0 <= float(value) < np.inf):
            raise ValueError(
                f"{name} must be finite and not negative, but {role} {key!r} has {value!r}"
            )


def check_class_weight(class_weight: Any) -> None:
    """Refuse anything but None, `"balanced"` or a number for some labels."""
    if isinstance(class_weight, Mapping):
        check_numbers("class_weight", class_weight, "class")
    elif not (
        class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced")
    ):
        raise ValueError(
            f"class_weight must be None, 'balanced' or a mapping of labels to numbers, "
            f"not {class_weight!r}"
        )
