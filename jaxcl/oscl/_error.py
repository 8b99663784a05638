"""The error of telling two Gaussians apart by a threshold.

With priors p and threshold t, and with the first side's mean m above the second's,

    error = p_1 Phi((t - m_1) / s_1) + p_2 Phi((m_2 - t) / s_2).

Errors are carried as logarithms, so that they and their gradients are useful even at 1e-30. An
axis of length 2 is always the two sides. An *orientation* is 1 where the first side lies above the
threshold, and -1 where it lies below.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SIDES = np.array([1, -1], np.int8)  # The first side should score above the threshold.
FAR = 1e4  # Nothing changes beyond this many deviations, and its square is safe in float32.
ASYMPTOTIC = {"float32": 12.0, "float64": 36.0}  # From here on, the tail itself would underflow.


@jax.custom_jvp
def log_tail(z: Array) -> Array:
    """Return `log(Phi(-z))`.

    This is the inner loop, so it takes one `erfc` and one `log` where JAX's `log_ndtr` takes
    several. Its slope also stays accurate far out in float32.
    """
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


def best_thresholds(means: Array, deviations: Array, priors: Array) -> tuple[Array, Array]:
    """Return each task's threshold, where its sides' weighted densities cross, and orientation.

    Where they never cross, the threshold is put out of reach, so that the likelier side is always
    predicted.
    """
    orientation = jnp.where(means[..., 0] >= means[..., 1], 1, -1).astype(means.dtype)
    first, second = deviations[..., 0], deviations[..., 1]
    # In units of the two deviations' sum, the crossing is the root of a quadratic.
    scale = first + second
    gap = jnp.minimum(orientation * (means[..., 0] - means[..., 1]) / scale, FAR)
    a, b = first / scale, second / scale
    priors = jnp.where(priors.min(-1, keepdims=True) > 0, priors, 1)
    odds = 2 * jnp.log(priors[..., 1] * a / (priors[..., 0] * b))
    discriminant = gap**2 + (a - b) * odds
    crosses = discriminant > jnp.finfo(means.dtype).eps ** 2
    root = jnp.sqrt(jnp.where(crosses, discriminant, 1))

    # The offset is from the second side's mean, in that side's deviations.
    offset = (gap**2 + a**2 * odds) / (b * gap + a * root)
    offset = jnp.where(crosses, offset, jnp.where(priors[..., 0] > priors[..., 1], -FAR, FAR))
    offset = jnp.where(~crosses & (priors[..., 0] == priors[..., 1]), gap, offset)
    crossing = means[..., 1] + orientation * second * jnp.clip(offset, -FAR, FAR)
    between = means[..., 1] + b * (means[..., 0] - means[..., 1])
    return jnp.where(gap < FAR, crossing, between), orientation


def log_side_errors(means: Array, deviations: Array, threshold: Array, sign: Any = 1) -> Array:
    """Return the log of each side's error at a threshold whose orientation is `sign`."""
    z = SIDES * jnp.expand_dims(sign, -1) * (means - threshold[..., None]) / deviations
    return log_tail(jnp.clip(z, -FAR, FAR))


def is_futile(log_errors: Array, priors: Array) -> Array:
    """Return whether always predicting the likelier side would make fewer errors."""
    return (priors * jnp.exp(log_errors)).sum(-1) > priors.min(-1)


def capped(log_errors: Array, priors: Array, applies: Array | bool = True) -> Array:
    """Replace futile errors with those of always predicting the likelier side."""
    first_loses = priors[..., :1] <= priors[..., 1:]
    constant = jnp.where(first_loses == (SIDES > 0), 0, -(FAR**2)).astype(log_errors.dtype)
    return jnp.where((applies & is_futile(log_errors, priors))[..., None], constant, log_errors)


def log_total(log_errors: Array, weights: Array) -> Array:
    """Return the log of the weighted sum of errors.

    `logsumexp` will not do: a side with no weight must not set the scale, and yet the derivative
    with respect to its weight must be finite.
    """
    peak = lax.stop_gradient(jnp.where(weights > 0, log_errors, -(FAR**2)).max())
    total = (weights * jnp.exp(jnp.minimum(log_errors - peak, 30))).sum()
    return peak + jnp.log(jnp.where(total > 0, total, 1))
