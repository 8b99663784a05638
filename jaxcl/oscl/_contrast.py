"""One contrast: the mean and variance of a fresh row's score, on each side in each task.

The score is `sum over slots of u * (cell mean . x)`, where the *coefficients* u are the labels
times each cell's share of the rows. Its mean is linear in u, and its variance quadratic.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxcl._core.arrays import divide
from jaxcl._core.containers import container
from jaxcl._core.operations import einsum, matmul
from jaxcl.oscl._problem import Layout, Problem, pair_cells, side_counts

T = TypeVar("T")

NUMBERS_PER_CHUNK = 2**24  # Contrasts are taken in chunks that hold about this many numbers.


@container
class Contrast:
    """*Members* are the cells whose rows are classified; *slots* those whose means are combined."""

    gram: Array  # (members, slots)
    variance: Array  # (slots, members or 1, slots), so that one long product serves all members
    shares: Array  # (slots,) of the rows; 0 for padding
    rows: Array  # (tasks, 2) on each side
    priors: Array  # (tasks, 2) summing to one over the sides that a task has
    owner: Array  # (tasks, 2)
    mix: Array | None  # (tasks, 2, classes) each class's part of a side, where sides are merged
    overall: Array  # (2,) the priors over all tasks together

    def moments(self, coefficients: Array) -> tuple[Array, Array]:
        """The score's mean and variance (tasks, 2). An empty side has mean 0 and variance 1."""
        means = matmul(self.gram, coefficients)
        variances = _quadratic(self.variance, coefficients)
        means, variances = merge_sides(self.mix, means, jnp.broadcast_to(variances, means.shape))
        return jnp.where(self.rows > 0, means, 0), jnp.where(self.rows > 0, floored(variances), 1)

    def side_grams(self) -> Array:
        """(tasks, 2, slots): the score's mean on each side, for each unit of a coefficient."""
        if self.mix is None:
            return self.gram.reshape(*self.rows.shape, -1)
        return matmul(self.mix, self.gram.reshape(len(self.mix), -1, self.shares.size))

    def pooled_variance(self, weights: Array) -> Array:
        """(slots, slots): the sum of the sides' variance matrices, with `weights` (tasks, 2)."""
        members = weights if self.mix is None else einsum("ts,tsk->tk", weights, self.mix)
        members = members.ravel()
        if self.variance.shape[1] == 1:
            pooled = self.variance[:, 0] * members.sum()
        else:
            pooled = einsum("k,ikj->ij", members, self.variance)
        if self.mix is None:
            return pooled
        grams = self.gram.reshape(len(self.mix), 1, -1, self.shares.size)
        offsets = grams - self.side_grams()[:, :, None]
        return pooled + einsum("tsk,tski,tskj->ij", weights[..., None] * self.mix, offsets, offsets)

    def in_basis(self, basis: Array) -> "Contrast":
        """The same contrast as a function of z, where `coefficients = basis @ z`."""
        variance = einsum("ia,ikb->akb", basis, matmul(self.variance, basis))
        return replace(self, gram=matmul(self.gram, basis), variance=variance)


def _half_product(matrices: Array, vector: Array) -> Array:
    return matmul(vector, matrices.reshape(vector.size, -1)).reshape(-1, vector.size)


@jax.custom_jvp
def _quadratic(matrices: Array, vector: Array) -> Array:
    """`vector' M vector` for symmetric matrices, so the gradient needs no second long product."""
    return matmul(_half_product(matrices, vector), vector)


@functools.partial(_quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    matrices, vector = primals
    half = _half_product(matrices, vector)
    value = matmul(half, vector)
    change = jnp.zeros_like(value)
    if not isinstance(tangents[0], SymbolicZero):
        change += matmul(_half_product(tangents[0], vector), vector)
    if not isinstance(tangents[1], SymbolicZero):
        change += 2 * matmul(half, tangents[1])
    return value, change


def floored(variances: Array) -> Array:
    """Keep a variance that is zero, or negative by rounding, fit to divide by."""
    return jnp.maximum(variances, jnp.sqrt(jnp.finfo(variances.dtype).tiny))


def merge_sides(mix: Array | None, means: Array, variances: Array) -> tuple[Array, Array]:
    """Moments (tasks, 2) of the sides, from those of their member cells."""
    if mix is None:
        return means.reshape(-1, 2), variances.reshape(-1, 2)
    means, variances = (moment.reshape(len(mix), 1, -1) for moment in (means, variances))
    merged = (mix * means).sum(-1)
    return merged, (mix * (variances + (means - merged[..., None]) ** 2)).sum(-1)


def side_priors(layout: Layout, rows: Array) -> Array:
    """Priors (..., 2) from the rows on each side."""
    sizes = rows if layout.priors == "counts" else (rows > 0).astype(rows.dtype)
    total = sizes.sum(-1, keepdims=True)
    return sizes / jnp.where(total > 0, total, 1)


def problem_priors(problem: Problem) -> tuple[Array, Array]:
    """The sides' priors in each task (contrasts, tasks, 2), and over all tasks (contrasts, 2)."""
    layout, counts = problem.layout, problem.counts
    rows = side_counts(layout, counts)
    if problem.emphasis is None:
        return side_priors(layout, rows), side_priors(layout, rows.sum(1))

    def emphasised(rows: Array, weights: Array) -> Array:
        sizes = side_priors(layout, rows) * divide(weights, rows)
        return divide(sizes, sizes.sum(-1, keepdims=True))

    weights = side_counts(layout, counts * problem.emphasis)
    return emphasised(rows, weights), emphasised(rows.sum(1), weights.sum(1))


def class_mix(counts: Array, own: Array) -> Array:
    """(tasks, 2, classes): each class's part of the two sides of `own` against the rest."""
    is_own = jnp.arange(counts.shape[1]) == own
    sizes = counts[:, None] * jnp.stack([is_own, ~is_own])
    total = sizes.sum(-1, keepdims=True)
    return sizes / jnp.where(total > 0, total, 1)


def contrast(problem: Problem, index: Array, *, choosing: bool) -> Contrast:
    """Pick out one contrast, in units in which the longest mean has length one.

    An estimated spread already holds the noise of the means. When `choosing` labels it is added
    again, as in the paper: that is the ridge which stops them from fitting the noise.
    """
    layout, counts = problem.layout, problem.counts
    rows = side_counts(layout, counts)[index]
    gram, spread, noise, shares = problem.gram, problem.spread, problem.noise, counts.ravel()
    if layout.one_vs_all:
        mix, owner = class_mix(counts, index), jnp.broadcast_to(problem.owner[:, :1], rows.shape)
    else:
        members = jnp.asarray(pair_cells(*counts.shape))[index]
        mix, owner = None, problem.owner.ravel()[members].reshape(rows.shape)
        gram, noise = gram[members], noise[members] if len(noise) > 1 else noise
        if layout.own_span:
            gram, noise, shares = gram[:, members], noise[:, members], shares[members]
            spread = spread[index]
        elif len(spread) > 1:
            spread = spread[members]

    unit = score_unit(problem)
    spread, noise = spread / unit / unit, noise / unit / unit
    epsilon = jnp.finfo(gram.dtype).eps
    # Rounding can leave the spread indefinite, and constant cells leave it zero.
    ridge = epsilon * (4 * jnp.diagonal(spread, axis1=1, axis2=2) + epsilon)
    if choosing or not problem.estimated:
        ridge += noise
    variance = spread + ridge[..., None] * jnp.eye(shares.size, dtype=gram.dtype)
    shares = shares / jnp.where(shares.sum() > 0, shares.sum(), 1)
    priors, overall = (each[index] for each in problem_priors(problem))
    return Contrast(gram / unit, variance.swapaxes(0, 1), shares, rows, priors, owner, mix, overall)


def score_unit(problem: Problem) -> Array:
    """The largest squared length of a mean. Dividing by it keeps float32 in range."""
    largest = lax.stop_gradient((problem.means**2).sum(-1).max())
    return jnp.where(largest > 0, largest, 1)


def map_contrasts(
    function: Callable[..., T], problem: Problem, *per_contrast: Any, choosing: bool
) -> T:
    """Apply `function(contrast, *arguments)` to every contrast, in chunks of bounded memory."""
    contrasts, slots = problem.slots.shape
    members = problem.counts.size if problem.layout.one_vs_all else 2 * len(problem.counts)
    shares_spread = problem.spread.shape[:-2] == (1,) and not problem.layout.one_vs_all
    size = 8 * members * slots + (0 if shares_spread else members * slots**2)

    def apply(arguments: tuple[Any, ...]) -> T:
        return function(contrast(problem, arguments[0], choosing=choosing), *arguments[1:])

    arguments = (jnp.arange(contrasts), *per_contrast)
    chunks = -(-contrasts * size // NUMBERS_PER_CHUNK)
    if chunks == 1:
        return jax.vmap(apply)(arguments)
    # Equal chunks compile once. The last one is filled by repeating contrasts.
    length = -(-contrasts // chunks)
    order = jnp.arange(-(-contrasts // length) * length).reshape(-1, length) % contrasts
    results = lax.map(
        jax.checkpoint(jax.vmap(apply)), jax.tree.map(lambda leaf: leaf[order], arguments)
    )
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:contrasts], results)
