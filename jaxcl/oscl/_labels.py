"""Choosing labels: the closed form for one task, and the weighted optimisation for all."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import matmul
from jaxcl._core.shapes import check_shape
from jaxcl.oscl import _minimize
from jaxcl.oscl._contrast import Contrast, map_contrasts
from jaxcl.oscl._error import SIDES, is_complete, log_loss, side_weights
from jaxcl.oscl._problem import Problem
from jaxcl.oscl._status import Status

THRESHOLDS = ("task", "shared")
SMALL_CONTRAST = 50_000  # numbers: one that fits in a core's cache


@container
class Fit:
    """Labels for every contrast."""

    labels: Array  # (contrasts, slots) of unit norm; the first side scores higher on average
    status: Array  # (contrasts,) `Status` flags
    task_weights: Array  # (tasks,) summing to one


@container
class _Surface:
    """One contrast's loss, as a function of whitened coefficients and a shared threshold."""

    contrast: Contrast
    weights: Array  # (tasks, 2)
    own: Array | None  # whether each task takes its own threshold; None if no contrast's do
    scale: Array  # brings the curvature to about one

    def log_loss(self, x: Array, first_order: bool = True) -> Array:
        """The last entry of `x` is the threshold, measured from the weighted mean score."""
        means, variances = self.contrast.moments(x[:-1])
        threshold = (self.weights * means).sum() + x[-1]
        priors = None if self.own is None else self.contrast.priors
        return log_loss(means, variances, self.weights, threshold, priors, self.own, first_order)


def _objective(x: Array, surface: _Surface, first_order: bool = False) -> Array:
    """The loss ignores the scale, padding and an unused threshold. Penalties pin those down."""
    unused = jnp.append(surface.contrast.shares == 0, False if surface.own is None else surface.own)
    pins = ((x[:-1] ** 2).sum() - 1) ** 2 / 8 + jnp.where(unused, x**2, 0).sum() / 2
    return surface.scale * surface.log_loss(x, first_order) + pins


def _inverse_root(matrix: Array, used: Array) -> Array:
    """The symmetric inverse square root over the `used` slots, and zero elsewhere."""
    both = used[:, None] & used
    diagonal = jnp.where(used, jnp.diag(matrix), 1) ** -0.5
    identity = jnp.eye(used.size, dtype=matrix.dtype)
    scaled = jnp.where(both, matrix * diagonal[:, None] * diagonal, identity)
    values, vectors = jnp.linalg.eigh(scaled)
    values = jnp.maximum(values, jnp.finfo(values.dtype).eps * values[-1])
    return jnp.where(both, diagonal[:, None] * matmul(vectors * values**-0.5, vectors.T), 0)


def _whitener(contrast: Contrast) -> Array:
    """A basis in which the mean variance is the identity. A sweep over weightings shares it."""
    if contrast.variance.shape[1] == 1 and contrast.mix is None:
        mean = contrast.variance[:, 0]
    else:
        present = (contrast.rows > 0).astype(contrast.gram.dtype)
        shares = jnp.where(present.any(), present, 1) / jnp.maximum(present.sum(), 1)
        mean = contrast.pooled_variance(shares)
    return _inverse_root(mean, contrast.shares > 0)


def unit(vector: Array) -> Array:
    """Scale to unit norm, leaving zero as it is."""
    largest = lax.stop_gradient(jnp.abs(vector).max())
    vector = vector / jnp.where(largest > 0, largest, 1)
    return vector / jnp.sqrt(jnp.where(largest > 0, (vector**2).sum(), 1))


def _as_labels(contrast: Contrast, coefficients: Array) -> Array:
    used = contrast.shares > 0
    return unit(jnp.where(used, coefficients / jnp.where(used, contrast.shares, 1), 0))


def _separation(contrast: Contrast, weights: Array) -> Array:
    """(slots,): the gap between the sides' weighted mean scores, for each unit of a coefficient."""
    totals = weights.sum(0)
    signed = SIDES * weights / jnp.where(totals > 0, totals, 1)
    return (signed[..., None] * contrast.side_grams()).sum((0, 1))


def _starts(surface: _Surface) -> Array:
    """The closed form for all tasks pooled and, if they may turn, for tasks turned to agree.

    Each choice of the tasks' orientations has a local minimum of its own.
    """
    contrast, weights = surface.contrast, surface.weights
    used = (contrast.shares > 0).astype(weights.dtype)
    pooled = _separation(contrast, weights)
    starts = [jnp.where((pooled != 0).any(), pooled, used)]
    if surface.own is not None:
        grams = contrast.side_grams()
        gaps = weights.sum(1, keepdims=True) * (grams[:, 0] - grams[:, 1])
        turned = gaps[(gaps**2).sum(1).argmax()]
        for _ in range(2):
            turned = matmul(jnp.sign(matmul(gaps, turned)), gaps)
        starts.append(jnp.where(surface.own & (turned != 0).any(), turned, starts[0]))
    return jnp.stack([jnp.append(unit(start), 0) for start in starts])


def _solve(
    contrast: Contrast,
    task_weights: Array,
    threshold: str,
    optimizer: Any,
    steps: int,
    diagnose: bool,
) -> tuple[Array, Array]:
    basis = _whitener(lax.stop_gradient(contrast))
    whitened, weights = contrast.in_basis(basis), side_weights(contrast, task_weights)
    own = is_complete(contrast) if threshold == "task" else None
    frozen = lax.stop_gradient(_Surface(whitened, weights, own, jnp.ones((), basis.dtype)))
    starts = _starts(frozen)
    first = frozen.log_loss(starts[0])
    surface = _Surface(whitened, weights, own, 1 / (0.3 - 2 * first))

    frozen = lax.stop_gradient(surface)
    objective = functools.partial(_objective, surface=frozen)
    small = whitened.variance.size + 16 * whitened.gram.size <= SMALL_CONTRAST

    def descend(x: Array) -> tuple[Array, Array, Array]:
        x = x if optimizer is None else _minimize.descend(objective, x, optimizer, steps)
        quick = functools.partial(_objective, first_order=True)
        return _minimize.finish(quick, x, frozen, small=small)

    points, values, settled = jax.vmap(descend)(starts)
    # Between minima that are equal but for rounding, keep to the first.
    best = (values + 32 * jnp.finfo(values.dtype).eps * jnp.arange(len(values))).argmin()
    x, converged = points[best], settled[best]
    # With a side that is empty, or has no weight, there is nothing to choose.
    moot = ~(weights.sum(0) > 0).all()
    status = jnp.where(converged | moot, 0, Status.NOT_CONVERGED)
    if diagnose:
        status |= jnp.where(_minimize.is_flat(objective, x) & ~moot, Status.FLAT, 0)

    z = _minimize.implicit(_objective, x, surface)[:-1]
    labels = _as_labels(contrast, matmul(basis, z))
    labels *= jnp.where((_separation(whitened, weights) * z).sum() < 0, -1, 1)
    finite = jnp.isfinite(labels).all() & jnp.isfinite(first)
    labels = jnp.where(finite & (contrast.rows.sum(0) > 0).all(), labels, 0)
    return labels, jnp.where(finite, status, Status.NOT_FINITE).astype(jnp.int32)


def normalised(problem: Problem, task_weights: ArrayLike | None) -> tuple[Array, Array]:
    """Weights that sum to one, equal if these are unusable; and the status."""
    weights = jnp.ones(problem.tasks) if task_weights is None else jnp.asarray(task_weights)
    check_shape("task_weights", weights, tasks=problem.tasks)
    weights = weights.astype(problem.gram.dtype)
    sound = (weights >= 0).all() & (weights.sum() > 0) & jnp.isfinite(weights.sum())
    weights = jnp.where(sound, weights, 1)
    return weights / weights.sum(), jnp.where(sound, 0, Status.BAD_WEIGHTS).astype(jnp.int32)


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

    All contrasts are one program, and `jax.vmap` over `task_weights` is a sweep. The labels are
    differentiable with respect to the weights and the problem, by the implicit function theorem.

    Args:
        problem: From `problem` or `population`.
        task_weights: (tasks,), normalised here; equal by default.
        threshold: `"task"` if the task will be known at prediction, so that each has its own
            threshold; `"shared"` to choose one threshold for all, together with the labels. A
            pair of which some task has only one class is always `"shared"`.
        optimizer: Any optax optimiser, to run before optax's L-BFGS, which always finishes the
            work. It sees whitened labels of unit norm, and a loss whose curvature is about one.
        steps: That optimiser's number of steps.
        diagnose: Also test each minimum's Hessian, and flag it as `Status.FLAT` if singular.
    """
    check_choice("threshold", threshold, THRESHOLDS)
    check_count("steps", steps, least=0)
    weights, status = normalised(problem, task_weights)
    labels, statuses = map_contrasts(
        lambda contrast: _solve(contrast, weights, threshold, optimizer, steps, diagnose),
        problem,
        choosing=True,
    )
    return Fit(labels, statuses | status, weights)


@any_mesh
@jax.jit
def closed_form(problem: Problem) -> Array:
    """Each task's own best labels (tasks, contrasts, slots), if its sides' covariances are equal.

    The coefficients are `V^-1 G (e_1 - e_2)`. Labels are zero where the task lacks a side.
    """

    def one(contrast: Contrast) -> Array:
        used, grams = contrast.shares > 0, contrast.side_grams()

        def for_task(task: Array) -> Array:
            only = (jnp.arange(len(grams)) == task)[:, None] * jnp.ones(2, grams.dtype)
            both, identity = (contrast.rows[task] > 0).all(), jnp.eye(used.size, dtype=grams.dtype)
            variance = contrast.pooled_variance(only)
            variance = jnp.where(both & used[:, None] & used, variance, identity)
            gap = jnp.where(both & used, grams[task, 0] - grams[task, 1], 0)
            return _as_labels(contrast, jnp.linalg.solve(variance, gap))

        return lax.map(for_task, jnp.arange(len(grams)))

    return map_contrasts(one, problem, choosing=True).swapaxes(0, 1)


@any_mesh
@jax.jit
def plain(problem: Problem) -> Fit:
    """Plain supervised PCA, which forgets: +1 for one side and -1 for the other in every task."""
    classes = problem.counts.shape[1]
    sides = problem.layout.sides(classes)
    by_class = jnp.asarray(sides[:, 0].astype(int) - sides[:, 1])
    signs = jnp.take_along_axis(by_class, problem.slots % classes, 1)
    labels = jax.vmap(unit)(jnp.where(problem.cell_index >= 0, signs, 0).astype(problem.gram.dtype))
    return Fit(labels, jnp.zeros(len(labels), jnp.int32), normalised(problem, None)[0])
