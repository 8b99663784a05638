"""A set of contrasts, reduced to inner products: once these exist, nothing depends on the features.

With M the matrix of cell means and Sigma_k cell k's covariance, the paper's G is `gram`, its
H_k = M' Sigma_k M is `spread`, and its tr(Sigma_l Sigma_k) / n_l is `noise`.
"""

import functools
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.arrays import divide
from jaxcl._core.checks import check_choice
from jaxcl._core.choices import CONTRASTS, CORRECTIONS, PRIORS, SPANS
from jaxcl._core.containers import container, static
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import as_float, einsum, matmul
from jaxcl._core.shapes import check_shape

FEWEST_ROWS = 3  # A cell with fewer borrows the pooled covariance.


@container
class Layout:
    """Which contrasts there are, and which cells each may combine."""

    span: str = static()
    contrasts: str = static()
    priors: str = static()

    def __post_init__(self) -> None:
        check_choice("span", self.span, SPANS)
        check_choice("contrasts", self.contrasts, CONTRASTS)
        check_choice("priors", self.priors, PRIORS)

    @property
    def one_vs_all(self) -> bool:
        """Whether each contrast is one class against the rest."""
        return self.contrasts == "one-vs-all"

    @property
    def own_span(self) -> bool:
        """Whether each contrast has slots of its own. The cells of one-vs-all are all cells."""
        return self.span == "pair" and not self.one_vs_all

    def sides(self, classes: int) -> np.ndarray:
        """(contrasts, 2, classes): which classes stand on each side."""
        each = np.eye(classes, dtype=bool)
        return np.stack([each, ~each], 1) if self.one_vs_all else each[pairs(classes)]


def pairs(classes: int) -> np.ndarray:
    """(pairs, 2): the classes of every pair."""
    return np.array(list(itertools.combinations(range(classes), 2)), np.int32).reshape(-1, 2)


def pair_cells(tasks: int, classes: int) -> np.ndarray:
    """(pairs, 2 * tasks): each pair's cells, numbered `task * classes + class`."""
    cells = classes * np.arange(tasks, dtype=np.int32)[:, None] + pairs(classes)[:, None, :]
    return cells.reshape(-1, 2 * tasks)


@container
class Problem:
    """Every contrast's score moments, as functions of its labels.

    `cell_index` and `valid` are public.
    """

    counts: Array  # (tasks, classes)
    means: Array  # (cells, features)
    gram: Array  # (cells, cells)
    spread: Array  # (pairs, slots or 1, slots, slots) in own spans, else (cells or 1, cells, cells)
    noise: Array  # (cells or 1, cells)
    owner: Array  # (tasks, classes) whose weight each cell takes, if not its row's
    layout: Layout
    estimated: bool = static()  # If so, `spread` already holds `noise` in expectation.
    tasks: int = static()  # the number of task weights
    emphasis: Array | None = None  # (tasks, classes) what each cell's prior is multiplied by

    @property
    def slots(self) -> np.ndarray:
        """(contrasts, slots): the cell in each slot, empty or not."""
        tasks, classes = self.counts.shape[-2:]
        if self.layout.own_span:
            return pair_cells(tasks, classes)
        contrasts = classes if self.layout.one_vs_all else len(pairs(classes))
        cells = np.arange(tasks * classes, dtype=np.int32)
        return np.broadcast_to(cells, (contrasts, len(cells)))

    @property
    def cell_index(self) -> Array:
        """(contrasts, slots): each slot's cell, `task * classes + class`, or -1 for padding."""
        counts = self.counts.reshape(*self.counts.shape[:-2], -1)
        return jnp.where(counts[..., self.slots] > 0, self.slots, -1)

    @property
    def valid(self) -> Array:
        """(contrasts, tasks): whether the task has rows on both sides."""
        return (side_counts(self.layout, self.counts) > 0).all(-1)


def side_counts(layout: Layout, counts: Array) -> Array:
    """(contrasts, tasks, 2): the rows on each side."""
    if layout.one_vs_all:
        return jnp.stack([counts, counts.sum(-1, keepdims=True) - counts], -1).swapaxes(-2, -3)
    return counts[..., pairs(counts.shape[-1])].swapaxes(-2, -3)


@any_mesh
def problem(
    cells: stats.Cells,
    span: str = "pair",
    *,
    contrasts: str = "one-vs-one",
    priors: str = "equal",
    correction: str = "trace",
    half: stats.Cells | None = None,
) -> Problem:
    """Estimate a problem from data.

    Args:
        cells: The statistics.
        span: A pair's direction combines its own cells' means (`"pair"`, as published) or `"all"`.
        contrasts: `"one-vs-one"`, or `"one-vs-all"`, which always spans all cells.
        priors: The sides of a contrast count as `"equal"`, or by their `"counts"`, which for
            weighted rows are their weights.
        correction: How to remove the bias of a mean's squared length: subtract `"trace"` / rows,
            multiply the means of two `"halves"` as the paper does, or `"none"`.
        half: For `"halves"`: the statistics of about half of the same rows.
    """
    check_choice("correction", correction, CORRECTIONS)
    if (correction == "halves") != (half is not None):
        raise ValueError('half must be given with correction="halves", and only then')
    if half is not None and half.means.shape != cells.means.shape:
        raise ValueError(f"half has shape {half.means.shape}, but cells {cells.means.shape}")
    return _estimate(cells, half, Layout(span, contrasts, priors), correction)


@functools.partial(jax.jit, static_argnames="correction")
def _estimate(
    cells: stats.Cells, half: stats.Cells | None, layout: Layout, correction: str
) -> Problem:
    features = cells.means.shape[-1]
    counts, freedom = stats.effective_rows(cells), stats.freedom(cells).ravel()
    scatter = stats.covariances(cells).reshape(-1, features, features) * freedom[:, None, None]
    borrows = freedom < FEWEST_ROWS - 1
    scatter = jnp.where(borrows[:, None, None], scatter.sum(0), scatter)
    freedom = jnp.where(borrows, freedom.sum(), freedom)
    covariances = scatter / jnp.maximum(freedom, 1)[:, None, None]

    traces, products = jnp.trace(covariances, axis1=1, axis2=2), _trace_products(covariances)

    def assemble(products: Array, bias: Array) -> Problem:
        problem = _assemble(cells.means, covariances, counts, products, bias, layout, True)
        return replace(problem, emphasis=cells.typical) if layout.priors == "counts" else problem

    if correction == "none":
        return assemble(products, 0 * counts)

    # tr(Sigma^2) is overestimated wherever one estimate meets itself.
    n = jnp.maximum(freedom, 2)
    squares = n**2 / ((n - 1) * (n + 2)) * (jnp.diag(products) - traces**2 / n)
    squares = jnp.maximum(squares, traces**2 / features)  # No covariance has less.
    same = jnp.eye(len(n), dtype=bool) | (borrows[:, None] & borrows)
    products = jnp.where(same, squares, products)

    cell_traces = jnp.repeat(traces, counts.size // len(traces)).reshape(counts.shape)
    bias = cell_traces / jnp.maximum(counts, 1)
    if half is not None:
        some = half.weights
        rest = jnp.where(cells.counts > half.counts, cells.weights - some, 0)
        offset = half.means - cells.means
        other = -offset * divide(some, rest)[..., None]
        # |mean|^2 - (mean + offset) . (mean + other), expanded so that nothing large cancels
        by_halves = -(cells.means * (offset + other) + offset * other).sum(-1)
        bias = jnp.where((some > 0) & (rest > 0), by_halves, bias)
    return assemble(products, bias)


@any_mesh
def population(
    means: ArrayLike,
    covariances: ArrayLike,
    counts: ArrayLike,
    span: str = "pair",
    *,
    contrasts: str = "one-vs-one",
    priors: str = "equal",
) -> Problem:
    """The problem of true parameters, for training sets of these sizes. Options are `problem`'s.

    Args:
        means: (tasks, classes, features).
        covariances: (..., features, features), broadcasting over tasks and classes.
        counts: (tasks, classes); 0 for a cell that is absent.
        span: As in `problem`.
        contrasts: As in `problem`.
        priors: As in `problem`.
    """
    means, covariances = as_float(means), jnp.asarray(covariances)
    check_shape("means", means, tasks=None, classes=None, features=None)
    tasks, classes, features = means.shape
    check_shape("counts", counts, tasks=tasks, classes=classes)
    groups = (1,) * (4 - covariances.ndim) + covariances.shape[:-2]
    fits = len(groups) == 2 and groups[0] in (1, tasks) and groups[1] in (1, classes)
    if covariances.shape[-2:] != (features, features) or not fits:
        wanted = (tasks, classes, features, features)
        raise ValueError(f"covariances must broadcast to {wanted}, not {covariances.shape}")
    if groups[1] > 1:
        covariances = jnp.broadcast_to(covariances, (tasks, classes, features, features))
    counts = jnp.asarray(counts, means.dtype)
    covariances = covariances.astype(means.dtype).reshape(-1, features, features)
    return _population(means, covariances, counts, Layout(span, contrasts, priors))


@jax.jit
def _population(means: Array, covariances: Array, counts: Array, layout: Layout) -> Problem:
    used = (counts > 0).reshape(len(covariances), -1).any(1)
    covariances = jnp.where(used[:, None, None], covariances, 0)
    products = _trace_products(covariances)
    return _assemble(means, covariances, counts, products, 0 * counts, layout, False)


def _trace_products(covariances: Array) -> Array:
    flat = covariances.reshape(len(covariances), -1)
    return matmul(flat, flat.T)


def _assemble(
    means: Array,
    covariances: Array,
    counts: Array,
    products: Array,
    bias: Array,
    layout: Layout,
    estimated: bool,
) -> Problem:
    """Covariances come one for each run of consecutive cells: a cell, a task, or all."""
    tasks, classes = counts.shape
    if classes < 2:
        raise ValueError("a problem needs at least two classes")
    present = counts > 0
    means = jnp.where(present[..., None], means, 0)
    flat = means.reshape(counts.size, -1)
    group = np.arange(counts.size) // (counts.size // len(covariances))
    holder = group if len(covariances) > 1 else group[:1]
    if layout.own_span:
        spread = _pair_spreads(means, covariances, group)
    else:
        spread = lax.map(lambda each: matmul(matmul(flat, each), flat.T), covariances)[holder]
    per_row = jnp.where(present, 1 / jnp.where(present, counts, 1), 0).ravel()
    return Problem(
        counts=counts,
        means=flat,
        gram=matmul(flat, flat.T) - jnp.diag(jnp.where(present, bias, 0).ravel()),
        spread=spread,
        noise=products[np.ix_(holder, group)] * per_row,
        owner=jnp.broadcast_to(jnp.arange(tasks, dtype=jnp.int32)[:, None], counts.shape),
        layout=layout,
        estimated=estimated,
        tasks=tasks,
    )


def _pair_spreads(means: Array, covariances: Array, group: np.ndarray) -> Array:
    """Each pair's own blocks of H, without ever holding cells cubed numbers."""
    tasks, classes, _ = means.shape
    cells, both = pair_cells(tasks, classes), pairs(classes)
    flat = means.reshape(tasks * classes, -1)
    if len(covariances) < len(flat):

        def blocks(covariance: Array) -> Array:
            return matmul(matmul(flat, covariance), flat.T)[cells[:, :, None], cells[:, None, :]]

        by_group = lax.map(blocks, covariances).swapaxes(0, 1)
        return by_group if len(covariances) == 1 else by_group[:, group[cells[0]]]

    def against_every_class(cell: tuple[Array, Array]) -> Array:
        covariance, own = cell

        def with_own(vectors: Array) -> Array:
            return jnp.stack([jnp.broadcast_to(vectors[:, own, None], vectors.shape), vectors], 1)

        return einsum("tskd,urkd->ktsur", with_own(matmul(means, covariance)), with_own(means))

    own_first = lax.map(against_every_class, (covariances, jnp.arange(len(flat)) % classes))
    first = own_first[cells[:, 0::2], both[:, 1:]]
    second = own_first[cells[:, 1::2], both[:, :1]][..., ::-1, :, ::-1]
    return jnp.stack([first, second], 2).reshape(len(both), *[2 * tasks] * 3)
