"""Gaps among numbers. In a store each holds its column's *fill*, and has a flag that is one.

A new fill adds a multiple of the flag to the column. That is linear, so the statistics can follow
it exactly, and a store can always hold the mean of the values that were given, in whatever order.
Its limits are those of the given values alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl._host.ids import Id
from jaxcl.stats.batch import Batch
from jaxcl.stats.parts import Part, shape_of
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import Group, Store

NOTHING = 1e-12  # A smaller share of a part's weight is rounding.


class Gaps(NamedTuple):
    """Each is (columns with gaps,)."""

    columns: np.ndarray
    flags: np.ndarray  # the features that mark them
    fill: np.ndarray

    def given(self, part: Part) -> np.ndarray:
        """The share of a part's weight that is not in gaps."""
        share = 1 - part.mean[self.flags]
        return np.where(share > NOTHING, share, 0)

    def limits(self, store: Store) -> dict[Id, np.ndarray]:
        """Each task's least and greatest given values, or NaN if it has none."""
        given: dict[Id, np.ndarray] = defaultdict(lambda: np.zeros(len(self.columns)))
        for key, part in store.parts.items():
            given[key[1]] += self.given(part)
        return {
            task: np.where(share > 0, store.limits[task][:, self.columns], np.nan)
            for task, share in given.items()
        }


class Values(NamedTuple):
    """Of those given in each column with gaps."""

    weight: np.ndarray
    mean: np.ndarray

    @staticmethod
    def in_store(store: Store, gaps: Gaps) -> "Values":
        """A part's mean is off by as much as its gaps pull it toward the fill."""
        parts = list(store.parts.values())
        if not parts:
            return Values(0 * gaps.fill, 0 * gaps.fill)
        weight = sum(part.weight * gaps.given(part) for part in parts)
        offset = sum(part.weight * (part.mean[gaps.columns] - gaps.fill) for part in parts)
        limits = np.concatenate(list(gaps.limits(store).values()))
        mean = gaps.fill + divide(offset, weight)
        mean = np.fmin(np.fmax(mean, np.fmin.reduce(limits)), np.fmax.reduce(limits))
        return Values(np.asarray(weight), mean)

    @staticmethod
    def in_batch(batch: Batch, columns: np.ndarray) -> "Values":
        """Of the rows that it lists."""
        rows = np.concatenate(list(batch.rows_of.values()))
        X = batch.X[np.ix_(rows, columns)].astype(float)
        weights = ~np.isnan(X) * (1.0 if batch.weights is None else batch.weights[rows, None])
        return Values(weights.sum(0), mean_of(Values(weights, np.nan_to_num(X))))


def mean_of(*values: Values) -> np.ndarray:
    """Of them all: exact if they agree, and zero if there are none."""
    weights, means = (np.vstack(each) for each in zip(*values, strict=True))
    anchor = np.take_along_axis(means, weights.argmax(0)[None], 0)[0] * weights.any(0)
    return anchor + divide((weights * (means - anchor)).sum(0), weights.sum(0))


def refilled(store: Store, gaps: Gaps, fill: np.ndarray) -> Store:
    """The statistics that another fill would have given."""
    parts, scatters, step = dict(store.parts), dict(store.scatters), fill - gaps.fill
    growth: dict[Group, np.ndarray] = defaultdict(lambda: np.zeros(len(step)))
    for key, part in store.parts.items():
        if (step * part.mean[gaps.flags]).any():
            parts[key], grown = _moved(part, gaps, fill)
            growth[store.group(key)] += part.weight * grown
    for group, grown in growth.items():
        scatters[group] = _sheared(scatters[group], gaps, step, grown)
    return _limited(replace(store, parts=parts, scatters=scatters), gaps, fill, gaps.limits(store))


def after_learning(before: Store, after: Store, batch: Batch, gaps: Gaps) -> Store:
    """Take the fill out of the limits again."""
    limits = gaps.limits(before)
    for (_, task, _), rows in batch.rows_of.items():
        X = np.vstack([batch.X[np.ix_(rows, gaps.columns)], *limits.get(task, ())])
        limits[task] = np.array([np.fmin.reduce(X), np.fmax.reduce(X)], float)
    return _limited(after, gaps, gaps.fill, limits)


def after_merging(both: Sequence[Store], after: Store, gaps: Gaps) -> Store:
    """Likewise."""
    each, limits = [gaps.limits(store) for store in both], {}
    for task in after.limits:
        X = np.vstack([own[task] for own in each if task in own])
        limits[task] = np.array([np.fmin.reduce(X), np.fmax.reduce(X)])
    return _limited(after, gaps, gaps.fill, limits)


def _limited(store: Store, gaps: Gaps, fill: np.ndarray, given: dict[Id, np.ndarray]) -> Store:
    limits = {task: each.copy() for task, each in store.limits.items()}
    for task, each in limits.items():
        each[:, gaps.columns] = np.where(np.isnan(given[task]), fill, given[task])
    return replace(store, limits=limits)


def _moved(part: Part, gaps: Gaps, fill: np.ndarray) -> tuple[Part, np.ndarray]:
    """The part with another fill, and how much that adds to each column's variance."""
    share, mean = 1 - gaps.given(part), part.mean.copy()
    old, new = gaps.fill - mean[gaps.columns], fill - mean[gaps.columns]
    shift, squares, cubes = (share * (new**power - old**power) for power in (1, 2, 3))
    mean[gaps.columns] = np.where(share < 1, mean[gaps.columns] + shift, fill)
    grown = (squares - shift**2) * (share < 1)
    if part.shape is None:
        return part._replace(mean=mean), grown
    shape = part.shape.astype(float)
    deviation, lean = shape[:, gaps.columns]
    third = deviation**2 * lean + cubes - 3 * shift * (deviation**2 + squares) + 2 * shift**3
    shape[:, gaps.columns] = shape_of(deviation**2 + grown, third, np.ones(1)) * (share < 1)
    return part._replace(mean=mean, shape=shape.astype(part.shape.dtype)), grown


def _sheared(scatter: Scatter, gaps: Gaps, step: np.ndarray, grown: np.ndarray) -> Scatter:
    columns, flags = gaps.columns, gaps.flags
    factor, full, diagonal = scatter.factor.copy(), scatter.full, scatter.diagonal
    factor[:, columns] += step * factor[:, flags]
    if full is not None:
        full = full.copy()
        full[:, columns] += step * full[:, flags]
        full[columns] += step[:, None] * full[flags]
        full[columns, columns] = full[columns, columns].clip(0)
    if diagonal is not None:  # It has lost how a column goes with its flag, but the means tell.
        rest = scatter.variances(columns) + grown - Scatter(factor, full).variances(columns)
        diagonal = diagonal.copy()
        diagonal[columns] = rest.clip(0)
    return Scatter(factor, full, diagonal)
