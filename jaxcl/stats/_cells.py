"""A fixed grid of cells in JAX arrays, which can be jitted, sharded and differentiated.

Each batch is summarised alone, and then joined to the cells by the update of Chan, Golub and
LeVeque, "Updating Formulae and a Pairwise Algorithm for Computing Sample Variances", 1979.
"""

import functools
from dataclasses import replace
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.arrays import divide
from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, first_state, spread
from jaxcl._core.operations import einsum, matmul, varying_like
from jaxcl._core.shapes import broadcast, check_shape

ROWS_PER_BLOCK = 128  # Enough for an efficient product; each cell pads at most one block.


@container
class Cells:
    """The statistics of each class in each task. Make them with `init`.

    Attributes:
        counts: (tasks, classes) the number of rows.
        weights: (tasks, classes) the sum of the rows' weights.
        means: (tasks, classes, features) the weighted means.
        rejected: The number of rows that were skipped, because they held NaN or infinity, or had a
            negative weight, or a class or task out of range.
    """

    counts: Array
    means: Array
    scatter: Array  # (tasks or 1, classes or 1, features, features), about each cell's own mean
    rejected: Array
    weights: Array
    typical: Array  # (tasks, classes) the weighted mean of the rows' weights


@first_state
def init(
    tasks: int,
    classes: int,
    features: int,
    *,
    covariance: str = "cell",
    dtype: DTypeLike | None = None,
) -> Cells:
    """Make cells that hold no rows.

    Args:
        tasks: The number of tasks.
        classes: The number of classes.
        features: The length of a row.
        covariance: Keep one for each `"cell"` (the default), for each `"task"`, or one `"shared"`.
        dtype: The type of the statistics; by default JAX's. Sums would stall in a type narrower
            than float32, so such a type gives float32. Rows may be of any type.

    Returns:
        The empty `Cells`.

    Example:
        >>> init(tasks=1, classes=2, features=3).means.shape
        (1, 2, 3)
    """
    for name, size in {"tasks": tasks, "classes": classes, "features": features}.items():
        check_count(name, size)
    groups = {"cell": (tasks, classes), "task": (tasks, 1), "shared": (1, 1)}
    check_choice("covariance", covariance, groups)
    if dtype is not None and np.dtype(dtype) != np.float64:
        dtype = np.float32
    return Cells(
        counts=jnp.zeros((tasks, classes), jnp.int32),
        means=jnp.zeros((tasks, classes, features), dtype),
        scatter=jnp.zeros((*groups[covariance], features, features), dtype),
        rejected=jnp.zeros((), jnp.int32),
        weights=jnp.zeros((tasks, classes), dtype),
        typical=jnp.zeros((tasks, classes), dtype),
    )


@any_mesh
def update(
    cells: Cells,
    X: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> Cells:
    """Add rows to the cells. Neither their order nor their batching matters, beyond rounding.

    Args:
        cells: The statistics so far.
        X: (rows, features).
        y: (rows,) class numbers, from 0.
        task: A task number, from 0, or one for each row.
        mask: (rows,) booleans. A row with false is passed over, as padding should be.
        weights: One for all rows or one for each, not negative; by default 1. Means and
            covariances are weighted, and differentiable in them. `counts` stay numbers of rows.
        mesh: The devices to share the rows among; by default one.

    Returns:
        New `Cells`. Rows that cannot be used are skipped, and counted in `rejected`.

    Example:
        >>> cells = update(init(1, 2, 1), [[1.0], [3.0], [5.0]], [0, 0, 1], task=0)
        >>> cells.means[0, :, 0].tolist()
        [2.0, 5.0]
    """
    X, y, task = jnp.asarray(X), jnp.asarray(y), jnp.asarray(task)
    check_shape("X", X, rows=None, features=cells.means.shape[-1])
    check_shape("y", y, rows=len(X))
    for name, numbers in {"y": y, "task": task}.items():
        if numbers.size and jnp.issubdtype(numbers.dtype, jnp.inexact):
            raise ValueError(f"{name} must hold integers, not {numbers.dtype}")
    task = broadcast("task", task, rows=len(X))
    mask = broadcast("mask", True if mask is None else mask, rows=len(X))
    weights = broadcast("weights", 1 if weights is None else weights, rows=len(X))
    return _update(cells, (X, y, task, mask, weights), mesh) if len(X) else cells


@functools.partial(jax.jit, static_argnames="mesh")
def _update(cells: Cells, rows: tuple[Array, ...], mesh: Mesh | None) -> Cells:
    if mesh is None:
        return merge(cells, _summarise(cells, *rows))

    def shard(cells: Cells, rows: tuple[Array, ...]) -> Cells:
        return jax.tree.map(lambda leaf: leaf[None], _summarise(cells, *rows))

    parts = spread(shard, mesh, cells, rows, "constant")  # The padding's mask is false.
    return _combine(jax.tree.map(lambda old, new: jnp.concatenate([old[None], new]), cells, parts))


def _summarise(like: Cells, X: Array, y: Array, task: Array, mask: Array, weights: Array) -> Cells:
    """Return the statistics of these rows alone, in the shapes of `like`."""
    tasks, classes, features = like.means.shape
    X, weights = X.astype(like.means.dtype), weights.astype(like.means.dtype)
    y, task, mask = y.astype(jnp.int32), task.astype(jnp.int32), mask.astype(bool)
    sound = jnp.isfinite(X).all(1) & (y >= 0) & (y < classes) & (task >= 0) & (task < tasks)
    sound &= jnp.isfinite(weights) & (weights >= 0)
    used = mask & sound
    X, weights = jnp.where(used[:, None], X, 0), jnp.where(used, weights, 0)
    # An unused row is given a number past the last cell, which the sums drop.
    cell = jnp.where(used, task * classes + y, tasks * classes)

    def total(values: Array) -> Array:
        return jax.ops.segment_sum(values, cell, tasks * classes)

    # Weights are taken relative to the heaviest in each cell, so that their squares stay in range.
    heaviest = lax.stop_gradient(jax.ops.segment_max(weights, cell, tasks * classes))
    relative = divide(weights, heaviest[cell])[:, None]

    def mean(values: Array) -> Array:
        rough = divide(total(relative * values), total(relative))
        # A second pass serves rows far from the origin, and keeps a constant column exact.
        return rough + divide(total(relative * (values - rough[cell])), total(relative))

    means, groups = mean(X), like.scatter.shape[0] * like.scatter.shape[1]
    group = cell // (tasks * classes // groups)
    return Cells(
        counts=total(used.astype(jnp.int32)).reshape(tasks, classes),
        means=means.reshape(tasks, classes, features),
        scatter=_scatter(X - means[cell], weights, group, groups).reshape(like.scatter.shape),
        rejected=(mask & ~sound).sum(dtype=jnp.int32),
        weights=total(weights).reshape(tasks, classes),
        typical=mean(weights[:, None]).reshape(tasks, classes),
    )


def _scatter(centred: Array, weights: Array, group: Array, groups: int) -> Array:
    """Sum the rows' weighted outer products by group, at about the cost of one product of all.

    The rows are sorted into blocks that each belong to one group.
    """
    rows, features = centred.shape
    length = min(ROWS_PER_BLOCK, rows)
    sizes = jnp.bincount(group, length=groups)
    blocks = -(-sizes // length)
    block = jnp.arange(min(rows, rows // length + groups))
    owner = jnp.searchsorted(blocks.cumsum(), block, side="right", method="compare_all")
    owner = jnp.minimum(owner, groups - 1)
    rank = (block - (blocks.cumsum() - blocks)[owner])[:, None] * length + jnp.arange(length)
    index = jnp.argsort(group)[(sizes.cumsum() - sizes)[owner, None] + rank]
    inside = rank < sizes[owner, None]
    packed = jnp.where(inside[..., None], centred[index], 0)

    def add(scatter: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
        rows, weights, owner = block
        return scatter.at[owner].add(matmul(rows.T * weights, rows)), None

    empty = varying_like(jnp.zeros((groups, features, features), centred.dtype), packed, weights)
    return lax.scan(add, empty, (packed, weights[index], owner))[0]


def _combine(parts: Cells) -> Cells:
    """Join statistics that are stacked along a first axis."""
    weights = parts.weights.sum(0)
    shares, heaviest = divide(parts.weights, weights), parts.weights.argmax(0)[None, ..., None]

    def mean(values: Array) -> Array:
        # Measuring from the heaviest part keeps a cell that gains nothing exactly as it was.
        anchor = jnp.take_along_axis(values, heaviest, 0)[0]
        return anchor + (shares[..., None] * (values - anchor)).sum(0)

    means, shape = mean(parts.means), parts.scatter.shape[1:]
    offsets = (parts.means - means).reshape(len(shares), shape[0] * shape[1], -1, shape[-1])
    weighted = parts.weights.reshape(*offsets.shape[:-1], 1) * offsets
    return Cells(
        counts=parts.counts.sum(0, dtype=jnp.int32),
        means=means,
        scatter=parts.scatter.sum(0) + einsum("pgci,pgcj->gij", weighted, offsets).reshape(shape),
        rejected=parts.rejected.sum(dtype=jnp.int32),
        weights=weights,
        typical=mean(parts.typical[..., None])[..., 0],
    )


@any_mesh
@jax.jit
def merge(a: Cells, b: Cells) -> Cells:
    """Join the statistics of two sets of rows.

    Args:
        a: Some cells.
        b: Cells of the same sizes and the same kind of covariance.

    Returns:
        The `Cells` that all the rows together would have given.
    """
    if (a.means.shape, a.scatter.shape) != (b.means.shape, b.scatter.shape):
        raise ValueError(
            "cells to merge must have the same tasks, classes, features and covariance form, not "
            f"{a.means.shape} and {b.means.shape} with {a.scatter.shape} and {b.scatter.shape}"
        )
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, b)
    between = _combine(replace(both, scatter=jnp.zeros_like(both.scatter)))
    return replace(between, scatter=a.scatter + b.scatter + between.scatter)


@any_mesh
def decay(cells: Cells, factor: ArrayLike) -> Cells:
    """Multiply the weight of every row so far, so that later rows count for more.

    Args:
        cells: The statistics so far.
        factor: One number, usually in (0, 1].

    Returns:
        New `Cells`. Their means, covariances and counts stay as they were until more rows come.
    """
    check_shape("factor", factor)
    if isinstance(factor, Real) and not 0 <= float(factor) < float("inf"):
        raise ValueError(f"factor must be finite and not negative, not {factor}")
    factor = jnp.asarray(factor, cells.means.dtype)
    scaled = {name: factor * getattr(cells, name) for name in ("weights", "typical", "scatter")}
    return replace(cells, **scaled)


def effective_rows(cells: Cells) -> Array:
    """Return Kish's sample sizes (tasks, classes): how many equal rows give as sure a mean."""
    return divide(cells.weights, cells.typical)


def _by_covariance(cells: Cells, values: Array) -> Array:
    return values.reshape(*cells.scatter.shape[:2], -1).sum(-1)


def freedom(cells: Cells) -> Array:
    """Return each covariance's degrees of freedom: its rows, less one for each cell's mean."""
    return _by_covariance(cells, jnp.maximum(effective_rows(cells) - 1, 0))


@any_mesh
def covariances(cells: Cells) -> Array:
    """Return the unbiased covariances of some cells.

    Returns:
        (tasks or 1, classes or 1, features, features), as `init` was asked. With fewer than two
        rows a covariance is zero. With weights it is that of `numpy.cov(..., aweights=weights)`.

    Example:
        >>> cells = update(init(1, 1, 1), [[1.0], [3.0]], [0, 0], task=0)
        >>> covariances(cells).ravel().tolist()
        [2.0]
    """
    spare = _by_covariance(cells, cells.weights - cells.typical)
    return divide(cells.scatter, spare[..., None, None])
