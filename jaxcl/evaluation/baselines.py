"""Other ways to weight experts online, to compare with.

Each takes agreements (users, steps, experts) as `ist.simulate` does, and returns the scores
(users, steps) given before each row was learned. A row of zeros is padding: it teaches nothing.

With `y=` and `classes=`, each takes votes as `ensemble.simulate` does, and returns every class's
weighted vote (users, steps, classes), from one set of weights for all classes. There a row
teaches nothing if all abstain, or if its label is no class. `evaluation.mistakes` reads both
kinds of result.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count
from jaxcl._core.meshes import any_mesh_by_user
from jaxcl._core.operations import as_float, matmul, select
from jaxcl._core.shapes import check_shape

__all__ = ["adahedge", "fixed", "hedge", "logistic"]

# From a state, the experts' shares (experts, classes) and the label, to the next state and the
# weights that were used for that row.
Step = Callable[[Any, Array, Array], tuple[Any, Array]]

_jit = functools.partial(jax.jit, static_argnames="classes")


def _follow(step: Step, start: Any, votes: Any, y: Any, classes: Any) -> Array:
    def turn(state: Any, row: tuple[Array, Array | None]) -> tuple[Any, Array]:
        votes, label = row
        if label is None:  # Agreements are votes between two classes, of which the first is true.
            agreement = as_float(votes)
            shares = jnp.stack([1 + agreement, 1 - agreement], 1) / 2
            state, weights = step(state, shares, jnp.int32(0))
            return state, matmul(weights, agreement)
        shares = as_float(votes if votes.ndim == 2 else votes[:, None] == jnp.arange(classes))
        # An abstention is an equal share for every class.
        spread = shares + (1 - shares.sum(1, keepdims=True)) / classes
        is_label = label == jnp.arange(classes)
        learned, weights = step(state, spread, is_label.argmax())
        return select(is_label.any(), learned, state), matmul(weights, shares)

    return jax.vmap(lambda rows: lax.scan(turn, start, rows)[1])((jnp.asarray(votes), y))


def _start(votes: Any, y: Any, classes: int | None, prior: ArrayLike | None = None) -> Array:
    """Check the arguments, and return the first weights."""
    axes: dict[str, Any] = dict.fromkeys(("users", "steps", "experts"))
    if y is None and classes is None:
        check_shape("agreement", votes, **axes)
    else:
        check_count("classes", classes, least=2)
        check_shape("votes", votes, **axes | ({"classes": classes} if jnp.ndim(votes) > 3 else {}))
        if y is None:
            raise ValueError("with classes, give the labels as y")
        check_shape("y", y, users=jnp.shape(votes)[0], steps=jnp.shape(votes)[1])
    experts = jnp.shape(votes)[2]
    prior = jnp.ones(experts) if prior is None else jnp.asarray(prior)
    check_shape("prior", prior, experts=experts)
    return (prior / prior.sum()).astype(as_float(votes).dtype)


@any_mesh_by_user
@_jit
def fixed(
    agreement: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    classes: int | None = None,
) -> Array:
    """Weights that never change: these, or equal ones."""
    start = _start(agreement, y, classes, weights)
    return _follow(lambda weights, *_: (weights, weights), start, agreement, y, classes)


@any_mesh_by_user
@_jit
def hedge(
    agreement: ArrayLike,
    beta: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    classes: int | None = None,
) -> Array:
    """Hedge (Freund and Schapire): a wrong expert's weight is multiplied by `beta`."""

    def step(logits: Array, shares: Array, label: Array) -> tuple[Array, Array]:
        return logits + jnp.log(beta) * (1 - shares[:, label]), jax.nn.softmax(logits)

    return _follow(step, jnp.log(_start(agreement, y, classes, prior)), agreement, y, classes)


@any_mesh_by_user
@_jit
def adahedge(
    agreement: ArrayLike, *, y: ArrayLike | None = None, classes: int | None = None
) -> Array:
    """AdaHedge (de Rooij, van Erven, Gruenwald and Koolen), which sets its own rate."""
    equal = _start(agreement, y, classes)

    def mix(losses: Array, rate: Array) -> tuple[Array, Array]:
        weights = jnp.exp(-rate * (losses - losses.min()))
        return weights / weights.sum(), losses.min() - jnp.log(weights.mean()) / rate

    def step(state: tuple[Array, Array], shares: Array, label: Array) -> tuple[Any, Array]:
        losses, gap = state
        rate, loss = jnp.log(max(equal.size, 2)) / jnp.maximum(gap, 1e-9), 1 - shares[:, label]
        (weights, before), (_, after) = mix(losses, rate), mix(losses + loss, rate)
        gap += jnp.maximum(matmul(weights, loss) - (after - before), 0)
        return (losses + loss - losses.min(), gap), weights

    return _follow(step, (0 * equal, 0 * equal[0]), agreement, y, classes)


@any_mesh_by_user
@_jit
def logistic(
    agreement: ArrayLike,
    rate: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    classes: int | None = None,
) -> Array:
    """Online logistic regression on the experts' outputs, whose weights may be negative."""

    def step(weights: Array, shares: Array, label: Array) -> tuple[Array, Array]:
        chances = jax.nn.softmax(matmul(weights, shares))
        return weights + rate * matmul(shares[:, label, None] - shares, chances), weights

    return _follow(step, _start(agreement, y, classes, prior), agreement, y, classes)
