"""A store as moments: numbered in sorted order, with columns centred and scaled by their span."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxcl._core.codes import numbered, positions, rows_by_code
from jaxcl._host.ids import Id, ordered
from jaxcl.stats import columns, editing, wild
from jaxcl.stats.batch import Expansion, Key
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import FORMS, Store

FEW_ROWS, FEWEST_ROWS, EVIDENCE = 20, 10, 8
Statistics = Any


def unlikeness(variances: np.ndarray, freedom: float) -> float:
    """From 0 if columns with these variances within classes seem to share a unit, to 1 if not."""
    logs = np.log(variances[variances > 0])
    if freedom == 0 or len(logs) < 2:
        return 0.0
    noise = 2 / freedom + 3 / freedom**2  # about the variance of the log of a sample variance
    excess = max(float(logs.var(ddof=1)) - noise, 0)
    return excess / (excess + EVIDENCE * noise)


@dataclass(frozen=True)
class KeptRows:
    """Real rows, in the moments' units: a fair sample of each cell's."""

    X: np.ndarray
    part: np.ndarray
    weight: np.ndarray  # of all the rows that each stands for
    own_weight: np.ndarray  # with which it was learned
    number: np.ndarray  # by which `without` knows it
    # The moments without some of them, and the parts that are left; if they can be taken out.
    without: Callable[[np.ndarray], tuple[Moments, np.ndarray]] | None


class View:
    """The units and the class numbers in which rules see rows."""

    def __init__(
        self,
        store: Store,
        classes: Sequence[Id],
        emphasis: Callable[[Key], float] = lambda _: 1,
        scaled: np.ndarray | None = None,
    ) -> None:
        """A part's say in the units is its weight times its `emphasis`.

        If only some features are to be `scaled`, the store is the kernel rule's, and none is wild.
        """
        self._class_number, self._whole = positions(classes), store
        store, keys, far = (
            self._tamed(store) if scaled is None else (store, self._sorted(store), set())
        )
        self._store, self._keys = store, keys
        heeded = [key for key in keys if emphasis(key) > 0] or keys
        heeded = [key for key in heeded if key not in far] or heeded
        self.centre, scale = columns.centre_and_scale(store, heeded, emphasis)
        limits = store.extremes({key[1] for key in heeded})
        # A column that never varied says nothing, whatever it holds later.
        varies = columns.varying(store, heeded, limits) & (scale > 0)
        scale = np.where(scale > 0, scale, 1)
        few = scaled is None and _are_few(store, heeded)
        if few and varies.any():
            # A few rows' span is mostly chance, or else just what tells the classes apart.
            squares = columns.by_class(store, heeded)
            share = unlikeness(squares.within[varies], squares.freedom)
            scale = scale**share * scale[varies].max() ** (1 - share)
        scale = scale if scaled is None else np.where(scaled, scale, 1)
        self.scale: np.ndarray = scale.astype(store.dtype)
        self.gain: np.ndarray = np.where(varies, 1 / self.scale, 0).astype(store.dtype)
        self.moments, self.fold, self.rows = self._folds(store, keys)
        self.form, self.few = store.form, few
        self.kept: KeptRows | None = None

    def with_rows(self, sample: Sample, expand: Expansion, *, independent: bool) -> "View":
        """The folds, with these of their rows. Only `independent` ones may be left out alone."""
        store = self._store
        inexact = store.form == "low_rank" and any(
            x.diagonal is not None for x in store.scatters.values()
        )
        alone = independent and store is self._whole and not inexact
        view = copy.copy(self)
        view.kept = self._kept(store, self._keys, sample, expand, alone)
        return view

    def folds_of(self, other: Store, sample: Sample, expand: Expansion) -> "View":
        """Another store with some of these classes, and its rows, in these units."""
        store, keys, _ = self._tamed(other)
        view = copy.copy(self)
        view.kept = self._kept(store, keys, sample, expand, alone=False)
        view.moments, view.fold, view.rows = self._folds(store, keys)
        view.form, view.few = store.form, False
        return view

    def traces(self) -> np.ndarray:
        """Of each part's own covariance, in these units; NaN where it is not known."""
        parts = map(self._store.parts.__getitem__, self._keys)
        return np.array(
            [
                np.nan
                if x.shape is None
                else np.square(x.shape[0] * self.gain).sum() * x.rows / (x.rows - 1)
                for x in parts
            ]
        )

    def standardised(self, features: np.ndarray) -> np.ndarray:
        """Rows' features in these units."""
        return ((features - self.centre) * self.gain).astype(np.float32)

    def _sorted(self, store: Store) -> list[Key]:
        """By task, class and fold."""
        task_number, class_number = positions(ordered(store.limits)), self._class_number
        return sorted(store.parts, key=lambda k: (task_number[k[1]], class_number[k[2]], k[0]))

    def _tamed(self, store: Store) -> tuple[Store, list[Key], set[Key]]:
        """As `wild.tamed`, with the keys sorted."""
        keys = self._sorted(store)
        store, far = wild.tamed(store, keys)
        return store, [key for key in keys if key in store.parts], far

    def _kept(
        self, store: Store, keys: list[Key], sample: Sample, expand: Expansion, alone: bool
    ) -> KeptRows | None:
        if sample.rows < FEWEST_ROWS:
            return None
        batch, position = sample.as_batch(), positions(keys)
        assert batch.weights is not None
        part = np.full(len(batch.X), -1)
        for key, rows in batch.rows_of.items():
            part[rows] = position.get(key, -1)  # A wild fold's rows go with it.
        number = np.flatnonzero(part >= 0)
        _, cell = numbered([key[1:] for key in keys])
        weights = batch.weights[number]
        whole = np.bincount(cell, [store.parts[key].weight for key in keys])
        its_cell = cell[part[number]]
        stands_for = weights * whole[its_cell] / np.bincount(its_cell, weights)[its_cell]

        def without(rows: np.ndarray) -> tuple[Moments, np.ndarray]:
            rows_of = {keys[at]: rows[own] for at, own in rows_by_code(part[rows])}
            rest = editing.without_rows(
                store, replace(batch, rows_of=rows_of), expand, checked=False
            )
            left = np.flatnonzero([key in rest.parts for key in keys])
            rest = replace(rest, limits=store.limits)  # Tasks keep their numbers.
            return self._folds(rest, [keys[at] for at in left])[0], left

        X = self.standardised(expand(batch.X[number]))
        return KeptRows(X, part[number], stands_for, weights, number, without if alone else None)

    def _folds(self, store: Store, keys: list[Key]) -> tuple[Any, ...]:
        task_number = positions(ordered(store.limits))
        parts, classes = [store.parts[key] for key in keys], len(self._class_number)
        by_part = [
            task_number[task] * classes + self._class_number[label] for _, task, label in keys
        ]
        codes, cell = np.unique(by_part, return_inverse=True)
        means = np.empty((len(keys), store.features), self.gain.dtype)
        for row, part in zip(means, parts, strict=True):
            np.subtract(part.mean, self.centre, out=row, casting="unsafe")
        means *= self.gain
        groups, group = numbered([store.group(key) for key in keys])
        moments = Moments(
            weights=np.array([part.weight for part in parts], np.float32),
            counts=np.array([part.weight / part.typical for part in parts], np.float32).clip(1),
            means=means.astype(np.float32, copy=False),
            cell=cell,
            codes=codes,
            group=group,
            multipliers=np.ones(len(groups), np.float32),
            scatters=Ragged.of([store.scatters[each] for each in groups], self.scale, self.gain),
            tasks=len(task_number),
            classes=classes,
            own_scatters=FORMS[store.form] == "cell",
            unbiased=True,
        )
        fold, rows = np.array([key[0] for key in keys]), np.array([part.rows for part in parts])
        return moments, fold, rows


def _are_few(store: Store, keys: list[Key]) -> bool:
    classes = len({key[2] for key in keys})
    copies = len(keys) == classes and not columns.within_parts(store, keys).any()
    return copies or sum(store.parts[key].rows for key in keys) <= FEW_ROWS * classes
