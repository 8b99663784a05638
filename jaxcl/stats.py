"""Cell statistics: a count, a mean and a covariance for each class of each task.

>>> cells = init(tasks=1, classes=2, features=1)
>>> cells = update(cells, jnp.array([[1.0], [3.0], [5.0]]), jnp.array([0, 0, 1]), task=0)
>>> cells.counts.tolist(), cells.means[..., 0].tolist()
([[2, 1]], [[2.0, 5.0]])
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl import sharding
from jaxcl._core import (
    broadcast,
    check_choice,
    check_count,
    check_shape,
    container,
    einsum,
    matmul,
    varying_like,
)

__all__ = ["Cells", "covariances", "init", "merge", "update"]

ROWS_PER_BLOCK = 128  # Enough for an efficient product; each cell pads at most one block.


@container
class Cells:
    """The statistics of every cell. `counts`, `means` and `rejected` are public."""

    counts: Array  # (tasks, classes)
    means: Array  # (tasks, classes, features)
    scatter: Array  # (tasks or 1, classes or 1, features, features), about each cell's own mean
    rejected: Array  # rows skipped for holding NaN or infinity, or a class or task out of range


def init(
    tasks: int,
    classes: int,
    features: int,
    *,
    covariance: str = "cell",
    dtype: DTypeLike | None = None,
) -> Cells:
    """Make empty cells, with a `covariance` for each `"cell"`, each `"task"`, or one `"shared"`."""
    for name, size in {"tasks": tasks, "classes": classes, "features": features}.items():
        check_count(name, size)
    groups = {"cell": (tasks, classes), "task": (tasks, 1), "shared": (1, 1)}
    check_choice("covariance", covariance, groups)
    return Cells(
        counts=jnp.zeros((tasks, classes), jnp.int32),
        means=jnp.zeros((tasks, classes, features), dtype),
        scatter=jnp.zeros((*groups[covariance], features, features), dtype),
        rejected=jnp.zeros((), jnp.int32),
    )


def update(
    cells: Cells,
    X: ArrayLike,
    y: ArrayLike,
    task: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    mesh: Mesh | None = None,
) -> Cells:
    """Absorb rows. Neither their order nor their batching matters, beyond rounding.

    Args:
        cells: The statistics so far.
        X: (rows, features).
        y: (rows,) class numbers, from 0.
        task: A task number, from 0, or one for each row.
        mask: (rows,), false for padding.
        mesh: Devices to share the rows among.
    """
    X, y, task = jnp.asarray(X), jnp.asarray(y), jnp.asarray(task)
    check_shape("X", X, rows=None, features=cells.means.shape[-1])
    check_shape("y", y, rows=len(X))
    for name, numbers in {"y": y, "task": task}.items():
        if numbers.size and jnp.issubdtype(numbers.dtype, jnp.inexact):
            raise ValueError(f"{name} must hold integers, not {numbers.dtype}")
    task = broadcast("task", task, rows=len(X))
    mask = broadcast("mask", True if mask is None else mask, rows=len(X))
    return _update(cells, X, y, task, mask, mesh) if len(X) else cells


@functools.partial(jax.jit, static_argnames="mesh")
def _update(cells: Cells, X: Array, y: Array, task: Array, mask: Array, mesh: Mesh | None) -> Cells:
    rows = X.astype(cells.means.dtype), y.astype(jnp.int32), task.astype(jnp.int32), mask != 0
    if mesh is None:
        return merge(cells, _summarise(cells, *rows))

    def shard(cells: Cells, rows: tuple[Array, ...]) -> Cells:
        return jax.tree.map(lambda leaf: leaf[None], _summarise(cells, *rows))

    rows = sharding.pad_to_multiple(rows, mesh.size, "constant")
    parts = sharding.on_shards(shard, mesh, cells, rows)
    return _combine(jax.tree.map(lambda old, new: jnp.concatenate([old[None], new]), cells, parts))


def _summarise(like: Cells, X: Array, y: Array, task: Array, mask: Array) -> Cells:
    """The statistics of these rows alone."""
    tasks, classes, features = like.means.shape
    sound = jnp.isfinite(X).all(1) & (y >= 0) & (y < classes) & (task >= 0) & (task < tasks)
    used = mask & sound
    X = jnp.where(used[:, None], X, 0)
    cell = jnp.where(used, task * classes + y, tasks * classes)  # Sums drop that last number.

    def total(values: Array) -> Array:
        return jax.ops.segment_sum(values, cell, tasks * classes)

    counts = total(used.astype(jnp.int32))
    divisor = jnp.maximum(counts, 1).astype(X.dtype)[:, None]
    means = total(X) / divisor
    means += total(X - means[cell]) / divisor  # A second pass, for rows far from the origin.

    groups = like.scatter.shape[0] * like.scatter.shape[1]
    scatter = _grouped_scatter(X - means[cell], cell // (tasks * classes // groups), groups)
    return Cells(
        counts=counts.reshape(tasks, classes),
        means=means.reshape(tasks, classes, features),
        scatter=scatter.reshape(like.scatter.shape),
        rejected=(mask & ~sound).sum(dtype=jnp.int32),
    )


def _grouped_scatter(centred: Array, group: Array, groups: int) -> Array:
    """Sum the rows' outer products by group, at about the cost of one product over all rows.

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
    packed = jnp.where((rank < sizes[owner, None])[..., None], centred[index], 0)

    def add(scatter: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        rows, owner = block
        return scatter.at[owner].add(matmul(rows.T, rows)), None

    empty = varying_like(jnp.zeros((groups, features, features), centred.dtype), packed)
    return lax.scan(add, empty, (packed, owner))[0]


def _combine(parts: Cells) -> Cells:
    """Chan's update, for statistics stacked on a first axis."""
    counts = parts.counts.sum(0, dtype=jnp.int32)
    sizes = parts.counts.astype(parts.means.dtype)
    # Measuring from the largest part keeps a cell that gains nothing exactly as it was.
    anchor = jnp.take_along_axis(parts.means, parts.counts.argmax(0)[None, ..., None], 0)[0]
    shares = sizes / jnp.maximum(sizes.sum(0), 1)
    means = anchor + (shares[..., None] * (parts.means - anchor)).sum(0)
    shape = parts.scatter.shape[1:]
    offsets = jnp.sqrt(sizes)[..., None] * (parts.means - means)
    offsets = offsets.reshape(len(sizes), shape[0] * shape[1], -1, shape[-1])
    between = einsum("pgci,pgcj->gij", offsets, offsets).reshape(shape)
    return Cells(counts, means, parts.scatter.sum(0) + between, parts.rejected.sum(dtype=jnp.int32))


@jax.jit
def merge(a: Cells, b: Cells) -> Cells:
    """The statistics of both sets of rows."""
    if (a.means.shape, a.scatter.shape) != (b.means.shape, b.scatter.shape):
        raise ValueError(
            "cells to merge must have the same tasks, classes, features and covariance form, not "
            f"{a.means.shape} and {b.means.shape} with {a.scatter.shape} and {b.scatter.shape}"
        )
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, b)
    between = _combine(replace(both, scatter=jnp.zeros_like(both.scatter)))
    return replace(between, scatter=a.scatter + b.scatter + between.scatter)


def freedom(cells: Cells) -> Array:
    """The degrees of freedom of each covariance: its rows, less one for each cell's mean."""
    spare = jnp.maximum(cells.counts - 1, 0).astype(cells.means.dtype)
    return spare.reshape(*cells.scatter.shape[:2], -1).sum(-1)


def covariances(cells: Cells) -> Array:
    """Unbiased covariances (tasks or 1, classes or 1, features, features); zero below two rows."""
    return cells.scatter / jnp.maximum(freedom(cells), 1)[..., None, None]
