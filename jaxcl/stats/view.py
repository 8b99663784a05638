"""A store as the rules see it: `Moments` of centred and scaled columns, without wild folds."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxcl._core.codes import numbered, positions, rows_by_code
from jaxcl._core.containers import container
from jaxcl.stats import columns, editing, wild
from jaxcl.stats.batch import Expansion
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import CELL, FOLD, FORMS, LABEL, TINY, Store, label_of, task_of, widths

FEWEST_KEPT_ROWS = 10  # Fewer measure nothing.


@container
class KeptRows:
    """A fair sample of each cell's real rows, in the units of a view.

    Attributes:
        X: (rows, features).
        part: Each row's position among the view's parts.
        weight: The weight of all the rows that each stands for.
        own_weight: The weight that each was learned with.
        number: What `without` knows each row by.
        without: Takes some rows' numbers. Returns the moments of all other rows, and the positions
            of the parts that remain. It is None if rows cannot be left out one by one.
    """

    X: np.ndarray
    part: np.ndarray
    weight: np.ndarray
    own_weight: np.ndarray
    number: np.ndarray
    without: Callable[[np.ndarray], tuple[Moments, np.ndarray]] | None


@container
class View:
    """A store, with the units in which to read it.

    Attributes:
        store: The statistics, in the columns' own units.
        classes: The number of classes, including any that have no rows.
        centre: What is subtracted from each column.
        scale: What each column is then divided by.
        gain: The inverse of `scale`, or zero for a column that is ignored.
        few: Whether there are only a few rows for each class.
        kept: Real rows to judge rules on, if there are any.
    """

    store: Store
    classes: int
    centre: np.ndarray
    scale: np.ndarray
    gain: np.ndarray
    few: bool
    kept: KeptRows | None = None

    @staticmethod
    def of(
        store: Store,
        classes: int,
        task_weights: np.ndarray | None = None,
        class_weights: np.ndarray | None = None,
        scaled: np.ndarray | None = None,
    ) -> "View":
        """Set wild folds aside, centre the columns, and scale each by its span.

        The weights bear on the centre and the scale, but not on the `moments`. The kernel rule's
        store gives `scaled`, which marks the only features to scale. None of its folds is wild.
        """
        store, lone = wild.without_wild_folds(store) if scaled is None else (store, store.keys[:0])
        factors = np.ones(len(store.keys))
        factors *= 1 if task_weights is None else task_weights[task_of(store.keys)]
        factors *= 1 if class_weights is None else class_weights[label_of(store.keys)]
        factors += not factors.any()
        heeded = (factors > 0) & ~np.isin(store.keys, lone)
        heeded = heeded if heeded.any() else factors > 0
        some = store if heeded.all() else store.only(store.keys[heeded])

        centre, scale = columns.centre_and_span(some, factors[heeded])
        varies = columns.varying(some) & (scale > 0)  # Otherwise it says nothing, whatever comes.
        scale = np.where(scale > 0, scale, 1)
        few = scaled is None and columns.has_few_rows(some)
        if few and varies.any():
            scale = columns.scale_for_few_rows(some, scale, varies)
        is_tiny = widths(store.extremes()).min() < TINY
        is_wide = any(each.dtype == np.float64 for each in store.scatters.values())
        dtype = np.float64 if is_tiny or is_wide else np.float32
        scale = np.where(True if scaled is None else scaled, scale, 1).astype(dtype)
        return View(store, classes, centre, scale, varies / scale, few)

    @functools.cached_property
    def moments(self) -> Moments:
        """The parts' statistics in these units, with the weights that the rows came with."""
        store, typical = self.store, np.array([part.typical for part in self.store.ordered])
        cells = task_of(store.keys) * self.classes + label_of(store.keys)
        codes, cell = np.unique(cells, return_inverse=True)
        means = np.empty((len(cell), store.features), self.gain.dtype)
        for row, part in zip(means, store.ordered, strict=True):
            np.subtract(part.mean, self.centre, out=row, casting="unsafe")
        means *= self.gain
        groups, group = numbered(store.group(store.keys).tolist())
        return Moments(
            weights=store.weights.astype(np.float32),
            counts=(store.weights / typical).astype(np.float32).clip(1),
            means=means.astype(np.float32, copy=False),
            cell=cell,
            codes=codes,
            group=group,
            multipliers=np.ones(len(groups), np.float32),
            scatters=Ragged.of([store.scatters[each] for each in groups], self.scale, self.gain),
            tasks=len(store.limits),
            classes=self.classes,
            own_scatters=bool(FORMS[store.form] & LABEL),
            unbiased=True,
        )

    @property
    def fold(self) -> np.ndarray:
        """Each part's fold."""
        return self.store.keys & FOLD

    def standardised(self, features: np.ndarray) -> np.ndarray:
        """Convert rows' features to these units."""
        return ((features - self.centre) * self.gain).astype(np.float32)

    def traces(self) -> np.ndarray:
        """Return the trace of each part's own covariance, or NaN where it is not known."""
        traces = np.full(len(self.store.parts), np.nan)
        for at, part in enumerate(self.store.ordered):
            if part.spread is not None:
                traces[at] = np.square(part.spread[0] * self.gain).sum() / (1 - 1 / part.rows)
        return traces

    def with_rows(self, sample: Sample, expand: Expansion, *, removable: bool) -> "View":
        """Return the view with a sample of its rows, which may be `removable` one by one."""
        if sample.rows < FEWEST_KEPT_ROWS:
            return replace(self, kept=None)
        store, batch = self.store, sample.as_batch()
        assert batch.weights is not None
        position, part = positions(store.keys.tolist()), np.empty(len(batch.X), int)
        for key, rows in batch.rows_of.items():
            part[rows] = position.get(key, -1)  # A wild fold's rows go with it.
        number = np.flatnonzero(part >= 0)
        _, cell = np.unique(store.keys & CELL, return_inverse=True)
        own, its_cell = batch.weights[number], cell[part[number]]
        of_cell, of_kept = np.bincount(cell, store.weights), np.bincount(its_cell, own)
        weight = own * of_cell[its_cell] / of_kept[its_cell]

        def without(rows: np.ndarray) -> tuple[Moments, np.ndarray]:
            rows_of = {int(store.keys[at]): rows[some] for at, some in rows_by_code(part[rows])}
            gone = replace(batch, rows_of=rows_of)
            rest = editing.without_rows(store, gone, expand, known=True)
            return replace(self, store=rest).moments, np.searchsorted(store.keys, rest.keys)

        if store.form == "low_rank":  # Rows cannot leave a scatter that has been cut short.
            removable &= all(each.diagonal is None for each in store.scatters.values())
        X = self.standardised(expand(batch.X[number]))
        kept = KeptRows(X, part[number], weight, own, number, without if removable else None)
        return replace(self, kept=kept)
