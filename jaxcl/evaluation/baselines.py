"""Other ways to weight experts online, to compare with.

Each takes agreements (users, steps, experts) as `ist.simulate` does, and returns the scores
(users, steps) given before each row was learned. A row of zeros is padding: it teaches nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core import as_float, check_shape, matmul

__all__ = ["adahedge", "fixed", "hedge", "logistic"]


def _follow(
    step: Callable[[Any, Array], tuple[Any, Array]], start: Any, agreement: ArrayLike
) -> Array:
    return jax.vmap(lambda rows: lax.scan(step, start, rows)[1])(as_float(agreement))


def _start(agreement: ArrayLike, prior: ArrayLike | None) -> Array:
    check_shape("agreement", agreement, users=None, steps=None, experts=None)
    experts = jnp.shape(agreement)[2]
    prior = jnp.ones(experts) if prior is None else jnp.asarray(prior)
    check_shape("prior", prior, experts=experts)
    return (prior / prior.sum()).astype(as_float(agreement).dtype)


@jax.jit
def fixed(agreement: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Weights that never change: these, or equal ones."""
    return matmul(as_float(agreement), _start(agreement, weights))


@jax.jit
def hedge(agreement: ArrayLike, beta: ArrayLike, prior: ArrayLike | None = None) -> Array:
    """Hedge (Freund and Schapire): a wrong expert's weight is multiplied by `beta`."""

    def step(logits: Array, row: Array) -> tuple[Array, Array]:
        return logits + jnp.log(beta) * (1 - row) / 2, matmul(row, jax.nn.softmax(logits))

    return _follow(step, jnp.log(_start(agreement, prior)), agreement)


@jax.jit
def adahedge(agreement: ArrayLike) -> Array:
    """AdaHedge (de Rooij, van Erven, Gruenwald and Koolen), which sets its own rate."""
    equal = _start(agreement, None)

    def mix(losses: Array, rate: Array) -> tuple[Array, Array]:
        weights = jnp.exp(-rate * (losses - losses.min()))
        return weights / weights.sum(), losses.min() - jnp.log(weights.mean()) / rate

    def step(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        losses, gap = carry
        rate, loss = jnp.log(max(row.size, 2)) / jnp.maximum(gap, 1e-9), (1 - row) / 2
        (weights, before), (_, after) = mix(losses, rate), mix(losses + loss, rate)
        gap += jnp.maximum(matmul(weights, loss) - (after - before), 0)
        return (losses + loss - losses.min(), gap), matmul(row, weights)

    return _follow(step, (0 * equal, 0 * equal[0]), agreement)


@jax.jit
def logistic(agreement: ArrayLike, rate: ArrayLike, prior: ArrayLike | None = None) -> Array:
    """Online logistic regression on the experts' outputs, whose weights may be negative."""

    def step(weights: Array, row: Array) -> tuple[Array, Array]:
        score = matmul(row, weights)
        return weights + rate * jax.nn.sigmoid(-score) * row, score

    return _follow(step, _start(agreement, prior), agreement)
