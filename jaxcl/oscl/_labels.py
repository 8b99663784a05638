"""Choose the labels, and predict the scores and errors that they give.

Labels come in closed form for one task, or from minimising the weighted error of all tasks.

`optimize` takes each contrast through four steps. It whitens the coefficients, so that the loss is
about equally curved in all directions. It starts from one or two closed forms. It minimises the
log of the weighted error from each start, and keeps the best. Last, it turns that point back into
labels of unit length.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import Flags, container
from jaxcl._core.descent import descend
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import einsum, matmul
from jaxcl._core.shapes import check_shape
from jaxcl.oscl._contrast import Contrast, map_contrasts, score_unit
from jaxcl.oscl._error import SIDES, best_thresholds, capped, log_side_errors, log_total
from jaxcl.oscl._minimize import implicit, is_flat, minimize
from jaxcl.oscl._problem import Problem, proportions

SMALL_CONTRAST = 50_000  # A contrast of up to this many numbers fits in a core's cache.


class Status(Flags):
    """What has gone wrong for a contrast or a weighting, as bit flags. Zero means all is well.

    Example:
        >>> print(Status(4).message)
        Equal task weights were used. Give finite weights >= 0, not all zero.
    """

    OK = 0
    NOT_CONVERGED = 1, "The labels are the best seen, but no minimum. Use more steps, or float64."
    NOT_FINITE = 2, "The statistics hold NaN or infinity, or overflow. Check or rescale the rows."
    BAD_WEIGHTS = 4, "Equal task weights were used. Give finite weights >= 0, not all zero."
    FLAT = 8, "The minimum is not isolated, so its gradient is damped. Add rows, or span a pair."
    CAPS_UNMET = 16, "No weighting was found that meets the caps; this is the nearest. Raise them."


@container
class Fit:
    """The labels of every contrast, from `optimize` or `plain`.

    Attributes:
        labels: (contrasts, slots). Each contrast's have unit length, and give its first side the
            higher mean score. `Problem.cell_index` tells which cell each belongs to.
        status: Each contrast's `Status` flags (contrasts,).
        task_weights: The weights (tasks,) that the labels were chosen for. They sum to one.
    """

    labels: Array
    status: Array
    task_weights: Array


@container
class _LabelLoss:
    """One contrast's loss. Its point x is the whitened coefficients and then a shared threshold."""

    contrast: Contrast
    weights: Array  # (tasks, 2)
    own: Array | None  # whether each task has its own threshold; None if that is never so
    scale: Array  # brings the curvature to about one

    def log_error(self, x: Array, first_order: bool = True) -> Array:
        """Return the log of the weighted error.

        At a best threshold the error's slope in that threshold is zero. So a `first_order`
        derivative may treat the threshold as a constant, and a second derivative may not.
        """
        means, variances = self.contrast.moments(x[:-1])
        deviations, priors = jnp.sqrt(variances), self.contrast.priors
        shared = (self.weights * means).sum() + x[-1]
        if self.own is None:
            return log_total(log_side_errors(means, deviations, shared), self.weights)
        best, orientation = best_thresholds(means, deviations, priors)
        thresholds = jnp.where(self.own, lax.stop_gradient(best) if first_order else best, shared)
        errors = log_side_errors(means, deviations, thresholds, jnp.where(self.own, orientation, 1))
        return log_total(capped(errors, priors, self.own), self.weights)


def _objective(x: Array, loss: _LabelLoss, first_order: bool = False) -> Array:
    """The error ignores x's length, empty slots and an unused threshold, so penalties fix those."""
    unused = jnp.append(loss.contrast.shares == 0, False if loss.own is None else loss.own)
    penalties = ((x[:-1] ** 2).sum() - 1) ** 2 / 8 + jnp.where(unused, x**2, 0).sum() / 2
    return loss.scale * loss.log_error(x, first_order) + penalties


def _whitener(contrast: Contrast) -> Array:
    """Return a basis of the slots that have rows, in which the mean variance is the identity.

    It does not depend on the task weights, so a sweep over them computes it once.
    """
    if contrast.variance.shape[1] == 1 and contrast.mix is None:
        variance = contrast.variance[:, 0]  # If all contrasts share it, they share the work too.
    else:
        present = (contrast.rows > 0).astype(contrast.gram.dtype)
        variance = contrast.pooled_variance(proportions(jnp.where(present.any(), present, 1), None))
    used = contrast.shares > 0
    both, identity = used[:, None] & used, jnp.eye(used.size, dtype=variance.dtype)
    scales = jnp.where(used, jnp.diag(variance), 1) ** -0.5
    correlation = jnp.where(both, variance * scales[:, None] * scales, identity)
    values, vectors = jnp.linalg.eigh(correlation)
    values = jnp.maximum(values, jnp.finfo(values.dtype).eps * values[-1])
    return jnp.where(both, scales[:, None] * matmul(vectors * values**-0.5, vectors.T), 0)


def _unit(vector: Array) -> Array:
    """Scale a vector to unit length without overflow. Zero stays zero."""
    largest = lax.stop_gradient(jnp.abs(vector).max())
    vector = vector / jnp.where(largest > 0, largest, 1)
    return vector / jnp.sqrt(jnp.where(largest > 0, (vector**2).sum(), 1))


def _as_labels(contrast: Contrast, coefficients: Array) -> Array:
    used = contrast.shares > 0
    return _unit(jnp.where(used, coefficients / jnp.where(used, contrast.shares, 1), 0))


def _separation(contrast: Contrast, weights: Array) -> Array:
    """Return the vector (slots,) that takes coefficients to the gap between the sides' means."""
    return ((SIDES * proportions(weights, 0))[..., None] * contrast.side_grams()).sum((0, 1))


def _starts(loss: _LabelLoss) -> Array:
    """Return the closed form for all tasks pooled, and perhaps a second start.

    With its own threshold a task may reverse its two sides, and every choice of which tasks do so
    has its own local minimum. The second start reverses tasks until they agree with each other.
    """
    contrast, weights = loss.contrast, loss.weights
    pooled = _separation(contrast, weights)
    starts = [jnp.where((pooled != 0).any(), pooled, (contrast.shares > 0).astype(weights.dtype))]
    if loss.own is not None:
        grams = contrast.side_grams()
        gaps = weights.sum(1, keepdims=True) * (grams[:, 0] - grams[:, 1])
        agreed = gaps[(gaps**2).sum(1).argmax()]
        for _ in range(2):
            agreed = matmul(jnp.sign(matmul(gaps, agreed)), gaps)
        starts.append(jnp.where(loss.own & (agreed != 0).any(), agreed, starts[0]))
    return jnp.stack([jnp.append(_unit(start), 0) for start in starts])


def _best_minimum(loss: _LabelLoss, starts: Array, optimizer: Any, steps: int) -> tuple:
    """Minimise from each start. Return the best point, and whether its search converged."""
    small = loss.contrast.variance.size + 16 * loss.contrast.gram.size <= SMALL_CONTRAST

    def from_start(x: Array) -> tuple[Array, Array, Array]:
        if optimizer is not None and steps > 0:
            path, values, _ = descend(lambda x, _: (_objective(x, loss), None), x, optimizer, steps)
            x = path[jnp.where(jnp.isnan(values), jnp.inf, values).argmin()]
        return minimize(functools.partial(_objective, first_order=True), x, loss, small=small)

    points, values, converged = jax.vmap(from_start)(starts)
    # Of minima that are equal but for rounding, take the first.
    best = (values + 32 * jnp.finfo(values.dtype).eps * jnp.arange(len(values))).argmin()
    return points[best], converged[best]


@any_mesh
@functools.partial(jax.jit, static_argnames=("threshold", "optimizer", "steps", "diagnose"))
def optimize(
    problem: Problem,
    task_weights: ArrayLike | None = None,
    *,
    threshold: str = "task",
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 100,
    diagnose: bool = False,
) -> Fit:
    """Choose each contrast's labels to minimise the weighted sum of its tasks' errors.

    All contrasts are solved in one program, and `jax.vmap` over `task_weights` is a sweep. The
    labels are differentiable with respect to the weights and the problem.

    Args:
        problem: From `problem` or `population`.
        task_weights: Non-negative weights (tasks,), of which only the ratios matter. By default
            they are equal. Unusable ones are replaced by equal ones, and flagged.
        threshold: Use `"task"`, the default, if the task will be known at prediction: each task
            then has its own threshold. `"shared"` chooses one for all tasks, with the labels. A
            pair is always `"shared"` if some task has only one of its classes.
        optimizer: An optax optimiser to run first. L-BFGS always finishes the work, and by default
            does all of it. The optimiser sees whitened labels of unit length, and a loss whose
            curvature is about one.
        steps: The number of steps of `optimizer`. The default is 100.
        diagnose: Whether to test each minimum's Hessian, and flag a singular one as `Status.FLAT`.

    Returns:
        A `Fit`.

    Example:
        The two tasks' means are at right angles, so the second is no help to the first:

        >>> from jaxcl import oscl
        >>> means = jnp.array([[[1.0, 0.0], [-1.0, 0.0]], [[0.0, 1.0], [0.0, -1.0]]])
        >>> problem = oscl.population(means, jnp.eye(2), counts=jnp.full((2, 2), 50))
        >>> fit = optimize(problem, jnp.array([1.0, 0.0]))
        >>> [round(abs(label), 2) for label in fit.labels[0].tolist()]
        [0.71, 0.71, 0.0, 0.0]
    """
    check_choice("threshold", threshold, ("task", "shared"))
    check_count("steps", steps, least=0)
    given = jnp.ones(problem.tasks) if task_weights is None else task_weights
    given = jnp.asarray(given, problem.gram.dtype)
    check_shape("task_weights", given, tasks=problem.tasks)
    usable = (given >= 0).all() & (given.sum() > 0) & jnp.isfinite(given.sum())
    shares = proportions(jnp.where(usable, given, 1))

    def solve(contrast: Contrast) -> tuple[Array, Array]:
        basis = _whitener(lax.stop_gradient(contrast))
        variance = einsum("ia,ikb->akb", basis, matmul(contrast.variance, basis))
        whitened = replace(contrast, gram=matmul(contrast.gram, basis), variance=variance)
        weights = contrast.side_weights(shares)
        complete = (contrast.has_both_sides | (contrast.rows == 0).all(-1)).all()
        own = complete if threshold == "task" else None
        frozen = lax.stop_gradient(_LabelLoss(whitened, weights, own, jnp.ones((), basis.dtype)))
        starts = _starts(frozen)
        first = frozen.log_error(starts[0])
        frozen = replace(frozen, scale=curvature_scale(first))
        x, converged = _best_minimum(frozen, starts, optimizer, steps)

        status = jnp.where(converged, 0, Status.NOT_CONVERGED)
        if diagnose:
            status |= jnp.where(is_flat(_objective, x, frozen), Status.FLAT, 0)
        # If a side is empty or has no weight, there was nothing to choose.
        status = jnp.where((weights.sum(0) > 0).all(), status, 0)

        z = implicit(_objective, x, replace(frozen, contrast=whitened, weights=weights))[:-1]
        labels = _as_labels(contrast, matmul(basis, z))
        labels *= jnp.where((_separation(whitened, weights) * z).sum() < 0, -1, 1)
        finite = jnp.isfinite(labels).all() & jnp.isfinite(first)
        labels = jnp.where(finite & (contrast.rows.sum(0) > 0).all(), labels, 0)
        return labels, jnp.where(finite, status, Status.NOT_FINITE).astype(jnp.int32)

    labels, status = map_contrasts(solve, problem, choosing=True)
    return Fit(labels, jnp.where(usable, status, status | Status.BAD_WEIGHTS.value), shares)


def curvature_scale(log_error: Array) -> Array:
    """Return a factor that gives the log of an error a curvature of about one.

    At z deviations into a Gaussian's tail, that log is near `-z^2 / 2` and its curvature `z^2`.
    """
    return 1 / (0.3 - 2 * log_error)


@any_mesh
@jax.jit
def closed_form(problem: Problem) -> Array:
    """Compute each task's own best labels, supposing that its two sides have equal covariances.

    The coefficients are `V^-1 G (e_1 - e_2)`, in the notation of docs/mathematics.md.

    Args:
        problem: From `problem` or `population`.

    Returns:
        Labels (tasks, contrasts, slots) of unit length, or zero where the task lacks a side.
    """

    def one(contrast: Contrast) -> Array:
        used, grams = contrast.shares > 0, contrast.side_grams()

        def for_task(task: Array) -> Array:
            only = (jnp.arange(len(grams)) == task)[:, None] * jnp.ones(2, grams.dtype)
            live = used & (contrast.rows[task] > 0).all()
            identity = jnp.eye(used.size, dtype=grams.dtype)
            variance = jnp.where(live[:, None] & live, contrast.pooled_variance(only), identity)
            gap = jnp.where(live, grams[task, 0] - grams[task, 1], 0)
            return _as_labels(contrast, jnp.linalg.solve(variance, gap))

        return lax.map(for_task, jnp.arange(len(grams)))

    return map_contrasts(one, problem, choosing=True).swapaxes(0, 1)


@any_mesh
@jax.jit
def plain(problem: Problem) -> Fit:
    """Return the labels of plain supervised PCA, the baseline that forgets old tasks.

    In every task one side gets +1 and the other -1, and the labels are then scaled to unit length.

    Args:
        problem: From `problem` or `population`.

    Returns:
        A `Fit`, with equal task weights.
    """
    classes, dtype = problem.counts.shape[1], problem.gram.dtype
    by_class = jnp.asarray(SIDES @ problem.layout.sides(classes), dtype)
    signs = jnp.take_along_axis(by_class, problem.slots % classes, 1)
    labels = jax.vmap(_unit)(jnp.where(problem.cell_index >= 0, signs, 0))
    return Fit(labels, jnp.zeros(len(labels), "i4"), proportions(jnp.ones(problem.tasks, dtype)))


def check_labels(problem: Problem, labels: ArrayLike) -> Array:
    """Return the labels in the problem's dtype, or refuse them for their shape."""
    contrasts, slots = problem.slots.shape
    check_shape("labels", labels, contrasts=contrasts, slots=slots)
    return jnp.asarray(labels, problem.gram.dtype)


@any_mesh
@jax.jit
def moments(problem: Problem, labels: ArrayLike) -> tuple[Array, Array]:
    """Predict the mean and variance of a fresh row's score, by the paper's Theorem 1.

    The score of a row x, before any threshold, is the sum over slots of
    `label * the cell's share of the rows * (the cell's mean . x)`.

    Args:
        problem: From `problem` or `population`.
        labels: Any labels (contrasts, slots), such as those of a `Fit`.

    Returns:
        The means and the variances, each (contrasts, tasks, 2): the last axis is the contrast's
        two sides. Both are zero for a side with no rows.
    """

    def one(contrast: Contrast, labels: Array) -> tuple[Array, Array]:
        means, variances = contrast.moments(contrast.shares * labels)
        return means, jnp.where(contrast.rows > 0, variances, 0)

    means, variances = map_contrasts(one, problem, check_labels(problem, labels))
    unit = score_unit(problem)
    return means * unit, variances * unit * unit


@any_mesh
@jax.jit
def error(problem: Problem, labels: ArrayLike) -> Array:
    """Predict the error of each contrast in each task, when each task has its best threshold.

    Args:
        problem: From `problem` or `population`.
        labels: Any labels (contrasts, slots), such as those of a `Fit`.

    Returns:
        The errors (contrasts, tasks). They are zero, with no gradient, where `problem.valid` is
        false. One row a cell shows no spread, so its error is that of always naming one side.
    """

    def one(contrast: Contrast, labels: Array) -> Array:
        means, variances = contrast.moments(contrast.shares * labels)
        deviations, priors = jnp.sqrt(variances), contrast.priors
        log_errors = log_side_errors(means, deviations, *best_thresholds(means, deviations, priors))
        errors = (priors * jnp.exp(capped(log_errors, priors))).sum(-1)
        return jnp.where(problem.estimated & (problem.counts < 1.001).all(), priors.min(-1), errors)

    return jnp.where(problem.valid, map_contrasts(one, problem, check_labels(problem, labels)), 0)
