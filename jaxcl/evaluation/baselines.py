"""Simple ways to weight experts online, to compare IST and the ensemble with.

Each takes its rows in one of two forms:

- *Agreements* (users, steps, experts), as for `ist.simulate`: +1 where an expert is right and -1
  where it is wrong. A score is then positive where the weighted vote is right. A row of zeros is
  padding, and teaches nothing.
- *Votes*, with `y=` and `classes=`, as for `ensemble.simulate`: class numbers (users, steps,
  experts), or probabilities (users, steps, experts, classes). Each class then gets its weighted
  vote, and all classes share one set of weights. A row teaches nothing if every expert abstains,
  or if its label is no class.

`evaluation.mistakes` reads both kinds of score. Here the first expert is always right, and Hedge
learns that from two rows:

>>> from jaxcl.evaluation import mistakes
>>> agreement = jnp.tile(jnp.array([1, -1, -1]), (1, 4, 1))
>>> mistakes(hedge(agreement, beta=0.6)).tolist()
[[1.0, 1.0, 0.0, 0.0]]
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count, require
from jaxcl._core.meshes import any_mesh_by_user
from jaxcl._core.operations import as_float, matmul, select
from jaxcl._core.shapes import check_shape

__all__ = ["adahedge", "fixed", "hedge", "logistic"]

# A step takes a state, each expert's share of its vote for each class (experts, classes) and the
# label. It returns the next state, and the weights with which that row was predicted.
Step = Callable[[Any, Array, Array], tuple[Any, Array]]


def _baseline(function: Any) -> Any:
    return any_mesh_by_user(jax.jit(function, static_argnames="classes"))


def _run(step: Step, start: Any, votes: Any, y: Any, classes: Any) -> Array:
    """Take every user through their rows from the same `start`, and return the scores."""

    def one_row(state: Any, row: tuple[Array, Array | None]) -> tuple[Any, Array]:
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

    return jax.vmap(lambda rows: lax.scan(one_row, start, rows)[1])((jnp.asarray(votes), y))


def _start(votes: Any, y: Any, classes: int | None, prior: ArrayLike | None = None) -> Array:
    """Check the arguments, and return the first weights."""
    axes: dict[str, Any] = dict.fromkeys(("users", "steps", "experts"))
    if y is None and classes is None:
        check_shape("agreement", votes, **axes)
    else:
        check_count("classes", classes, least=2)
        check_shape("votes", votes, **axes | ({"classes": classes} if jnp.ndim(votes) > 3 else {}))
        require(y is not None, "with classes, give the labels as y")
        check_shape("y", y, users=jnp.shape(votes)[0], steps=jnp.shape(votes)[1])
    experts = jnp.shape(votes)[2]
    prior = jnp.ones(experts) if prior is None else jnp.asarray(prior)
    check_shape("prior", prior, experts=experts)
    return (prior / prior.sum()).astype(as_float(votes).dtype)


@_baseline
def fixed(
    agreement: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    classes: int | None = None,
) -> Array:
    """Vote with weights that never change.

    Args:
        agreement: Agreements (users, steps, experts), or votes.
        weights: The experts' weights (experts,), scaled here to sum to one. By default, equal.
        y: The true class numbers (users, steps), if `agreement` holds votes.
        classes: The number of classes, if `agreement` holds votes.

    Returns:
        The scores from before each row was learned: (users, steps), or (users, steps, classes) for
        votes.
    """
    start = _start(agreement, y, classes, weights)
    return _run(lambda weights, *_: (weights, weights), start, agreement, y, classes)


@_baseline
def hedge(
    agreement: ArrayLike,
    beta: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    classes: int | None = None,
) -> Array:
    """Run Hedge (Freund and Schapire), which shrinks the weight of every expert that is wrong.

    Args:
        agreement: Agreements (users, steps, experts), or votes.
        beta: The factor, between 0 and 1, by which a wrong expert's weight is multiplied.
        prior: The first weights (experts,). By default they are equal.
        y: The true class numbers (users, steps), if `agreement` holds votes.
        classes: The number of classes, if `agreement` holds votes.

    Returns:
        The scores from before each row was learned: (users, steps), or (users, steps, classes) for
        votes.
    """

    def step(logits: Array, shares: Array, label: Array) -> tuple[Array, Array]:
        return logits + jnp.log(beta) * (1 - shares[:, label]), jax.nn.softmax(logits)

    return _run(step, jnp.log(_start(agreement, y, classes, prior)), agreement, y, classes)


@_baseline
def adahedge(
    agreement: ArrayLike, *, y: ArrayLike | None = None, classes: int | None = None
) -> Array:
    """Run AdaHedge (de Rooij, van Erven, Gruenwald and Koolen): Hedge that sets its own rate.

    Args:
        agreement: Agreements (users, steps, experts), or votes.
        y: The true class numbers (users, steps), if `agreement` holds votes.
        classes: The number of classes, if `agreement` holds votes.

    Returns:
        The scores from before each row was learned: (users, steps), or (users, steps, classes) for
        votes.
    """
    equal = _start(agreement, y, classes)

    def mix(losses: Array, rate: Array) -> tuple[Array, Array]:
        """Return Hedge's weights, and the soft minimum of the experts' total losses."""
        weights = jnp.exp(-rate * (losses - losses.min()))
        return weights / weights.sum(), losses.min() - jnp.log(weights.mean()) / rate

    def step(state: tuple[Array, Array], shares: Array, label: Array) -> tuple[Any, Array]:
        losses, gap = state  # The gap is by how much Hedge has fallen behind that soft minimum.
        rate, loss = jnp.log(max(equal.size, 2)) / jnp.maximum(gap, 1e-9), 1 - shares[:, label]
        (weights, before), (_, after) = mix(losses, rate), mix(losses + loss, rate)
        gap += jnp.maximum(matmul(weights, loss) - (after - before), 0)
        return (losses + loss - losses.min(), gap), weights

    return _run(step, (0 * equal, 0 * equal[0]), agreement, y, classes)


@_baseline
def logistic(
    agreement: ArrayLike,
    rate: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    classes: int | None = None,
) -> Array:
    """Run online logistic regression on the experts' outputs. Its weights may become negative.

    Args:
        agreement: Agreements (users, steps, experts), or votes.
        rate: The size of a gradient step.
        prior: The first weights (experts,), scaled here to sum to one. By default they are equal.
        y: The true class numbers (users, steps), if `agreement` holds votes.
        classes: The number of classes, if `agreement` holds votes.

    Returns:
        The scores from before each row was learned: (users, steps), or (users, steps, classes) for
        votes.
    """

    def step(weights: Array, shares: Array, label: Array) -> tuple[Array, Array]:
        chances = jax.nn.softmax(matmul(weights, shares))
        return weights + rate * matmul(shares[:, label, None] - shares, chances), weights

    return _run(step, _start(agreement, y, classes, prior), agreement, y, classes)
