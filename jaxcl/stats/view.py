"""A store as the rules see it: `Moments` of centred and scaled columns, without wild folds.

The functions at the end say which columns vary, and what each is centred on and divided by.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jax.dtypes import bfloat16

from jaxcl._core import empirical
from jaxcl._core.codes import numbered, positions, rows_by_code
from jaxcl._core.containers import container
from jaxcl.stats import editing, wild
from jaxcl.stats.moments import Moments, Ragged
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import CELL, FOLD, TINY, Store, label_of, pooled, task_of, widths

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
        copies: How often a row came, on average, if many rows are duplicates.
    """

    store: Store
    classes: int
    centre: np.ndarray
    scale: np.ndarray
    gain: np.ndarray
    few: bool
    kept: KeptRows | None = None
    copies: float = 1.0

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
        factors = factors if factors.any() else factors + 1
        heeded = (factors > 0) & ~np.isin(store.keys, lone)
        heeded = heeded if heeded.any() else factors > 0
        some = store if heeded.all() else store.only(store.keys[heeded])

        centre, scale = _centre_and_span(some, factors[heeded])
        varies = _varying(some) & (scale > 0)  # Otherwise it says nothing, whatever comes.
        scale = np.where(scale > 0, scale, 1)
        few = scaled is None and _has_few_rows(some)
        if few and varies.any():
            scale = _scale_for_few_rows(some, scale, varies)
        is_tiny = widths(store.extremes()).min() < TINY
        is_tiny |= any(each.dtype == np.float64 for each in store.scatters.values())
        dtype = np.float64 if is_tiny else np.float32
        scale = np.where(True if scaled is None else scaled, scale, 1).astype(dtype)
        return View(store, classes, centre, scale, varies / scale, few)

    @functools.cached_property
    def moments(self) -> Moments:
        """The parts' statistics in these units, with the weights that the rows came with."""
        store, typical = self.store, np.array([part.typical for part in self.store.ordered])
        cells = task_of(store.keys) * self.classes + label_of(store.keys)
        codes, cell = np.unique(cells, return_inverse=True)
        groups, group = numbered(store.group(store.keys).tolist())
        scatters, scale, gain = [store.scatters[each] for each in groups], self.scale, self.gain
        # Scatters in float64 are copied into units that suit float32.
        if gain.dtype == np.float64 or any(each.dtype == np.float64 for each in scatters):
            scatters = [each.standardised(gain) for each in scatters]
            scale, gain = np.ones(len(gain), np.float32), (gain > 0).astype(np.float32)
        return Moments(
            weights=store.weights.astype(np.float32),
            counts=(store.weights / typical).astype(np.float32).clip(1),
            means=np.array([self.standardised(part.mean) for part in store.ordered]),
            cell=cell,
            codes=codes,
            group=group,
            multipliers=np.ones(len(groups), np.float32),
            scatters=Ragged(scatters, scale, gain),
            tasks=len(store.limits),
            classes=self.classes,
            own_scatters=store.form in ("cell", "low_rank"),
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

    def with_rows(self, sample: Sample, expand: Callable, *, removable: bool) -> "View":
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


def _centre_and_span(store: Store, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and span, with each part's weight multiplied by its factor.

    A store that began before file format 3 knows no spans, and gives ranges in their place.
    """
    whole = pooled([part.times(x) for part, x in zip(store.ordered, factors.tolist(), strict=True)])
    if whole.spread is None:
        return whole.mean, np.ptp(store.extremes(), axis=0)
    return whole.mean, np.hypot(2 * whole.spread[0].astype(float), whole.spread[1])


def _has_few_rows(store: Store) -> bool:
    """Tell whether there are few rows for each class, or only copies of one row."""
    classes = len(np.unique(label_of(store.keys)))
    only_copies = len(store.parts) == classes and not store.variances().any()
    return only_copies or bool(store.rows.sum() <= empirical.FEW_ROWS * classes)


def _scale_for_few_rows(store: Store, span: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """Scale all columns alike, except as far as their variances show that their units differ.

    The span of a few rows is mostly chance, or else is just what tells the classes apart.
    """
    within = wild.squares_by_class(store)[0]
    logs = np.log(within[varies & (within > 0)])
    freedom, share = store.rows.sum() - len(np.unique(label_of(store.keys))), 0.0
    if freedom and len(logs) > 1:
        noise = 2 / freedom + 3 / freedom**2  # about the variance of the log of a sample variance
        excess = max(logs.var(ddof=1) - noise, 0)
        share = excess / (excess + empirical.EVIDENCE_OF_UNITS * noise)
    return span**share * span[varies].max() ** (1 - share)


def _varying(store: Store) -> np.ndarray:
    """Mark the columns that vary. One number that was rounded in two ways does not count."""
    least, greatest = limits = store.extremes()
    size, width = np.abs(limits).max(0), greatest - least
    varies = width > 4 * np.finfo(float).eps * size
    narrow = np.flatnonzero(varies & (width < size / 2**7))
    # A limit that looks like the other one rounded may also be a round origin, with real values
    # just beside it. Then some rows lie strictly between the limits.
    if some := [column for column in narrow if _is_rounding(*limits[:, column])]:
        means = store.means(some)
        inside = store.weights @ ((means - least[some]) * (greatest[some] - means))
        inside -= store.variances(some)  # This leaves the sum of (x - least) * (greatest - x).
        varies[some] = inside > 1e-4 * store.weights.sum() * width[some] ** 2
    return varies


def _is_rounding(least: float, greatest: float) -> bool:
    """Tell whether one number is the other in a narrower type, or printed with fewer digits."""
    for exact, rounded in ((least, greatest), (greatest, least)):
        with np.errstate(over="ignore"):
            typed = [float(dtype(exact)) for dtype in (np.float32, np.float16)]
        if rounded != float(f"{rounded:.3g}"):  # A round number is close to others by chance.
            typed += [float(bfloat16(exact)), *(float(f"{exact:.{n}g}") for n in range(6, 15))]
        if rounded in typed and exact != round(exact):
            return True
    return False
