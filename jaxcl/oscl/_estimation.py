"""Make a `Problem`, from statistics of data or from true means and covariances.

Two of the inner products are biased when they are estimated. The squared length of a mean is too
large by tr(Sigma) / n, and tr(Sigma^2) is too large by about tr(Sigma)^2 / n. `problem` corrects
both.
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
from jaxcl._core.choices import CORRECTIONS
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import as_float, einsum, matmul
from jaxcl._core.shapes import check_shape
from jaxcl.oscl._problem import ContrastScheme, Problem, pair_cells, pairs

FEWEST_ROWS = 3  # A cell with fewer rows borrows the pooled covariance.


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
    full = tasks, classes, features, features
    groups = (1,) * (4 - covariances.ndim) + covariances.shape[:-2]
    fits = len(groups) == 2 and groups[0] in (1, tasks) and groups[1] in (1, classes)
    if covariances.shape[-2:] != (features, features) or not fits:
        raise ValueError(f"covariances must broadcast to {full}, not {covariances.shape}")
    covariances = jnp.broadcast_to(covariances, full) if groups[1] > 1 else covariances
    covariances = covariances.reshape(-1, features, features)
    return _population(means, covariances, counts, ContrastScheme(span, contrasts, priors))


@jax.jit
def _population(means: Array, covariances: Array, counts: Array, scheme: ContrastScheme) -> Problem:
    used = (counts > 0).reshape(len(covariances), -1).any(1)
    covariances = jnp.where(used[:, None, None], covariances, 0)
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
    present = counts > 0
    means = jnp.where(present[..., None], means, 0)
    flat = means.reshape(counts.size, -1)
    group = np.arange(counts.size) // (counts.size // len(covariances))  # each cell's covariance
    kept = group if len(covariances) > 1 else group[:1]

    def projected(covariance: Array) -> Array:
        return matmul(matmul(flat, covariance), flat.T)

    if not scheme.own_span:
        spread = lax.map(projected, covariances)[kept]
    elif len(covariances) == counts.size:
        spread = _pair_spreads(means, covariances)
    else:
        cells = pair_cells(tasks, classes)
        blocks = lax.map(lambda x: projected(x)[cells[:, :, None], cells[:, None, :]], covariances)
        spread = blocks.swapaxes(0, 1)[:, group[cells[0]] if len(covariances) > 1 else kept]
    per_row = jnp.where(present, 1 / jnp.where(present, counts, 1), 0).ravel()
    noise = products[np.ix_(kept, group)] * per_row
    owner = jnp.indices(counts.shape, jnp.int32)[0]
    return Problem(counts, flat, matmul(flat, flat.T), spread, noise, owner, scheme, False, tasks)


def _pair_spreads(means: Array, covariances: Array) -> Array:
    """Return each pair's block of its own cells' H_k. All of every H_k would be cells^3 numbers."""
    tasks, classes, _ = means.shape
    cells, both = pair_cells(tasks, classes), pairs(classes)

    def against_every_class(cell: tuple[Array, Array]) -> Array:
        covariance, own = cell

        def with_own(vectors: Array) -> Array:
            return jnp.stack([jnp.broadcast_to(vectors[:, own, None], vectors.shape), vectors], 1)

        # t and u are tasks, s and r are sides, k is the other class, and d is a feature.
        return einsum("tskd,urkd->ktsur", with_own(matmul(means, covariance)), with_own(means))

    own_first = lax.map(against_every_class, (covariances, jnp.arange(tasks * classes) % classes))
    first = own_first[cells[:, 0::2], both[:, 1:]]
    second = own_first[cells[:, 1::2], both[:, :1]][..., ::-1, :, ::-1]
    return jnp.stack([first, second], 2).reshape(len(both), *[2 * tasks] * 3)
