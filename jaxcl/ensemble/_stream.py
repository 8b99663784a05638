"""One user's stream: screen each row, predict it, and let every contrast's learner learn it."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import ist
from jaxcl._core.containers import container, static
from jaxcl._core.loops import scan_in_pieces
from jaxcl.ensemble import contrasts
from jaxcl.ensemble._learner import SHARPNESS, Learner, Row, numbers
from jaxcl.ensemble._tableau import parts_of
from jaxcl.ist import Status

# The members' weights are held for this many rows at a time. It takes about as much memory as
# their states.
PIECE = 64
NO_CLASS = -1


@container
class State:
    """One user's learners, or with a leading axis many users'. The fields are private."""

    learner: Learner
    learned: Any  # the learner's states, with an axis of contrasts
    weights: Array  # (contrasts, experts), and in a signed ensemble the bias after them
    seen: Array  # rows that were learned
    status: Array
    classes: int = static()
    contrasts: str = static()
    signed: bool = static()

    @property
    def experts(self) -> int:
        """How many there are."""
        return self.weights.shape[-1] - self.signed


@container
class Ballots:
    """Some rows of one user."""

    votes: Array  # (steps, experts) or (steps, experts, classes)
    y: Array
    valid: Array
    weight: Array | None


def screen(ballots: Ballots, classes: int) -> tuple[Ballots, Array, Array]:
    """The rows made harmless and valid only if they can be learned; those to predict; the flags."""
    votes, y, weight = ballots.votes, ballots.y, ballots.weight
    finite = jnp.isfinite(votes).all(range(1, votes.ndim))
    if votes.ndim == 2:
        readable = _is_whole(votes, NO_CLASS, classes).all(1)
        votes = jnp.where(readable[:, None], votes, 0).astype(jnp.int32)
    else:
        totals = lax.stop_gradient(votes.sum(2, keepdims=True))
        readable = contrasts.are_shares(votes).all(1)
        votes = jnp.where(readable[:, None, None], votes, 0) / jnp.fmax(totals, 1)
    labelled = _is_whole(y, 0, classes)
    usable = jnp.ones_like(labelled) if weight is None else jnp.isfinite(weight) & (weight >= 0)

    faults = {
        Status.NOT_FINITE: ~finite,
        Status.BAD_CLASS: finite & ~(readable & labelled),
        Status.BAD_WEIGHT: ~usable,
    }
    raised = [jnp.int32(flag) * (ballots.valid & rows).any() for flag, rows in faults.items()]
    flags = functools.reduce(jnp.bitwise_or, raised)
    sound = ballots.valid & readable & labelled & usable
    y, weight = jnp.where(sound, y, 0), None if weight is None else jnp.where(sound, weight, 0)
    return Ballots(votes, y.astype(jnp.int32), sound, weight), ballots.valid & readable, flags


def _is_whole(numbers: Array, least: int, beyond: int) -> Array:
    numbers = numbers.astype(jnp.result_type(numbers, jnp.int32))
    return (numbers >= least) & (numbers < beyond) & (numbers == jnp.floor(numbers))


def _piece(state: State, ballots: Ballots) -> tuple[State, tuple[Array, Array, Array]]:
    """The state, and each row's logits, its prediction, and the weights after it."""
    ballots, predicted, flags = screen(ballots, state.classes)
    table = contrasts.signs(state.classes, state.contrasts)
    signs = numbers(table, state.weights)
    outputs = contrasts.outputs(ballots.votes, signs, state.signed).astype(signs.dtype)

    def contrast(learned: Any, outputs: Array, side: Array) -> tuple[Any, Array]:
        rows = Row(outputs * side[:, None], ballots.weight)
        return state.learner.follow(learned, rows, ballots.valid & (side != 0))

    learned, path = jax.vmap(contrast, (0, 1, 1), (0, 1))(state.learned, outputs, signs[ballots.y])
    sharpness = numbers(getattr(state.learner, "sharpness", SHARPNESS), signs)
    logits = contrasts.logits(
        sharpness * (path[:-1] * outputs).sum(-1), contrasts.membership(table)
    )
    logits = jnp.where(predicted[:, None], logits, 0)
    predictions = jnp.where(predicted, logits.argmax(1).astype(jnp.int32), NO_CLASS)
    flags |= jnp.where(jnp.isfinite(path[-1]).all(), 0, jnp.int32(Status.DIVERGED))
    seen = state.seen + ballots.valid.sum(dtype=jnp.int32)
    state = replace(
        state, learned=learned, weights=path[-1], seen=seen, status=state.status | flags
    )
    return state, (logits, predictions, path[1:])


def follow(
    state: State, ballots: Ballots, weights_every: int | None
) -> tuple[State, Array, Array, Array | None]:
    """The state, the logits and predictions before each row, and the weights at every k-th."""
    if ballots.weight is not None:  # A state gains room for row weights when it first meets them.
        state, _ = _piece(state, jax.tree.map(lambda leaf: leaf[:0], ballots))
    every, steps = weights_every or 1, ballots.y.size

    def piece(carry: tuple[State, Any], offered: tuple[Ballots, Array]) -> tuple[Any, Any]:
        (state, kept), (ballots, slots) = carry, offered
        state, (logits, predictions, path) = _piece(state, ballots)
        if kept is not None:
            kept = kept.at[slots - 1].set(path, mode="drop", wrap_negative_indices=False)
        return (state, kept), (logits, predictions)

    counts = jnp.arange(1, steps + 1)
    slots = jnp.where(counts % every == 0, counts // every, 0)  # from 1, since padding is 0
    shape = steps // every, *state.weights.shape
    kept = None if weights_every is None else jnp.zeros(shape, state.weights.dtype)
    (state, kept), (logits, predictions) = scan_in_pieces(
        piece, (state, kept), (ballots, slots), PIECE
    )
    return state, logits, predictions, kept


def status(state: State) -> Array:
    """One user's flags, with those of every tableau."""
    flags = [part.status.ravel() for part in parts_of(state.learned, ist.State)]
    empty = jnp.where(state.seen == 0, jnp.int32(Status.EMPTY), 0)
    return functools.reduce(jnp.bitwise_or, map(jnp.bitwise_or.reduce, flags), state.status | empty)
