"""A problem: which contrasts there are, and the inner products from which their errors follow.

With M the matrix of cell means, and Sigma_k and n_k cell k's covariance and rows, the paper's
G = M'M is `gram`, its H_k = M' Sigma_k M is `spread`, and its tr(Sigma_l Sigma_k) / n_l is `noise`.
Once these exist, no work depends on the number of features.

Cells are numbered `task * classes + class`. A contrast's *slots* are the cells whose means it
combines, so it has one label for each slot.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.arrays import divide
from jaxcl._core.checks import check_choice
from jaxcl._core.choices import CONTRASTS, PRIORS, SPANS
from jaxcl._core.containers import container, static


@container
class ContrastScheme:
    """Which contrasts there are, and which cells each may combine: the options of `problem`."""

    span: str = static()
    contrasts: str = static()
    priors: str = static()

    def __post_init__(self) -> None:
        check_choice("span", self.span, SPANS)
        check_choice("contrasts", self.contrasts, CONTRASTS)
        check_choice("priors", self.priors, PRIORS)

    @property
    def one_vs_all(self) -> bool:
        """Whether each contrast sets one class against the rest."""
        return self.contrasts == "one-vs-all"

    @property
    def own_span(self) -> bool:
        """Whether a contrast's slots are the cells of its own pair, and not all cells."""
        return self.span == "pair" and not self.one_vs_all

    def sides(self, classes: int) -> np.ndarray:
        """Return a mask (contrasts, 2, classes) of the classes on each side of each contrast."""
        each = np.eye(classes, dtype=bool)
        return np.stack([each, ~each], 1) if self.one_vs_all else each[pairs(classes)]

    def side_counts(self, counts: Array) -> Array:
        """Sum the cells' rows (tasks, classes) into each side's rows (contrasts, tasks, 2)."""
        if self.one_vs_all:
            return jnp.stack([counts, counts.sum(-1, keepdims=True) - counts], -1).swapaxes(-2, -3)
        return counts[..., pairs(counts.shape[-1])].swapaxes(-2, -3)

    def side_priors(self, rows: Array) -> Array:
        """Turn the rows on each side (..., 2) into the sides' priors."""
        return proportions(rows if self.priors == "counts" else (rows > 0).astype(rows.dtype))


@container
class Problem:
    """All that is needed to predict every contrast's errors from its labels.

    Get one from `problem` or `population`. Only `cell_index` and `valid` are public.
    """

    counts: Array  # (tasks, classes)
    means: Array  # (cells, features)
    gram: Array  # (cells, cells)
    # In the next two, an axis of length 1 means that all cells share one covariance.
    spread: Array  # (pairs, slots or 1, slots, slots) in own spans, else (cells or 1, cells, cells)
    noise: Array  # (cells or 1, cells)
    # Which task weight applies to each cell (tasks, classes). Usually it is that of the cell's row,
    # but the estimator lets tasks that have no class in common share a row.
    owner: Array
    layout: ContrastScheme
    estimated: bool = static()  # whether it comes from data, so that `spread` includes `noise`
    tasks: int = static()  # the number of task weights
    emphasis: Array | None = None  # (tasks, classes) a factor for each cell's prior

    @property
    def slots(self) -> np.ndarray:
        """The cell in each slot (contrasts, slots), whether or not it has rows."""
        tasks, classes = self.counts.shape[-2:]
        if self.layout.own_span:
            return pair_cells(tasks, classes)
        contrasts = classes if self.layout.one_vs_all else len(pairs(classes))
        return np.broadcast_to(np.arange(tasks * classes, dtype="i4"), (contrasts, tasks * classes))

    @property
    def cell_index(self) -> Array:
        """The cell of each label (contrasts, slots): `task * classes + class`, or -1 if empty."""
        counts = self.counts.reshape(*self.counts.shape[:-2], -1)
        return jnp.where(counts[..., self.slots] > 0, self.slots, -1)

    @property
    def valid(self) -> Array:
        """Whether each task has rows on both sides of each contrast (contrasts, tasks)."""
        return (self.layout.side_counts(self.counts) > 0).all(-1)

    @property
    def side_owners(self) -> Array:
        """Which task weight applies to each side (contrasts, tasks, 2)."""
        tasks, classes = self.counts.shape
        if self.layout.one_vs_all:
            return jnp.broadcast_to(self.owner[:, :1], (classes, tasks, 2))
        return self.owner[:, pairs(classes)].swapaxes(0, 1)

    def priors(self, *, pooled: bool = False) -> Array:
        """Return the sides' priors (contrasts, tasks, 2), or (contrasts, 2) for `pooled` tasks."""

        def by_side(values: Array) -> Array:
            sums = self.layout.side_counts(values)
            return sums.sum(1) if pooled else sums

        rows = by_side(self.counts)
        priors = self.layout.side_priors(rows)
        if self.emphasis is None:
            return priors
        sizes = priors * divide(by_side(self.counts * self.emphasis), rows)
        return divide(sizes, sizes.sum(-1, keepdims=True))


def pairs(classes: int) -> np.ndarray:
    """Return the two classes of every pair (pairs, 2), in the order of the contrasts."""
    return np.array(list(itertools.combinations(range(classes), 2)), np.int32).reshape(-1, 2)


def pair_cells(tasks: int, classes: int) -> np.ndarray:
    """Return the cells of every pair (pairs, 2 * tasks), task by task."""
    cells = classes * np.arange(tasks, dtype=np.int32)[:, None] + pairs(classes)[:, None, :]
    return cells.reshape(-1, 2 * tasks)


def proportions(sizes: Array, axis: int | None = -1) -> Array:
    """Scale non-negative sizes to sum to one along an axis. If all are zero, they stay zero."""
    total = sizes.sum(axis, keepdims=True)
    return sizes / jnp.where(total > 0, total, 1)
