"""Fit the weights that new users start from to offline rows, which are all known in advance."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.operations import matmul
from jaxcl.ensemble._committee import Committee
from jaxcl.ensemble._learner import Learner
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._smooth import project

STEPS = 300  # of gradient descent


def start(learner: Learner, agreement: Array, settings: Settings, signed: bool) -> Any:
    """Return a new user's state for one contrast, given offline agreements (rows, experts).

    Rows of zeros are padding. With `signed`, the last expert is the bias, and the prior may have
    negative weights. Not every member can start there, so a committee begins by trusting the
    members that fit the offline rows best.
    """
    rows = jnp.maximum((agreement != 0).any(1).sum(), 1).astype(agreement.dtype)
    state = learner.init(_fit_prior(agreement, rows, settings, signed))
    if not (signed and isinstance(learner, Committee)):
        return state
    losses = learner.losses_on(state, agreement)
    return replace(state, losses=empirical.OFFLINE_HEAD_START * (losses - losses.min()) / rows)


def _fit_prior(agreement: Array, rows: Array, settings: Settings, signed: bool) -> Array:
    """Minimise the mean logistic loss, plus a penalty on the distance from equal weights.

    The penalty fades as the rows grow in number. The method is Nesterov's accelerated gradient.
    Unless `signed`, the weights are kept non-negative and summing to one.
    """
    dtype, experts = agreement.dtype, agreement.shape[1] - signed
    slope, rate = jnp.asarray(settings.slope, dtype), jnp.asarray(settings.rates, dtype).max()
    equal = (jnp.arange(agreement.shape[1]) < experts).astype(dtype) / experts
    # While the weights must sum to one, only moves that keep their sum matter.
    centred = agreement if signed else agreement - agreement.mean(1, keepdims=True)
    penalty = lax.rsqrt(rows) / (4 * rate)
    largest = jnp.linalg.eigvalsh(lax.stop_gradient(matmul(centred.T, centred)))[-1]
    curvature = slope / 4 * largest / rows + penalty

    def step(count: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead = points[0] + (count / (count + 3)).astype(dtype) * (points[0] - points[1])
        descent = matmul(jax.nn.sigmoid(-slope * matmul(agreement, ahead)), centred) / rows
        moved = ahead + (descent - penalty * (ahead - equal)) / curvature
        return moved if signed else project(moved), points[0]

    return lax.fori_loop(0, STEPS, step, (equal, equal))[0]
