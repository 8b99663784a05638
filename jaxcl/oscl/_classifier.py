"""Labels as a classifier: a direction for each contrast, thresholds, and a vote."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl import stats
from jaxcl._core.checks import check_choice
from jaxcl._core.choices import PLACEMENTS
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import einsum, matmul, varying_like
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl.oscl import _error, _minimize
from jaxcl.oscl._contrast import (
    Contrast,
    class_mix,
    floored,
    map_contrasts,
    merge_sides,
    score_unit,
    side_priors,
)
from jaxcl.oscl._labels import Fit
from jaxcl.oscl._problem import Layout, Problem, pairs, side_counts

# A shared threshold can have several local minima: start from the best of these.
SEARCH_POINTS = 17


@container
class Classifier:
    """Linear scores. Where an axis has tasks + 1 entries, the last is for an unknown task."""

    directions: Array  # (contrasts, features)
    thresholds: Array  # (contrasts, tasks + 1)
    orientation: Array  # (contrasts, tasks + 1) 1, or -1 where the first side scores lower
    centres: Array  # (contrasts, tasks + 1) the first side's mean score
    deviations: Array  # (contrasts, tasks + 1) the first side's standard deviation
    present: Array  # (tasks + 1, classes) the classes to choose among
    layout: Layout


def _pooled(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """Each side's moments (2,) over all tasks."""
    totals = weights.sum(0)
    parts = weights / jnp.where(totals > 0, totals, 1)
    mean = (parts * means).sum(0)
    variance = (parts * (variances + (means - mean) ** 2)).sum(0)
    return mean, jnp.where(totals > 0, floored(variance), 1)


def _threshold_loss(x: Array, parameters: tuple[Any, ...]) -> Array:
    means, variances, weights, scale = parameters
    return scale * _error.log_loss(means, variances, weights, x[0], None, None)


def _shared_threshold(weights: Array, means: Array, variances: Array) -> Array:
    """The one threshold that is best for all tasks."""
    mean, variance = _pooled(weights, means, variances)
    # Between sides that have next to no spread the loss is flat, and any threshold would seem best.
    least = lax.stop_gradient(((mean[0] - mean[1]) * 10 / _error.FAR) ** 2)
    variance, variances = jnp.maximum(variance, least), jnp.maximum(variances, least)
    origin, width = lax.stop_gradient((mean.mean(), jnp.sqrt(variance).mean()))
    moments = (means - origin) / width, variances / width**2, weights
    frozen = lax.stop_gradient(moments)
    reach = lax.stop_gradient(jnp.abs(mean[0] - origin) / width + 3)
    points = reach * jnp.linspace(-1, 1, SEARCH_POINTS, dtype=means.dtype)[:, None]
    losses = jax.vmap(lambda x: _threshold_loss(x, (*frozen, 1)))(points)
    scale = 1 / (0.3 - 2 * losses.min())

    def bisect(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, step = carry
        return x - step * jnp.sign(jax.grad(_threshold_loss)(x, (*frozen, scale))), step / 2

    start = points[losses.argmin()], reach / (SEARCH_POINTS - 1)
    x, _ = lax.fori_loop(0, jnp.finfo(means.dtype).nmant, bisect, varying_like(start, start))
    return origin + width * _minimize.implicit(_threshold_loss, x, (*moments, scale))[0]


def _place(
    contrast: Contrast, labels: Array, task_weights: Array, placement: str
) -> tuple[Array, ...]:
    coefficients = contrast.shares * labels
    means, variances = contrast.moments(coefficients)
    weights = _error.side_weights(contrast, task_weights)
    # A side whose tasks all have zero weight must still be told from the other.
    equal = _error.side_weights(contrast, jnp.ones_like(task_weights))
    weights = jnp.where((weights.sum(0) > 0).all(), weights, equal)
    mean, variance = _pooled(weights, means, variances)
    deviations = jnp.sqrt(variances)
    own, orientation = _error.own_thresholds(means, deviations, contrast.priors)
    if placement == "optimal":
        log_errors = _error.log_side_errors(means, deviations, own, orientation)
        futile = _error.is_futile(log_errors, contrast.priors)
        odds = jnp.sign(contrast.priors[:, 1] - contrast.priors[:, 0])
        own += jnp.where(futile, orientation * odds * _error.FAR * deviations.sum(1), 0)
        shared = _shared_threshold(weights, means, variances)
    else:
        orientation = jnp.ones_like(orientation)
        own, shared = means.mean(1), mean.mean()
        if placement == "zero":
            own, shared = 0 * own, 0 * shared

    def by_task(own: Array, shared: ArrayLike) -> Array:
        return jnp.append(jnp.where(_error.together(contrast), own, shared), shared)

    return (
        coefficients,
        by_task(own, shared),
        by_task(orientation, 1),
        by_task(means[:, 0], mean[0]),
        by_task(deviations[:, 0], jnp.sqrt(variance[0])),
    )


@any_mesh
@functools.partial(jax.jit, static_argnames="placement")
def classifier(problem: Problem, fit: Fit, *, placement: str = "optimal") -> Classifier:
    """Turn labels into directions and thresholds.

    Args:
        problem: The one that the labels were chosen for.
        fit: From `optimize` or `plain`.
        placement: Thresholds go where the predicted error is `"optimal"`, at the `"midpoint"` of
            the two sides' mean scores, or at `"zero"`, which suits only centred data.
    """
    check_choice("placement", placement, PLACEMENTS)
    coefficients, thresholds, orientation, centres, deviations = map_contrasts(
        lambda contrast, labels: _place(contrast, labels, fit.task_weights, placement),
        problem,
        _error.check_labels(problem, fit.labels),
        choosing=False,
    )
    if problem.layout.own_span:
        spread_out = jnp.zeros((len(coefficients), problem.counts.size), coefficients.dtype)
        coefficients = jnp.put_along_axis(spread_out, problem.slots, coefficients, 1, inplace=False)
    unit, present = score_unit(problem), problem.counts > 0
    return Classifier(
        directions=matmul(coefficients, problem.means),
        thresholds=thresholds * unit,
        orientation=orientation,
        centres=centres * unit,
        deviations=deviations * unit,
        present=jnp.concatenate([present, present.any(0, keepdims=True)]),
        layout=problem.layout,
    )


def _columns(classifier: Classifier, X: ArrayLike, task: ArrayLike | None) -> Array:
    """Each row's column of the thresholds. A task out of range is an unknown one."""
    check_shape("X", X, rows=None, features=classifier.directions.shape[1])
    unknown = len(classifier.present) - 1
    if task is None:
        return jnp.array([unknown])
    task = broadcast("task", task, rows=jnp.shape(X)[0])
    return jnp.where((task >= 0) & (task < unknown), task, unknown)


@any_mesh
@jax.jit
def scores(classifier: Classifier, X: ArrayLike, task: ArrayLike | None = None) -> Array:
    """Scores (rows, contrasts), for a `task` that is unknown, one number, or one for each row.

    A pair's score is positive for its first class. A one-vs-all score is centred and scaled by
    its own class's mean and standard deviation.
    """
    column = _columns(classifier, X, task)
    raw = matmul(X, classifier.directions.T)
    orientation = classifier.orientation.T[column]
    if classifier.layout.one_vs_all:
        return orientation * (raw - classifier.centres.T[column]) / classifier.deviations.T[column]
    return orientation * (raw - classifier.thresholds.T[column])


@any_mesh
@jax.jit
def tally(classifier: Classifier, X: ArrayLike, task: ArrayLike | None, allowed: Array) -> Array:
    """(rows, classes): each `allowed` class's wins or one-vs-all score; the others have -inf."""
    points, allowed = scores(classifier, X, task), jnp.atleast_2d(allowed)
    if not classifier.layout.one_vs_all:
        first, second = pairs(allowed.shape[1]).T
        contested = allowed[:, first] & allowed[:, second]
        wins = jnp.zeros((len(points), allowed.shape[1]), points.dtype)
        wins = wins.at[:, first].add((contested & (points >= 0)).astype(points.dtype))
        points = wins.at[:, second].add((contested & (points < 0)).astype(points.dtype))
    return jnp.where(allowed, points, -jnp.inf)


@any_mesh
@jax.jit
def predict(classifier: Classifier, X: ArrayLike, task: ArrayLike | None = None) -> Array:
    """Class numbers (rows,), among the task's classes. A tied vote goes to the smallest."""
    allowed = classifier.present[_columns(classifier, X, task)]
    return tally(classifier, X, task, allowed).argmax(1)


def side_errors(classifier: Classifier, means: Array, variances: Array, known_task: bool) -> Array:
    """(contrasts, tasks, 2): the share of each side that falls on the other, for such scores."""
    columns = slice(-1) if known_task else slice(-1, None)
    # One row has no spread, and is right or wrong; a finite steepness keeps its gradient finite.
    least = lax.stop_gradient(classifier.deviations[:, -1, None, None]) / _error.FAR
    deviations = jnp.sqrt(floored(jnp.maximum(variances, least**2)))
    thresholds, orientation = classifier.thresholds[:, columns], classifier.orientation[:, columns]
    return jnp.exp(_error.log_side_errors(means, deviations, thresholds, orientation))


def moments_on(classifier: Classifier, cells: stats.Cells) -> tuple[Array, Array, Array]:
    """Raw scores' means and variances on other cells, and the priors: (contrasts, tasks, 2)."""
    tasks, classes = len(classifier.present) - 1, classifier.present.shape[1]
    directions, layout = classifier.directions, classifier.layout
    check_shape("cells", cells.means, tasks=tasks, classes=classes, features=directions.shape[1])
    counts = cells.weights.astype(directions.dtype)
    means = einsum("cd,tkd->ctk", directions, cells.means)
    covariances = stats.covariances(cells)
    variances = lax.map(
        lambda covariance: (matmul(directions, covariance) * directions).sum(1),
        covariances.reshape(-1, *covariances.shape[2:]),
    )
    variances = jnp.broadcast_to(variances.T.reshape(-1, *covariances.shape[:2]), means.shape)
    if layout.one_vs_all:
        mixes = jax.vmap(class_mix, (None, 0))(counts, jnp.arange(classes))
        means, variances = jax.vmap(merge_sides)(mixes, means, variances)
    else:
        means, variances = (
            jnp.take_along_axis(m, pairs(classes)[:, None], 2) for m in (means, variances)
        )
    return means, variances, side_priors(layout, side_counts(layout, counts))


@any_mesh
@functools.partial(jax.jit, static_argnames="known_task")
def evaluate(classifier: Classifier, cells: stats.Cells, *, known_task: bool = True) -> Array:
    """This classifier's error (contrasts, tasks) on other cells, taking them to be Gaussian.

    It uses each task's thresholds, or with `known_task=False` the shared ones. A task with one
    side of a contrast has that side's error, and one with neither has zero.
    """
    means, variances, priors = moments_on(classifier, cells)
    return (priors * side_errors(classifier, means, variances, known_task)).sum(-1)
