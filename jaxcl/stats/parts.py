"""A *part* is the rows of one cell that fell in one fold. This is all of it but its scatter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl.stats.scatter import picked

PARTS_AT_ONCE = 1024
SAFE_TO_CUBE = (1e-9, 1e9)  # in float32
FAINT = 1e-30  # Less than this nearly underflows float32.


class Part(NamedTuple):
    """Each column's first three moments, and the rows' weights."""

    rows: int
    mean: np.ndarray  # float64, so that a large offset costs no precision
    mean_weight: float = 1.0  # of its rows
    typical: float = 1.0  # the weighted mean of its rows' weights
    # (2, features): each column's standard deviation, and its third moment over its second.
    # One row has none, and nor has a part of which some was learned before format 3.
    shape: np.ndarray | None = None

    @property
    def weight(self) -> float:
        """The sum of its rows' weights."""
        return self.rows * self.mean_weight

    @property
    def has_shape(self) -> bool:
        """Whether its columns' second and third moments are known."""
        return self.shape is not None or abs(self.rows) == 1

    @property
    def ends(self) -> np.ndarray:
        """(2, features): the only two values that a column could take and have these moments.

        Their distance is the column's *span*: its range if it is binary, nearly that for a pixel,
        and two standard deviations if it is symmetric. Unlike a range, it can be unlearned.
        """
        deviation, lean = np.zeros((2, 1)) if self.shape is None else self.shape.astype(float)
        return self.mean + (lean + np.array([[-1], [1]]) * np.hypot(2 * deviation, lean)) / 2

    def times(self, factor: float) -> "Part":
        """The part with every row's weight multiplied."""
        if factor == 1:
            return self
        return self._replace(mean_weight=self.mean_weight * factor, typical=self.typical * factor)

    def with_columns(self, order: np.ndarray) -> "Part":
        """The part with its columns rearranged, as by `picked`."""
        shape = None if self.shape is None else picked(self.shape, order)
        return self._replace(mean=picked(self.mean, order), shape=shape)


def shape_of(second: np.ndarray, third: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """A part's `shape`, from central moments in this unit."""
    shape = unit * np.array([np.sqrt(np.maximum(second, 0)), divide(third, second)], float)
    return shape if ((shape[0] > 0) & (shape[0] < FAINT)).any() else shape.astype(np.float32)


def pooled(parts: Sequence[Part]) -> Part:
    """All these parts' rows as one. A part whose `rows` are negative is taken away."""
    if len(parts) > PARTS_AT_ONCE:
        starts = range(0, len(parts), PARTS_AT_ONCE)
        return pooled([pooled(parts[start : start + PARTS_AT_ONCE]) for start in starts])
    rows, weights = sum(part.rows for part in parts), np.array([part.weight for part in parts])
    shares, anchor = weights / weights.sum(), parts[int(weights.argmax())].mean
    offsets = np.array([part.mean - anchor for part in parts])
    shift, typical = shares @ offsets, float(shares @ [part.typical for part in parts])
    whole = Part(rows, anchor + shift, float(weights.sum()) / rows, typical)
    if rows == 1 or not all(part.has_shape for part in parts):
        return whole
    none = np.zeros((2, len(anchor)))
    deviations, leans = np.stack([none if p.shape is None else p.shape for p in parts], 1)
    unit = np.maximum(np.abs(offsets), deviations).max(0)  # Cubes could overflow or vanish.
    offsets, deviations, leans = np.array([offsets - shift, deviations, leans]) / (
        unit + (unit == 0)
    )
    second = shares @ (deviations**2 + offsets**2)
    third = shares @ (deviations**2 * (leans + 3 * offsets) + offsets**2 * offsets)
    return whole._replace(shape=shape_of(second, third, unit))


def centred(
    rows: np.ndarray, weights: np.ndarray | None, copies: np.ndarray | None, width: np.ndarray
) -> tuple[np.ndarray, Part]:
    """A factor of some rows' scatter, made in place, and their part.

    Each row may stand for several `copies`, which share its weight. `width` is each column's range.
    """
    shares = np.full(len(rows), 1 / len(rows)) if weights is None else weights / weights.sum()
    # The mean is taken off in two passes, so that an offset costs no precision.
    rough, narrow = rows[shares.argmax()].copy(), shares.astype(rows.dtype)
    rows -= rough
    rest = narrow @ rows
    rows -= rest
    part = Part(len(rows) if copies is None else int(copies.sum()), rough + rest.astype(float))
    if part.rows > 1:
        is_safe = SAFE_TO_CUBE[0] < width.min() and width.max() < SAFE_TO_CUBE[1]
        unit, scaled = (np.ones(1), rows) if is_safe else (width, rows / width)
        powers = scaled * scaled
        second = narrow @ powers
        powers *= scaled
        part = part._replace(shape=shape_of(second, narrow @ powers, unit))
    if weights is not None:
        rows *= np.sqrt(weights)[:, None]
        typical = float(shares @ (weights if copies is None else weights / copies))
        part = part._replace(mean_weight=float(weights.sum()) / part.rows, typical=typical)
    return rows, part
