"""One contrast: the mean and variance of a fresh row's score, on each side and in each task.

The score of a row x is the sum over slots of `u * (cell mean . x)`. The *coefficients* u are the
labels times each cell's share of the rows. For a row of cell k, the paper's Theorem 1 gives

    mean = G_k . u,    variance = u' (H_k + diag(noise_k)) u.

The other files write their formulas for one contrast, and `map_contrasts` applies them to all.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxcl._core.containers import container
from jaxcl._core.operations import einsum, matmul
from jaxcl.oscl._problem import Problem, pair_cells, proportions

NUMBERS_PER_CHUNK = 2**24  # Contrasts are taken in chunks that hold about this many numbers.


@container
class Contrast:
    """One contrast's part of a problem.

    Its *members* are the cells whose rows it classifies, and its *slots* are the cells whose means
    it combines. For a pair each side of a task is one member. For one-vs-all it may be several.
    """

    gram: Array  # (members, slots)
    variance: Array  # (slots, members or 1, slots), so that one long product serves all members
    shares: Array  # (slots,) each slot's share of the rows, which is 0 for an empty cell
    rows: Array  # (tasks, 2) on each side
    priors: Array  # (tasks, 2), which sum to one over the sides that a task has
    owner: Array  # (tasks, 2) which task weight applies to each side
    mix: Array | None  # (tasks, 2, classes) each class's share of a side; None for a pair
    overall: Array  # (2,) the priors of all tasks pooled

    @property
    def has_both_sides(self) -> Array:
        """Whether each task (tasks,) has rows on both sides, and so can have its own threshold."""
        return (self.rows > 0).all(-1) & (self.owner[:, 0] == self.owner[:, 1])

    def moments(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the score's mean and variance (tasks, 2). An empty side gets 0 and 1."""
        means = matmul(self.gram, coefficients)
        variances = _quadratic(self.variance, coefficients)
        means, variances = merge_sides(self.mix, means, jnp.broadcast_to(variances, means.shape))
        return jnp.where(self.rows > 0, means, 0), jnp.where(self.rows > 0, floored(variances), 1)

    def side_weights(self, task_weights: Array) -> Array:
        """Return each side's weight (tasks, 2) in the loss. If all are 0, tasks count equally."""
        # A side that is alone in its task counts as it would beside an average partner.
        alone = (self.rows > 0) * self.overall
        priors = jnp.where(self.has_both_sides[:, None], self.priors, alone)
        weights = task_weights[self.owner] * priors
        return proportions(jnp.where(weights.sum() > 0, weights, priors), None)

    def side_grams(self) -> Array:
        """Return the matrix (tasks, 2, slots) that takes coefficients to the sides' mean scores."""
        if self.mix is None:
            return self.gram.reshape(*self.rows.shape, -1)
        return matmul(self.mix, self.gram.reshape(len(self.mix), -1, self.shares.size))

    def pooled_variance(self, weights: Array) -> Array:
        """Sum the sides' variance matrices (slots, slots), with `weights` (tasks, 2)."""
        members = weights if self.mix is None else einsum("ts,tsk->tk", weights, self.mix)
        pooled = einsum("k,ikj->ij", members.ravel(), self.variance)
        if self.mix is None:
            return pooled
        # A side of several classes also varies by the differences between their means.
        grams = self.gram.reshape(len(self.mix), 1, -1, self.shares.size)
        offsets = grams - self.side_grams()[:, :, None]
        return pooled + einsum("tsk,tski,tskj->ij", weights[..., None] * self.mix, offsets, offsets)


def _half_product(matrices: Array, vector: Array) -> Array:
    return matmul(vector, matrices.reshape(vector.size, -1)).reshape(-1, vector.size)


@jax.custom_jvp
def _quadratic(matrices: Array, vector: Array) -> Array:
    """Return `vector' M vector` for each symmetric matrix M."""
    return matmul(_half_product(matrices, vector), vector)


@functools.partial(_quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """By symmetry the gradient is `2 M vector`, which saves a second pass over the matrices."""
    matrices, vector = primals
    half = _half_product(matrices, vector)
    change = jnp.zeros(len(half), half.dtype)
    if not isinstance(tangents[0], SymbolicZero):
        change += matmul(_half_product(tangents[0], vector), vector)
    if not isinstance(tangents[1], SymbolicZero):
        change += 2 * matmul(half, tangents[1])
    return matmul(half, vector), change


def floored(variances: Array) -> Array:
    """Raise a variance that is zero, or negative by rounding, so that it can be divided by."""
    return jnp.maximum(variances, jnp.sqrt(jnp.finfo(variances.dtype).tiny))


def merge_sides(mix: Array | None, means: Array, variances: Array) -> tuple[Array, Array]:
    """Merge the moments of the member cells into those of the sides (tasks, 2)."""
    if mix is None:
        return means.reshape(-1, 2), variances.reshape(-1, 2)
    means, variances = (moment.reshape(len(mix), 1, -1) for moment in (means, variances))
    merged = (mix * means).sum(-1)
    return merged, (mix * (variances + (means - merged[..., None]) ** 2)).sum(-1)


def score_unit(problem: Problem) -> Array:
    """Return the largest squared length of a mean. Scores in this unit stay in float32's range."""
    largest = lax.stop_gradient((problem.means**2).sum(-1).max())
    return jnp.where(largest > 0, largest, 1)


def contrast(problem: Problem, index: Array, *, choosing: bool) -> Contrast:
    """Pick out one contrast, with its scores measured in `score_unit`.

    An estimated spread already includes the noise of the means. For `choosing` labels the noise is
    added again, as in the paper: it is the ridge that stops the labels from overfitting.
    """
    scheme, counts = problem.layout, problem.counts
    gram, spread, noise, shares = problem.gram, problem.spread, problem.noise, counts.ravel()
    if not scheme.one_vs_all:
        members = jnp.asarray(pair_cells(*counts.shape))[index]
        gram, noise = gram[members], noise[members] if len(noise) > 1 else noise
        if scheme.own_span:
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
    variance = (spread + ridge[..., None] * jnp.eye(shares.size, dtype=gram.dtype)).swapaxes(0, 1)
    rows, owner = scheme.side_counts(counts)[index], problem.side_owners[index]
    priors, overall = problem.priors()[index], problem.priors(pooled=True)[index]
    mix = scheme.side_mix(counts)[index] if scheme.one_vs_all else None
    return Contrast(gram / unit, variance, proportions(shares), rows, priors, owner, mix, overall)


def map_contrasts(function: Callable, problem: Problem, *each: Any, choosing: bool = False) -> Any:
    """Call `function(contrast, *arguments)` for every contrast, in chunks of bounded memory.

    The arrays in `each` have a first axis of contrasts, and so do the results.
    """
    contrasts, slots = problem.slots.shape
    members = problem.counts.size if problem.layout.one_vs_all else 2 * len(problem.counts)
    shares_spread = problem.spread.shape[:-2] == (1,) and not problem.layout.one_vs_all
    size = 8 * members * slots + (0 if shares_spread else members * slots**2)

    def apply(index: Array) -> Any:
        return function(contrast(problem, index, choosing=choosing), *(x[index] for x in each))

    chunks = -(-contrasts * size // NUMBERS_PER_CHUNK)
    if chunks == 1:
        return jax.vmap(apply)(jnp.arange(contrasts))
    # A shorter last chunk would be compiled separately, so it is filled by repeating contrasts.
    length = -(-contrasts // chunks)
    order = jnp.arange(-(-contrasts // length) * length) % contrasts
    results = lax.map(jax.checkpoint(apply), order, batch_size=length)
    return jax.tree.map(lambda leaf: leaf[:contrasts], results)
