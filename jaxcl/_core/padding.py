"""Few shapes, so that few programs are compiled."""

import numpy as np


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
