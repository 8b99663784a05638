"""The weights that new users start from, fitted to offline rows all at once."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.operations import matmul
from jaxcl.ensemble._committee import Committee
from jaxcl.ensemble._learner import Learner
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._smooth import project

STEPS = 300
HEAD_START = 10  # The offline rows say as much about whom to trust as this many of a user's own.


def start(learner: Learner, agreement: Array, settings: Settings, signed: bool) -> Any:
    """A new user's state, given offline rows (rows, experts). Rows of zeros are padding.

    With `signed` the last expert is the bias. Not every member can then start at the prior, so a
    committee first trusts those that suit the offline rows.
    """
    rows = jnp.maximum((agreement != 0).any(1).sum(), 1).astype(agreement.dtype)
    state = learner.init(_prior(agreement, rows, settings, signed))
    if not (signed and isinstance(learner, Committee)):
        return state
    losses = learner.losses_on(state, agreement)
    return replace(state, losses=HEAD_START * (losses - losses.min()) / rows)


def _prior(agreement: Array, rows: Array, settings: Settings, signed: bool) -> Array:
    """The least mean logistic loss, with a pull to equal weights that fades as rows come.

    It is found by Nesterov's accelerated gradient: on the simplex, unless `signed`.
    """
    dtype, experts = agreement.dtype, agreement.shape[1] - signed
    slope, rate = jnp.asarray(settings.slope, dtype), jnp.asarray(settings.rates, dtype).max()
    equal = (jnp.arange(agreement.shape[1]) < experts).astype(dtype) / experts
    # On the simplex, only moves that keep the sum matter.
    free = agreement if signed else agreement - agreement.mean(1, keepdims=True)
    penalty = lax.rsqrt(rows) / (4 * rate)
    largest = jnp.linalg.eigvalsh(lax.stop_gradient(matmul(free.T, free)))[-1]
    curvature = slope / 4 * largest / rows + penalty

    def step(turn: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead = points[0] + (turn / (turn + 3)).astype(dtype) * (points[0] - points[1])
        pull = matmul(jax.nn.sigmoid(-slope * matmul(agreement, ahead)), free) / rows
        moved = ahead + (pull - penalty * (ahead - equal)) / curvature
        return moved if signed else project(moved), points[0]

    return lax.fori_loop(0, STEPS, step, (equal, equal))[0]
