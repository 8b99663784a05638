"""One user's stream: check each row, predict it, and let every contrast's learner learn it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import ist
from jaxcl._core.containers import container, static
from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.streams import flags_of
from jaxcl.ensemble import contrasts
from jaxcl.ensemble._learner import SHARPNESS, Learner, Row, cast_like, parts_of
from jaxcl.ist import Status

# The stream is learned in pieces of this many rows. The members' weights for one piece then take
# about as much memory as the members' states.
PIECE = 64
NO_CLASS = -1


@container
class State:
    """One user's learners or, with a leading axis, many users'.

    `init` and `simulate` make one, and `jaxcl.save` can store it. Its fields are private: read it
    with `weights` and `bias`.
    """

    learner: Learner
    learned: Any | None  # the learner's states, with an axis of contrasts
    weights: Array  # (contrasts, experts), followed in a signed ensemble by the bias
    seen: Array  # how many rows were learned
    status: Array
    classes: int = static()
    contrasts: str = static()
    signed: bool = static()

    @property
    def experts(self) -> int:
        """The number of experts, not counting the bias."""
        return self.weights.shape[-1] - self.signed


def weights(state: State) -> Array:
    """Read the experts' weights.

    Args:
        state: One user's state, or many users'.

    Returns:
        (contrasts, experts) or (users, contrasts, experts) weights.
    """
    return state.weights[..., : state.experts]


def bias(state: State) -> Array:
    """Read the number that is added to each contrast's score, in favour of its first side.

    Args:
        state: One user's state, or many users'.

    Returns:
        (contrasts,) or (users, contrasts) biases. They are zero unless the ensemble is signed.
    """
    return state.weights[..., state.experts :].sum(-1)


@container
class Run:
    """The result of `simulate`.

    Attributes:
        predictions: (users, steps) class numbers, from before each row was learned. They are -1
            for padding and for unreadable votes.
        logits: (users, steps, classes) the logits behind them. Their softmax is the probabilities.
        weights: (users, contrasts, experts) the weights after the last step.
        bias: (users, contrasts) what is added to each contrast's score; zero unless `signed`.
        snapshots: (users, steps // k, contrasts, experts) the weights after every k-th step, if
            `weights_every=k`. Otherwise None.
        status: (users,) `Status` flags; zero if all is well.
        state: Every user's state, to pass to the next call.
    """

    predictions: Array
    logits: Array
    weights: Array
    bias: Array
    snapshots: Array | None
    status: Array
    state: State


@container
class VoteRows:
    """Some rows of one user: the experts' votes, and the true labels."""

    votes: Array  # (steps, experts) class numbers, or (steps, experts, classes) probabilities
    y: Array
    valid: Array
    weight: Array | None


def screen(rows: VoteRows, classes: int) -> tuple[VoteRows, Array, Array]:
    """Find the bad rows.

    Returns:
        The rows, with bad values replaced by harmless ones, and `valid` only where they can be
        learned; a mask of the rows that can be predicted; and the status flags to raise.
    """
    votes, y, weight = rows.votes, rows.y, rows.weight
    finite = jnp.isfinite(votes).all(range(1, votes.ndim))
    if votes.ndim == 2:
        readable = _is_whole(votes, NO_CLASS, classes).all(1)
        votes = jnp.where(readable[:, None], votes, 0).astype(jnp.int32)
    else:
        totals = lax.stop_gradient(votes.sum(2, keepdims=True))
        readable = contrasts.are_shares(votes).all(1)
        votes = jnp.where(readable[:, None, None], votes, 0) / jnp.fmax(totals, 1)
    labelled = _is_whole(y, 0, classes)
    weighs = jnp.ones_like(labelled) if weight is None else jnp.isfinite(weight) & (weight >= 0)

    faults: dict[int, Array] = {
        Status.NOT_FINITE: rows.valid & ~finite,
        Status.BAD_CLASS: rows.valid & finite & ~(readable & labelled),
        Status.BAD_WEIGHT: rows.valid & ~weighs,
    }
    usable = rows.valid & readable & labelled & weighs
    y = jnp.where(usable, y, 0).astype(jnp.int32)
    weight = None if weight is None else jnp.where(usable, weight, 0)
    return VoteRows(votes, y, usable, weight), rows.valid & readable, flags_of(faults)


def _is_whole(numbers: Array, least: int, beyond: int) -> Array:
    numbers = numbers.astype(jnp.result_type(numbers, jnp.int32))
    return (numbers >= least) & (numbers < beyond) & (numbers == jnp.floor(numbers))


def _follow_piece(state: State, rows: VoteRows) -> tuple[State, tuple[Array, Array, Array]]:
    """Return the next state, and each row's logits, its prediction, and the weights after it."""
    rows, predictable, flags = screen(rows, state.classes)
    table = contrasts.signs(state.classes, state.contrasts)
    signs = cast_like(table, state.weights)
    outputs = contrasts.outputs(rows.votes, signs, state.signed).astype(signs.dtype)

    def one_contrast(learned: Any, outputs: Array, side: Array) -> tuple[Any, Array]:
        # A contrast skips the rows whose label is on neither of its sides.
        own = Row(outputs * side[:, None], rows.weight)
        return state.learner.follow(learned, own, rows.valid & (side != 0))

    learned, path = jax.vmap(one_contrast, (0, 1, 1), (0, 1))(state.learned, outputs, signs[rows.y])
    sharpness = cast_like(getattr(state.learner, "sharpness", SHARPNESS), signs)
    odds = sharpness * (path[:-1] * outputs).sum(-1)
    logits = jnp.where(predictable[:, None], contrasts.logits(odds, contrasts.membership(table)), 0)
    predictions = jnp.where(predictable, logits.argmax(1).astype(jnp.int32), NO_CLASS)
    flags |= jnp.where(jnp.isfinite(path[-1]).all(), 0, jnp.int32(Status.DIVERGED))
    seen, flags = state.seen + rows.valid.sum(dtype=jnp.int32), state.status | flags
    state = replace(state, learned=learned, weights=path[-1], seen=seen, status=flags)
    return state, (logits, predictions, path[1:])


def follow(state: State, rows: VoteRows, every: int | None) -> Run:
    """Take one user through any number of rows. `every` is `simulate`'s `weights_every`."""
    if rows.weight is not None:
        # Row weights add fields to the state, and a scan's carry must have them from the start.
        state, _ = _follow_piece(state, jax.tree.map(lambda leaf: leaf[:0], rows))

    def piece(carry: tuple[State, Any], inputs: tuple[VoteRows, Array]) -> tuple[Any, Any]:
        (state, snapshots), (rows, slots) = carry, inputs
        state, (logits, predictions, path) = _follow_piece(state, rows)
        if snapshots is not None:
            snapshots = snapshots.at[slots - 1].set(path, mode="drop", wrap_negative_indices=False)
        return (state, snapshots), (logits, predictions)

    # Each row's snapshot is numbered from 1, so that 0, which padding has too, means no snapshot.
    counts, stride = jnp.arange(1, rows.y.size + 1), every or 1
    slots = jnp.where(counts % stride == 0, counts // stride, 0)
    shape = rows.y.size // stride, *state.weights.shape
    start = state, None if every is None else jnp.zeros(shape, state.weights.dtype)
    (state, snapshots), (logits, predictions) = scan_in_pieces(piece, start, (rows, slots), PIECE)
    snapshots = None if snapshots is None else snapshots[..., : state.experts]

    status = state.status | jnp.where(state.seen == 0, jnp.int32(Status.EMPTY), 0)
    for tableaus in parts_of(state.learned, ist.State):
        status |= jnp.bitwise_or.reduce(tableaus.status.ravel())
    return Run(predictions, logits, weights(state), bias(state), snapshots, status, state)
