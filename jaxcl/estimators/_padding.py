"""Few shapes, so that few programs are compiled."""

from collections.abc import Callable
from typing import Any

import numpy as np

FEW_ROWS, MANY_ROWS = 16, 256  # the only two lengths that rules are compiled for


def bucket(size: int, least: int = 1, ratio: int = 2) -> int:
    """The first of `least`, `least * ratio`, ... that holds `size`."""
    while least < size:
        least *= ratio
    return least


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """An array with zeros added along its first axis."""
    if len(array) == length:
        return array
    result = np.zeros((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


def by_chunks(function: Callable[[np.ndarray], Any], X: np.ndarray, axis: int = 0) -> np.ndarray:
    """Apply a compiled function to any number of rows; they lie along `axis` of its result."""
    length = FEW_ROWS if len(X) <= 2 * FEW_ROWS else MANY_ROWS
    starts = range(0, max(len(X), 1), length)
    parts = [function(padded(X[start : start + length], length)) for start in starts]
    return np.concatenate(parts, axis)[(slice(None),) * axis + (slice(len(X)),)]
