"""Bring arrays to a few bounded sizes, because JAX compiles a program again for each new shape."""

import numpy as np


def bucket(size: int, least: int = 1, ratio: int = 2) -> int:
    """Return the first of `least`, `least * ratio`, `least * ratio**2`, ... that holds `size`."""
    while least < size:
        least *= ratio
    return least


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """Return an array whose first axis is filled up to `length` with zeros."""
    if len(array) == length:
        return array
    result = np.zeros((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


def thinned(array: np.ndarray, most: int) -> np.ndarray:
    """Return at most `most` of an array's rows, evenly spaced from its first to its last."""
    return array[np.linspace(0, len(array) - 1, min(most, len(array))).astype(int)]
