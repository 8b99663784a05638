"""Turn labels into a classifier: a direction and thresholds for each contrast, and then a vote."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.checks import check_choice
from jaxcl._core.choices import PLACEMENTS
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import einsum, matmul, varying_like
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl.oscl import _error
from jaxcl.oscl._contrast import Contrast, floored, map_contrasts, merge_sides, score_unit
from jaxcl.oscl._labels import Fit, check_labels, curvature_scale
from jaxcl.oscl._minimize import implicit
from jaxcl.oscl._problem import ContrastScheme, Problem, pairs, proportions

# The error can have several local minima in a shared threshold, so this many points are tried.
SEARCH_POINTS = 17


@container
class Classifier:
    """A linear score for each contrast, with its thresholds. Get one from `classifier`.

    Pass it to `predict`, `scores` or `evaluate`. Its fields are private.
    """

    # On an axis of length tasks + 1, the last entry is for a row whose task is unknown.
    directions: Array  # (contrasts, features)
    thresholds: Array  # (contrasts, tasks + 1)
    orientation: Array  # (contrasts, tasks + 1) 1, or -1 where the first side scores lower
    centres: Array  # (contrasts, tasks + 1) the first side's mean score
    deviations: Array  # (contrasts, tasks + 1) the standard deviation of the first side's score
    present: Array  # (tasks + 1, classes) the classes to choose among
    layout: ContrastScheme


def _pooled(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """Return each side's mean and variance (2,) over all tasks."""
    shares = proportions(weights, 0)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    return mean, jnp.where(weights.sum(0) > 0, floored(variance), 1)


def _threshold_loss(x: Array, parameters: tuple[Any, ...]) -> Array:
    means, deviations, weights, scale = parameters
    return scale * _error.log_total(_error.log_side_errors(means, deviations, x[0]), weights)


def _shared_threshold(weights: Array, means: Array, variances: Array) -> Array:
    """Find the one threshold that is best for all tasks: on a grid first, then by bisection."""
    mean, variance = _pooled(weights, means, variances)
    # Between sides with almost no spread the loss is flat, and any threshold would seem best.
    least = lax.stop_gradient(((mean[0] - mean[1]) * 10 / _error.FAR) ** 2)
    variance, variances = jnp.maximum(variance, least), jnp.maximum(variances, least)
    origin, width = lax.stop_gradient((mean.mean(), jnp.sqrt(variance).mean()))
    sides = (means - origin) / width, jnp.sqrt(variances / width**2), weights
    frozen = lax.stop_gradient(sides)
    reach = lax.stop_gradient(jnp.abs(mean[0] - origin) / width + 3)
    points = reach * jnp.linspace(-1, 1, SEARCH_POINTS, dtype=means.dtype)[:, None]
    losses = jax.vmap(lambda x: _threshold_loss(x, (*frozen, 1)))(points)
    scale = curvature_scale(losses.min())

    def bisect(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, step = carry
        return x - step * jnp.sign(jax.grad(_threshold_loss)(x, (*frozen, scale))), step / 2

    start = points[losses.argmin()], reach / (SEARCH_POINTS - 1)
    x, _ = lax.fori_loop(0, jnp.finfo(means.dtype).nmant, bisect, varying_like(start, start))
    return origin + width * implicit(_threshold_loss, x, (*sides, scale))[0]


def _place(contrast: Contrast, labels: Array, task_weights: Array, placement: str) -> tuple:
    """Return one contrast's coefficients, and its rows of the next four fields of `Classifier`."""
    coefficients = contrast.shares * labels
    means, variances = contrast.moments(coefficients)
    # A side whose tasks all have zero weight must still be told from the other.
    weights, equal = map(contrast.side_weights, (task_weights, jnp.ones_like(task_weights)))
    weights = jnp.where((weights.sum(0) > 0).all(), weights, equal)
    mean, variance = _pooled(weights, means, variances)
    deviations, priors = jnp.sqrt(variances), contrast.priors
    if placement == "optimal":
        own, orientation = _error.best_thresholds(means, deviations, priors)
        # Where always predicting the likelier side is better, the threshold goes out of reach.
        log_errors = _error.log_side_errors(means, deviations, own, orientation)
        futile = _error.is_futile(log_errors, priors)
        away = orientation * jnp.sign(priors[:, 1] - priors[:, 0])
        own += jnp.where(futile, away * _error.FAR * deviations.sum(1), 0)
        shared = _shared_threshold(weights, means, variances)
    else:
        orientation, at_midpoint = jnp.ones_like(priors[:, 0]), placement == "midpoint"
        own, shared = at_midpoint * means.mean(1), at_midpoint * mean.mean()

    def by_task(own: Array, shared: ArrayLike) -> Array:
        return jnp.append(jnp.where(contrast.has_both_sides, own, shared), shared)

    first_side = by_task(means[:, 0], mean[0]), by_task(deviations[:, 0], jnp.sqrt(variance[0]))
    return coefficients, by_task(own, shared), by_task(orientation, 1), *first_side


@any_mesh
@functools.partial(jax.jit, static_argnames="placement")
def classifier(problem: Problem, fit: Fit, *, placement: str = "optimal") -> Classifier:
    """Turn labels into a classifier, by computing each contrast's direction and thresholds.

    Args:
        problem: The problem that the labels were chosen for.
        fit: The labels, from `optimize` or `plain`.
        placement: Where thresholds go. `"optimal"`, the default, is where the predicted error is
            least. `"midpoint"` is halfway between the two sides' mean scores. `"zero"` is the
            paper's choice for plain SPCA, and suits only centred data.

    Returns:
        A `Classifier`, with a threshold for each task and one for rows whose task is unknown.
    """
    check_choice("placement", placement, PLACEMENTS)
    place = functools.partial(_place, task_weights=fit.task_weights, placement=placement)
    placed = map_contrasts(place, problem, check_labels(problem, fit.labels))
    coefficients, thresholds, orientation, centres, deviations = placed
    if problem.layout.own_span:
        by_cell = jnp.zeros((len(coefficients), problem.counts.size), coefficients.dtype)
        coefficients = jnp.put_along_axis(by_cell, problem.slots, coefficients, 1, inplace=False)
    directions, unit = matmul(coefficients, problem.means), score_unit(problem)
    thresholds, centres, deviations = thresholds * unit, centres * unit, deviations * unit
    present = jnp.vstack([problem.counts > 0, (problem.counts > 0).any(0)])
    scheme = problem.layout
    return Classifier(directions, thresholds, orientation, centres, deviations, present, scheme)


def restricted(classifier: Classifier, task: int, classes: np.ndarray) -> Classifier:
    """Keep only the contrasts among some classes, and only one task's thresholds, in NumPy.

    `classes` are rising numbers, and `task` is -1 for an unknown one. The result numbers those
    classes from 0, and takes every row to be of that task.
    """
    whole, count = jax.device_get(classifier), classifier.present.shape[1]
    kept = classes if whole.layout.one_vs_all else np.isin(pairs(count), classes).all(1)
    by_task = "thresholds", "orientation", "centres", "deviations"
    own = {name: getattr(whole, name)[kept][:, [task]] for name in by_task}
    present = np.ones((1, len(classes)), bool)
    return replace(whole, directions=whole.directions[kept], present=present, **own)


def _task_columns(classifier: Classifier, X: ArrayLike, task: ArrayLike | None) -> Array:
    """Return each row's column of the thresholds. A task out of range counts as unknown."""
    check_shape("X", X, rows=None, features=classifier.directions.shape[1])
    unknown = len(classifier.present) - 1
    if task is None:
        return jnp.array([unknown])
    task = broadcast("task", task, rows=jnp.shape(X)[0])
    return jnp.where((task >= 0) & (task < unknown), task, unknown)


@any_mesh
@jax.jit
def scores(classifier: Classifier, X: ArrayLike, task: ArrayLike | None = None) -> Array:
    """Score rows by every contrast.

    Args:
        classifier: From `classifier`.
        X: The rows (rows, features).
        task: One task number, or one for each row. None, the default, or a number out of range
            means that the task is unknown.

    Returns:
        Scores (rows, contrasts). A pair's score is positive where its first class wins. A
        one-vs-all score is centred and scaled by the mean and deviation of its own class's scores.
    """
    column = _task_columns(classifier, X, task)
    raw = matmul(X, classifier.directions.T)
    orientation = classifier.orientation.T[column]
    if classifier.layout.one_vs_all:
        return orientation * (raw - classifier.centres.T[column]) / classifier.deviations.T[column]
    return orientation * (raw - classifier.thresholds.T[column])


@any_mesh
@jax.jit
def tally(classifier: Classifier, X: ArrayLike, task: ArrayLike | None, allowed: Array) -> Array:
    """Return each class's wins among the pairs, or its one-vs-all score, as (rows, classes).

    `allowed` is a mask (classes,) or (rows, classes). Other classes take no part, and get -inf.
    """
    points, allowed = scores(classifier, X, task), jnp.atleast_2d(allowed)
    if not classifier.layout.one_vs_all:
        first, second = pairs(allowed.shape[1]).T
        contested = allowed[:, first] & allowed[:, second]
        wins = jnp.zeros((points.shape[0], allowed.shape[1]), points.dtype)
        wins = wins.at[:, first].add((contested & (points >= 0)).astype(points.dtype))
        points = wins.at[:, second].add((contested & (points < 0)).astype(points.dtype))
    return jnp.where(allowed, points, -jnp.inf)


@any_mesh
@jax.jit
def predict(classifier: Classifier, X: ArrayLike, task: ArrayLike | None = None) -> Array:
    """Predict each row's class, by the pairs' votes or by the highest one-vs-all score.

    Args:
        classifier: From `classifier`.
        X: The rows (rows, features).
        task: One task number, or one for each row. Only that task's classes are then predicted.
            None, the default, or a number out of range means that the task is unknown.

    Returns:
        Class numbers (rows,). A tied vote goes to the smallest.
    """
    allowed = classifier.present[_task_columns(classifier, X, task)]
    return tally(classifier, X, task, allowed).argmax(1)


def side_errors(classifier: Classifier, means: Array, variances: Array, known_task: bool) -> Array:
    """Return each side's error (contrasts, tasks, 2), for Gaussian scores with these moments."""
    columns = slice(-1) if known_task else slice(-1, None)
    # A cell of one row has no spread. A little is given to it, so that its gradient is finite.
    least = lax.stop_gradient(classifier.deviations[:, -1, None, None]) / _error.FAR
    deviations = jnp.sqrt(floored(jnp.maximum(variances, least**2)))
    thresholds, orientation = classifier.thresholds[:, columns], classifier.orientation[:, columns]
    return jnp.exp(_error.log_side_errors(means, deviations, thresholds, orientation))


def moments_on(classifier: Classifier, cells: stats.Cells) -> tuple[Array, Array, Array]:
    """Return the scores' means and variances on other cells, and priors: (contrasts, tasks, 2)."""
    tasks, classes = len(classifier.present) - 1, classifier.present.shape[1]
    directions, scheme = classifier.directions, classifier.layout
    check_shape("cells", cells.means, tasks=tasks, classes=classes, features=directions.shape[1])
    counts, covariances = cells.weights.astype(directions.dtype), stats.covariances(cells)
    means = einsum("cd,tkd->ctk", directions, cells.means)
    each = covariances.reshape(-1, *covariances.shape[2:])
    variances = lax.map(lambda matrix: (matmul(directions, matrix) * directions).sum(1), each)
    variances = jnp.broadcast_to(variances.T.reshape(-1, *covariances.shape[:2]), means.shape)
    means, variances = jax.vmap(merge_sides)(scheme.side_mix(counts), means, variances)
    return means, variances, scheme.side_priors(scheme.side_counts(counts))


@any_mesh
@functools.partial(jax.jit, static_argnames="known_task")
def evaluate(classifier: Classifier, cells: stats.Cells, *, known_task: bool = True) -> Array:
    """Compute a classifier's errors on held-out cells, taking their scores to be Gaussian.

    Args:
        classifier: From `classifier`.
        cells: Statistics with the same tasks, classes and features as the classifier's.
        known_task: If true, the default, each task's own thresholds are used. If false, the shared
            ones are.

    Returns:
        The errors (contrasts, tasks). A task that has only one side of a contrast gets that side's
        error, and a task that has neither gets zero.
    """
    means, variances, priors = moments_on(classifier, cells)
    return (priors * side_errors(classifier, means, variances, known_task)).sum(-1)
