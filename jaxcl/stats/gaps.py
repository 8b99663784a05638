"""Gaps among numbers. In a store, a gap holds its column's *fill*, and a *flag* feature marks it.

Changing a fill adds a multiple of the flag to the column. That is linear, so the statistics can
follow it exactly. A rule can therefore always have the mean of the given values as the fill,
whatever order the rows came in. In the same way a fill code, which is stored as a gap with a flag
of its own, can be made a number again.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from jaxcl._core.arrays import divide, segment_sum
from jaxcl._core.containers import container
from jaxcl.stats import wild
from jaxcl.stats.batch import RowsByPart
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import Part, Store, pooled, spread_of, task_of

NOTHING = 1e-12  # A smaller share of a part's weight is rounding.

Given = tuple[np.ndarray, np.ndarray]  # for each column: the weight and the mean of given values


def mean_of(*sources: Given) -> np.ndarray:
    """Pool means. The result is exact if they agree, and zero if they have no weight."""
    weights, means = (np.vstack(each) for each in zip(*sources, strict=True))
    anchor = np.take_along_axis(means, weights.argmax(0)[None], 0)[0] * weights.any(0)
    return anchor + divide((weights * (means - anchor)).sum(0), weights.sum(0))


@container
class Gaps:
    """The columns of numbers that have had gaps, the positions of their flags, and their fills."""

    columns: np.ndarray
    flags: np.ndarray
    fill: np.ndarray

    def given_in_batch(self, batch: RowsByPart) -> Given:
        """Summarise the values that are not gaps, among the rows that a batch lists."""
        rows = np.concatenate(list(batch.rows_of.values()))
        X = batch.X[np.ix_(rows, self.columns)].astype(float)
        weights = ~np.isnan(X) * (1.0 if batch.weights is None else batch.weights[rows, None])
        return weights.sum(0), mean_of((weights, np.nan_to_num(X)))

    def given_in_store(self, store: Store) -> Given:
        """Summarise the values that were not gaps, among a store's rows."""
        if not store.parts:
            return 0 * self.fill, self.fill
        weight = store.weights @ _share_given(store.means(self.flags))
        # Gaps add nothing to the sum of the distances from the fill.
        mean = self.fill + divide(store.weights @ (store.means(self.columns) - self.fill), weight)
        least, greatest = store.extremes()[:, self.columns]
        return weight, np.fmin(np.fmax(mean, least), greatest)

    def mean_and_span(self, store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, the span and about the number of each feature's given values.

        Wild folds do not count. A store from before file format 3 gives ranges for spans.
        """
        store = self.without_wild_folds(store)[1]
        whole, share = pooled(store.ordered), np.ones(store.features)
        share[self.columns] = _share_given(whole.mean[self.flags])
        if whole.spread is None:
            return whole.mean, np.nan_to_num(np.ptp(store.extremes(), axis=0)), share * whole.rows
        deviation, lean = whole.spread.astype(float)
        return whole.mean, np.hypot(divide(2 * deviation, share**0.5), lean), share * whole.rows

    def without_wild_folds(self, store: Store) -> tuple[np.ndarray, Store]:
        """Set wild folds aside. Return the mean fill of the others, and their store with that fill.

        One wild value moves a mean fill so far that every fold which has gaps looks wild too. So
        the folds are judged with another fill: the median of the parts' means.
        """
        gaps = self
        if len(wild.suspect_columns(store)):
            shares = np.ma.masked_equal(_share_given(store.means(self.flags)), 0)
            offsets = (store.means(self.columns) - self.fill) / shares
            gaps = replace(self, fill=self.fill + np.ma.median(offsets, 0).filled(0))
            store, lone = wild.without_wild_folds(self.refilled(store, gaps.fill))
            store = (
                store.only(np.setdiff1d(store.keys, lone)) if len(lone) < len(store.keys) else store
            )
        fill = mean_of(gaps.given_in_store(store))
        return fill, gaps.refilled(store, fill)

    def as_values(self, store: Store, values: np.ndarray) -> Store:
        """Return the store whose flagged cells hold these values, which then set limits too."""
        limits = {task: each.copy() for task, each in store.limits.items()}
        shares = segment_sum(store.means(self.flags), task_of(store.keys), max(limits) + 1)
        for task, each in limits.items():
            (least, greatest), own = each[:, self.columns], np.where(shares[task], values, np.nan)
            each[:, self.columns] = np.fmin(least, own), np.fmax(greatest, own)
        return replace(self.refilled(store, values), limits=limits)

    def without_stale_limits(self, store: Store) -> Store:
        """Return the store with no limits for a column in which a task now has only gaps."""
        shares = _share_given(store.means(self.flags))
        given = segment_sum(shares, task_of(store.keys), max(store.limits) + 1)
        limits = {task: each.copy() for task, each in store.limits.items()}
        for task, each in limits.items():
            each[:, self.columns[given[task] == 0]] = np.nan
        return replace(store, limits=limits)

    def refilled(self, store: Store, fill: np.ndarray) -> Store:
        """Return the store that this other fill would have given."""
        parts, scatters, step = dict(store.parts), dict(store.scatters), fill - self.fill
        growth: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(step)))
        for key, part in store.parts.items():
            if (step * part.mean[self.flags]).any():
                parts[key], grown = self._refilled_part(part, fill)
                growth[store.group(key)] += part.weight * grown
        for group, grown in growth.items():
            scatters[group] = self._refilled_scatter(scatters[group], step, grown)
        return replace(store, parts=parts, scatters=scatters)

    def _refilled_part(self, part: Part, fill: np.ndarray) -> tuple[Part, np.ndarray]:
        """Return the part with another fill, and how much that adds to each column's variance."""
        columns, mean = self.columns, part.mean.copy()
        share = 1 - _share_given(mean[self.flags])
        old, new = self.fill - mean[columns], fill - mean[columns]
        shift, squares, cubes = (share * (new**power - old**power) for power in (1, 2, 3))
        mean[columns] = np.where(share < 1, mean[columns] + shift, fill)
        grown = (squares - shift**2) * (share < 1)
        if part.spread is None:
            return replace(part, mean=mean), grown
        spread = part.spread.copy()
        deviation, lean = spread[:, columns].astype(float)
        third = deviation**2 * lean + cubes - 3 * shift * (deviation**2 + squares) + 2 * shift**3
        spread[:, columns] = spread_of(deviation**2 + grown, third, 1) * (share < 1)
        return replace(part, mean=mean, spread=spread), grown

    def _refilled_scatter(self, scatter: Scatter, step: np.ndarray, grown: np.ndarray) -> Scatter:
        columns, flags = self.columns, self.flags
        factor, full, diagonal = scatter.factor.copy(), scatter.full, scatter.diagonal
        factor[:, columns] += step * factor[:, flags]
        if full is not None:
            full = full.copy()
            full[:, columns] += step * full[:, flags]
            full[columns] += step[:, None] * full[flags]
            full[columns, columns] = full[columns, columns].clip(0)
        if diagonal is not None:  # It has lost how a column goes with its flag, but `grown` tells.
            rest = scatter.variances(columns) + grown - Scatter(factor, full).variances(columns)
            diagonal = diagonal.copy()
            diagonal[columns] = rest.clip(0)
        return Scatter(factor, full, diagonal)


def _share_given(flags: np.ndarray) -> np.ndarray:
    return np.where(1 - flags > NOTHING, 1 - flags, 0)
