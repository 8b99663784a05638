"""Number things 0, 1, 2, ..., and group rows by those codes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np


def positions(values: Iterable[Hashable]) -> dict[Any, int]:
    """Map each value to its position."""
    return {value: position for position, value in enumerate(values)}


def numbered(values: Sequence[Hashable]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values in order of appearance, and each value's position among them."""
    position = positions(dict.fromkeys(values))
    return list(position), np.array([position[value] for value in values])


def rows_by_code(codes: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
    """Yield each code that occurs, with the rows that have it, in their order."""
    order = np.argsort(codes, kind="stable")
    distinct, starts = np.unique(codes[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def ranks(codes: np.ndarray) -> np.ndarray:
    """Count, for each row, the earlier rows that have the same code."""
    order, rank = np.argsort(codes, kind="stable"), np.empty(len(codes), int)
    rank[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return rank
