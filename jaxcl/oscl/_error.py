"""The error of thresholding two Gaussians, and the loss that labels are chosen by."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.meshes import any_mesh
from jaxcl._core.shapes import check_shape
from jaxcl.oscl._contrast import Contrast, map_contrasts, score_unit
from jaxcl.oscl._problem import Problem

SIDES = np.array([1, -1], np.int8)  # The first side should score above the threshold.
FAR = 1e4  # Standard deviations. Nothing changes beyond it, and its square is safe in float32.
ASYMPTOTIC = {"float32": 12.0, "float64": 36.0}  # where the tail itself is about to underflow


@jax.custom_jvp
def log_tail(z: Array) -> Array:
    """`log(Phi(-z))`: `log_ndtr` with one `erfc` and one `log`, as this is the inner loop."""
    far = z > ASYMPTOTIC[z.dtype.name]
    inverse = 1 / z**2
    series = (1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse * (1 - 7 * inverse)))) / z
    tail = jnp.where(far, series / math.sqrt(2 * math.pi), lax.erfc(z / math.sqrt(2)) / 2)
    return jnp.log(tail) - jnp.where(far, z**2 / 2, 0)


@log_tail.defjvp
def _log_tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,), value = primals, log_tail(*primals)
    limit = ASYMPTOTIC[z.dtype.name]
    near, far = jnp.minimum(z, limit), jnp.maximum(z, limit)
    density = jnp.exp(-(near**2) / 2 - jnp.where(z > limit, 0, value)) / math.sqrt(2 * math.pi)
    hazard = jnp.where(z > limit, far + (1 - (2 - 10 / far**2) / far**2) / far, density)
    return value, -hazard * tangents[0]


def own_thresholds(means: Array, deviations: Array, priors: Array) -> tuple[Array, Array]:
    """Each task's best threshold, where its sides' weighted densities cross, and its orientation.

    Where they never cross, or the crossing is worse than always naming the likelier side, the
    threshold is put out of reach, which does just that.
    """
    orientation = jnp.where(means[..., 0] >= means[..., 1], 1, -1).astype(means.dtype)
    first, second = deviations[..., 0], deviations[..., 1]
    scale = first + second
    gap = jnp.minimum(orientation * (means[..., 0] - means[..., 1]) / scale, FAR)
    a, b = first / scale, second / scale
    priors = jnp.where(priors.min(-1, keepdims=True) > 0, priors, 1)
    odds = 2 * jnp.log(priors[..., 1] * a / (priors[..., 0] * b))

    epsilon = jnp.finfo(means.dtype).eps
    discriminant = gap**2 + (a - b) * odds
    crosses = discriminant > epsilon**2
    root = jnp.sqrt(jnp.where(crosses, discriminant, 1))
    offset = (gap**2 + a**2 * odds) / (
        b * gap + a * root
    )  # from the second side, in its deviations
    offset = jnp.where(crosses, offset, jnp.where(priors[..., 0] > priors[..., 1], -FAR, FAR))
    offset = jnp.where(~crosses & (priors[..., 0] == priors[..., 1]), gap, offset)
    crossing = means[..., 1] + orientation * second * jnp.clip(offset, -FAR, FAR)
    apart = means[..., 1] + b * (means[..., 0] - means[..., 1])
    return jnp.where(gap < FAR, crossing, apart), orientation


def log_side_errors(
    means: Array, deviations: Array, thresholds: Array, orientation: Array
) -> Array:
    """(..., 2): the log of the chance that a row of each side falls on the other."""
    z = SIDES * orientation[..., None] * (means - thresholds[..., None]) / deviations
    return log_tail(jnp.clip(z, -FAR, FAR))


def log_own_errors(means: Array, deviations: Array, priors: Array) -> Array:
    """`log_side_errors` at the best thresholds, never worse than naming the likelier side."""
    log_errors = log_side_errors(means, deviations, *own_thresholds(means, deviations, priors))
    return capped(log_errors, priors)


def is_futile(log_errors: Array, priors: Array) -> Array:
    """Whether always naming the likelier side would do better."""
    return (priors * jnp.exp(log_errors)).sum(-1) > priors.min(-1)


def capped(log_errors: Array, priors: Array, applies: Array | bool = True) -> Array:
    """Replace errors that are futile with those of always naming the likelier side."""
    first_loses = priors[..., :1] <= priors[..., 1:]
    constant = jnp.where(first_loses == (SIDES > 0), 0, -(FAR**2)).astype(log_errors.dtype)
    return jnp.where((applies & is_futile(log_errors, priors))[..., None], constant, log_errors)


def together(contrast: Contrast) -> Array:
    """(tasks,): whether the task has both sides."""
    return (contrast.rows > 0).all(-1) & (contrast.owner[:, 0] == contrast.owner[:, 1])


def side_weights(contrast: Contrast, task_weights: Array) -> Array:
    """(tasks, 2): each side's part in the loss. If all would be zero, tasks count equally."""
    present = contrast.rows > 0
    # A side that is alone in its task counts as it would beside an average partner.
    priors = jnp.where(together(contrast)[:, None], contrast.priors, present * contrast.overall)
    weights = task_weights[contrast.owner] * priors
    weights = jnp.where(weights.sum() > 0, weights, priors)
    return weights / jnp.where(weights.sum() > 0, weights.sum(), 1)


def is_complete(contrast: Contrast) -> Array:
    """Whether every task that has one side has the other, and so can have its own threshold."""
    return (together(contrast) | (contrast.rows == 0).all(-1)).all()


def log_loss(
    means: Array,
    variances: Array,
    weights: Array,
    threshold: Array,
    priors: Array | None,
    own: Array | None,
    first_order: bool = False,
) -> Array:
    """The log of the weighted error, at each task's `own` threshold or else at this shared one.

    `priors` is None where no contrast has own thresholds, which saves computing them. The error is
    stationary in a best threshold, so a `first_order` derivative may skip it; a second may not.
    """
    deviations = jnp.sqrt(variances)
    thresholds, orientation = jnp.full(len(means), threshold), jnp.ones(len(means), means.dtype)
    if priors is not None and own is not None:
        best, turned = own_thresholds(means, deviations, priors)
        best = lax.stop_gradient(best) if first_order else best
        thresholds = jnp.where(own, best, thresholds)
        orientation = jnp.where(own, turned, orientation)
    log_errors = log_side_errors(means, deviations, thresholds, orientation)
    if priors is not None and own is not None:
        log_errors = capped(log_errors, priors, own)
    # Shifted by hand: a side without weight must not set the scale, yet needs a finite derivative.
    peak = lax.stop_gradient(jnp.where(weights > 0, log_errors, -(FAR**2)).max())
    total = (weights * jnp.exp(jnp.minimum(log_errors - peak, 30))).sum()
    return peak + jnp.log(jnp.where(total > 0, total, 1))


def check_labels(problem: Problem, labels: ArrayLike) -> Array:
    """Refuse labels of the wrong shape."""
    contrasts, slots = problem.slots.shape
    check_shape("labels", labels, contrasts=contrasts, slots=slots)
    return jnp.asarray(labels, problem.gram.dtype)


@any_mesh
@jax.jit
def moments(problem: Problem, labels: ArrayLike) -> tuple[Array, Array]:
    """The mean and variance (contrasts, tasks, 2) of a fresh row's score on each side (Theorem 1).

    The score is `sum over slots of label * cell's share of the rows * (cell's mean . x)`, before
    any threshold. An empty side has zeros.
    """

    def one(contrast: Contrast, labels: Array) -> tuple[Array, Array]:
        means, variances = contrast.moments(contrast.shares * labels)
        return means, jnp.where(contrast.rows > 0, variances, 0)

    means, variances = map_contrasts(one, problem, check_labels(problem, labels), choosing=False)
    unit = score_unit(problem)
    return means * unit, variances * unit * unit


@any_mesh
@jax.jit
def error(problem: Problem, labels: ArrayLike) -> Array:
    """The predicted error (contrasts, tasks), with each task's own threshold and orientation.

    It is zero, with no gradient, where `problem.valid` is false.
    """

    def one(contrast: Contrast, labels: Array) -> Array:
        means, variances = contrast.moments(contrast.shares * labels)
        log_errors = log_own_errors(means, jnp.sqrt(variances), contrast.priors)
        return (contrast.priors * jnp.exp(log_errors)).sum(-1)

    errors = map_contrasts(one, problem, check_labels(problem, labels), choosing=False)
    return jnp.where(problem.valid, errors, 0)
