"""A problem: which contrasts there are, and the inner products from which their errors follow.

With M the matrix of cell means, and Sigma_k and n_k cell k's covariance and rows, the paper's
G = M'M is `gram`, its H_k = M' Sigma_k M is `spread`, and its tr(Sigma_l Sigma_k) / n_l is `noise`.
Once these exist, no work depends on the number of features.

Cells are numbered `task * classes + class`. A contrast's *slots* are the cells whose means it
combines, so it has one label for each slot.

Two of the inner products are biased when they are estimated. The squared length of a mean is too
large by tr(Sigma) / n, and tr(Sigma^2) by about tr(Sigma)^2 / n. `problem` corrects both.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.arrays import divide
from jaxcl._core.checks import check_choice, require
from jaxcl._core.choices import CONTRASTS, CORRECTIONS, PRIORS, SPANS
from jaxcl._core.containers import container, static
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import as_float, einsum, matmul
from jaxcl._core.shapes import broadcast, check_shape

FEWEST_ROWS = 3  # A cell with fewer rows borrows the pooled covariance.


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

    def side_mix(self, counts: Array) -> Array:
        """Return each class's share (contrasts, tasks, 2, classes) of each side's rows."""
        rows = counts[None, :, None] * self.sides(counts.shape[1])[:, None]
        return divide(rows, rows.sum(-1, keepdims=True))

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
        emphasised = self.counts if self.emphasis is None else self.counts * self.emphasis
        rows, weights = (self.layout.side_counts(each) for each in (self.counts, emphasised))
        if pooled:
            rows, weights = rows.sum(1), weights.sum(1)
        priors = self.layout.side_priors(rows)
        return priors if self.emphasis is None else proportions(priors * divide(weights, rows))


def pairs(classes: int) -> np.ndarray:
    """Return the two classes of every pair (pairs, 2), in the order of the contrasts."""
    return np.stack(np.triu_indices(classes, 1), 1, dtype=np.int32)


def pair_cells(tasks: int, classes: int) -> np.ndarray:
    """Return the cells of every pair (pairs, 2 * tasks), task by task."""
    cells = classes * np.arange(tasks, dtype=np.int32)[:, None] + pairs(classes)[:, None, :]
    return cells.reshape(-1, 2 * tasks)


def proportions(sizes: Array, axis: int | None = -1) -> Array:
    """Scale non-negative sizes to sum to one along an axis. If all are zero, they stay zero."""
    total = sizes.sum(axis, keepdims=True)
    return sizes / jnp.where(total > 0, total, 1)


@any_mesh
@functools.partial(jax.jit, static_argnames=("span", "contrasts", "priors", "correction"))
def problem(
    cells: stats.Cells,
    span: str = "pair",
    *,
    contrasts: str = "one-vs-one",
    priors: str = "equal",
    correction: str = "trace",
    half: stats.Cells | None = None,
) -> Problem:
    """Estimate a problem from the statistics of some rows.

    Args:
        cells: The statistics, from `stats.update`, of at least two classes.
        span: Which means a pair of classes may combine: those of its own cells (`"pair"`, the
            default, as in the paper), or those of `"all"` cells, which is more accurate.
        contrasts: `"one-vs-one"`, the default, has a contrast for each pair of classes.
            `"one-vs-all"` has one for each class, and always spans all cells.
        priors: How much the two sides of a contrast count: `"equal"`, the default, or by their
            `"counts"` of rows. Weighted rows count by their weights.
        correction: How to remove the bias of a mean's squared length. `"trace"`, the default,
            subtracts the covariance's trace over the rows. `"halves"` multiplies the means of two
            halves of the rows, as the paper does. `"none"` corrects nothing.
        half: Only for `"halves"`: the statistics of about half of the same rows.

    Returns:
        A `Problem`, which is differentiable with respect to the statistics.

    Example:
        >>> X = jax.random.normal(jax.random.key(0), (60, 4))
        >>> cells = stats.update(stats.init(1, 3, 4), X, jnp.arange(60) % 3, 0)
        >>> problem(cells).cell_index.tolist()  # three pairs of classes
        [[0, 1], [0, 2], [1, 2]]
    """
    check_choice("correction", correction, CORRECTIONS)
    if (correction == "halves") != (half is not None):
        raise ValueError('half must be given with correction="halves", and only then')
    features = cells.means.shape[-1]
    counts, freedom = stats.effective_rows(cells), stats.freedom(cells).ravel()
    scatter = stats.covariances(cells).reshape(-1, features, features) * freedom[:, None, None]
    borrows = freedom < FEWEST_ROWS - 1
    scatter = jnp.where(borrows[:, None, None], scatter.sum(0), scatter)
    freedom = jnp.where(borrows, freedom.sum(), freedom)
    covariances = scatter / jnp.maximum(freedom, 1)[:, None, None]
    traces, products = jnp.trace(covariances, axis1=1, axis2=2), _trace_products(covariances)

    bias = jnp.zeros_like(counts)
    if correction != "none":
        # tr(Sigma_k Sigma_l) is too large wherever both factors are the same estimate.
        n = jnp.maximum(freedom, 2)
        squares = n**2 / ((n - 1) * (n + 2)) * (jnp.diag(products) - traces**2 / n)
        squares = jnp.maximum(squares, traces**2 / features)  # No covariance has less.
        same = jnp.eye(len(n), dtype=bool) | (borrows[:, None] & borrows)
        products = jnp.where(same, squares, products)
        cell_traces = jnp.repeat(traces, counts.size // len(traces)).reshape(counts.shape)
        bias = jnp.where(counts > 0, cell_traces / jnp.maximum(counts, 1), 0)
    if half is not None:
        bias = _bias_by_halves(cells, half, bias)

    scheme = ContrastScheme(span, contrasts, priors)
    biased = _assemble(cells.means, covariances, counts, products, scheme)
    gram = biased.gram - jnp.diag(bias.ravel())
    emphasis = cells.typical if priors == "counts" else None
    return replace(biased, gram=gram, estimated=True, emphasis=emphasis)


def _bias_by_halves(cells: stats.Cells, half: stats.Cells, otherwise: Array) -> Array:
    """Return by how much each mean's squared length exceeds the product of its halves' means."""
    tasks, classes, features = cells.means.shape
    check_shape("half", half.means, tasks=tasks, classes=classes, features=features)
    rest = jnp.where(cells.counts > half.counts, cells.weights - half.weights, 0)
    offset = half.means - cells.means
    other = -offset * divide(half.weights, rest)[..., None]
    # |mean|^2 - (mean + offset) . (mean + other), expanded so that nothing large cancels.
    bias = -(cells.means * (offset + other) + offset * other).sum(-1)
    return jnp.where((half.weights > 0) & (rest > 0), bias, otherwise)


@any_mesh
@functools.partial(jax.jit, static_argnames=("span", "contrasts", "priors"))
def population(
    means: ArrayLike,
    covariances: ArrayLike,
    counts: ArrayLike,
    span: str = "pair",
    *,
    contrasts: str = "one-vs-one",
    priors: str = "equal",
) -> Problem:
    """Make the problem that training sets of given sizes pose, when the true parameters are known.

    Args:
        means: The cells' true means (tasks, classes, features).
        covariances: Their true covariances. The shape must broadcast to (tasks, classes, features,
            features), so one matrix serves all cells.
        counts: Each cell's number of training rows (tasks, classes), or 0 if it is absent.
        span: Which means a pair may combine: `"pair"`, the default, or `"all"`. See `problem`.
        contrasts: `"one-vs-one"`, the default, or `"one-vs-all"`.
        priors: Whether a contrast's sides are `"equal"`, the default, or weighted by `"counts"`.

    Returns:
        A `Problem`, which is differentiable with respect to the means and covariances.
    """
    means = as_float(means)
    covariances, counts = jnp.asarray(covariances, means.dtype), jnp.asarray(counts, means.dtype)
    check_shape("means", means, tasks=None, classes=None, features=None)
    tasks, classes, features = means.shape
    check_shape("counts", counts, tasks=tasks, classes=classes)
    square = covariances.shape[-2:] == (features, features)
    require(square, f"covariances must be {features} by {features}, not {covariances.shape}")
    sizes = {"tasks": tasks, "classes": classes, "rows": features, "columns": features}
    each = broadcast("covariances", covariances, **sizes)
    # A covariance that serves all cells, or all of a task's, is kept only once.
    by_class = covariances.ndim > 2 and covariances.shape[-3] > 1
    covariances = (each if by_class else covariances).reshape(-1, features, features)
    used = (counts > 0).reshape(len(covariances), -1).any(1)
    covariances = jnp.where(used[:, None, None], covariances, 0)
    scheme = ContrastScheme(span, contrasts, priors)
    return _assemble(means, covariances, counts, _trace_products(covariances), scheme)


def _trace_products(covariances: Array) -> Array:
    """Return tr(Sigma_k Sigma_l) for every two covariances."""
    flat = covariances.reshape(len(covariances), -1)
    return matmul(flat, flat.T)


def _assemble(
    means: Array, covariances: Array, counts: Array, products: Array, scheme: ContrastScheme
) -> Problem:
    """Take the inner products. There is a covariance for each cell, each task, or all cells."""
    tasks, classes = counts.shape
    require(classes >= 2, "a problem needs at least two classes")
    flat = jnp.where(counts[..., None] > 0, means, 0).reshape(counts.size, -1)
    group = np.arange(counts.size) // (counts.size // len(covariances))  # each cell's covariance
    kept = group if len(covariances) > 1 else group[:1]

    def projected(covariance: Array) -> Array:
        return matmul(matmul(flat, covariance), flat.T)

    if not scheme.own_span:
        spread = lax.map(projected, covariances)[kept]
    elif len(covariances) == counts.size:
        spread = _pair_spreads(flat, covariances, tasks, classes)
    else:
        cells = pair_cells(tasks, classes)
        blocks = lax.map(lambda x: projected(x)[cells[:, :, None], cells[:, None, :]], covariances)
        spread = blocks.swapaxes(0, 1)[:, group[cells[0]] if len(covariances) > 1 else kept]
    noise = products[np.ix_(kept, group)] * divide(1, counts.ravel())
    owner = jnp.indices(counts.shape, jnp.int32)[0]
    return Problem(counts, flat, matmul(flat, flat.T), spread, noise, owner, scheme, False, tasks)


def _pair_spreads(means: Array, covariances: Array, tasks: int, classes: int) -> Array:
    """Return each pair's block of its own cells' H_k. All of every H_k would be cells^3 numbers."""
    cells, both = pair_cells(tasks, classes), pairs(classes)
    by_class = np.stack([cells[(both == own).any(1)] for own in range(classes)])

    def for_its_pairs(cell: tuple[Array, Array]) -> Array:
        covariance, slots = cell  # The slots are those of each pair that the cell's class is in.
        return einsum("psd,prd->psr", matmul(means, covariance)[slots], means[slots])

    blocks = lax.map(for_its_pairs, (covariances, jnp.tile(by_class, (tasks, 1, 1))))
    # Among the pairs of class a, the pair (a, b) is number b - 1. Among b's it is number a.
    return blocks[cells, np.tile(both[:, ::-1] - [1, 0], tasks)]
