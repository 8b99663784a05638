"""The public functions: `simulate` for many users, and `init` and `step` for one."""

import functools
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, any_mesh_by_user, first_state
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl._core.streams import (
    check_state,
    check_unchanged,
    per_step,
    replicate,
    run_users,
    valid_steps,
)
from jaxcl.ist import _stream
from jaxcl.ist._state import Gate, State, Status, new_state
from jaxcl.ist._stream import StepRecord, follow
from jaxcl.ist.methods import METHODS, Method

DEFAULT_WINDOW = 100


@container
class Run:
    """The result of `simulate`.

    Attributes:
        weights: (users, experts) the weights after the last step.
        objective: (users,) the last window's loss at those weights.
        scores: (users, steps) `agreement . weights`, from before each row was learned. A positive
            score is a right prediction, and a skipped row scores 0. None if `history=False`.
        pivots: (users, steps) the pivots made for each row, not counting forced pivots or
            rebuilds. None if `history=False`.
        status: (users,) `Status` flags; zero if all is well.
        state: Every user's state, to pass to the next call.
        snapshots: (users, steps // k, experts) the weights after every k-th step, if
            `weights_every=k`. Otherwise None.
    """

    weights: Array
    objective: Array
    scores: Array | None
    pivots: Array | None
    status: Array
    state: State
    snapshots: Array | None = None


@any_mesh_by_user
def simulate(
    agreement: ArrayLike,
    window: int | None = None,
    margin: ArrayLike = 0.3,
    max_pivots: int | None = None,
    valid: ArrayLike | None = None,
    state: State | None = None,
    *,
    history: bool = True,
    method: str | None = None,
    gate: Gate | None = None,
    prior: ArrayLike | None = None,
    prior_share: ArrayLike | None = None,
    row_weights: ArrayLike | None = None,
    weights_every: int | None = None,
    mesh: Mesh | None = None,
) -> Run:
    """Adapt every user's weights to that user's stream, scoring each row before learning it.

    After each row the weights minimise, over the latest `window` rows,

        sum of row_weight * max(0, margin - agreement . weights),  weights >= 0,  sum(weights) = 1.

    The result's `weights`, `objective`, `scores` and `snapshots` are differentiable with respect to
    `agreement`, `margin`, `prior` and `prior_share`. Its `objective` is also differentiable with
    respect to `row_weights`.

    Args:
        agreement: (users, steps, experts) the label, 1 or -1, times each expert's output. Values
            lie in [-1, 1], and 0 is an abstention. Integers, such as int8, are read as float32.
        window: How many of the latest rows are kept (the paper's n). By default it is 100, or the
            window of `state`.
        margin: The score below which a row has a loss (rho). It is one number, or an array that
            broadcasts to (users, steps). A vector has one margin for each step; for one for each
            user, pass `margin[:, None]`. A row keeps the margin that it entered with.
        max_pivots: The most pivots for each row that is learned (C). By default there is no limit,
            and every step reaches the optimum.
        valid: (users, steps), false for padding, which changes nothing. By default all are true.
        state: Where to start: an earlier run's state, or one from `init` for all users. A state
            keeps its own `window`, `method`, `gate`, `prior` and `prior_share`.
        history: Whether to return `scores` and `pivots`.
        method: How the tableau pivots; `"primal"` by default. `init` lists the methods.
        gate: Fast-IST's `Gate`. By default there is none, and every row is learned.
        prior: (experts,) or (users, experts) the weights before the first row; equal by default.
        prior_share: One number or (users,): the share of the weight, in [0, 1), that always stays
            on the prior; 0 by default.
        row_weights: What each row's loss is multiplied by, at least 0; 1 by default. It broadcasts
            to (users, steps). A row of weight zero still takes a place in the window.
        weights_every: With a number k, `snapshots` holds the weights after steps k, 2k and so on.
        mesh: Devices to share the users among, such as `sharding.mesh()`.

    Returns:
        A `Run`. A row with a bad value is skipped, and flagged in the run's `status`.

    Example:
        >>> agreement = jnp.array([[[1, -1, 1], [-1, 1, 1], [-1, -1, 1]]])  # The last is right.
        >>> run = simulate(agreement, margin=1.0)
        >>> run.weights.tolist(), run.status.tolist()
        ([[0.0, 0.0, 1.0]], [0])
    """
    agreement = jnp.asarray(agreement)
    check_shape("agreement", agreement, users=None, steps=None, experts=None)
    _check_margin(margin)
    users, steps, experts = agreement.shape
    if experts == 0:
        raise ValueError("agreement must have at least one expert on its last axis")

    if state is None:
        window = DEFAULT_WINDOW if window is None else window
        method = "primal" if method is None else method
        share = 0.0 if prior_share is None else prior_share
        _check_new_user(window, method, gate, share)
        prior = jnp.asarray(1 if prior is None else prior, as_float(agreement[:0]).dtype)
        prior = broadcast("prior", prior, users=users, experts=experts)
        state = _new_states(prior, share, gate, window, method)
    else:
        check_state(state, State, users, method=method)
        check_unchanged("window", window, state.size)
        check_unchanged("the number of experts", experts, state.weights.shape[-1])
        for name, option in {"gate": gate, "prior": prior, "prior_share": prior_share}.items():
            if option is not None:
                raise ValueError(f"{name} cannot be given with a state, which holds its own")
        state = state if state.status.ndim else replicate(state, (users,))

    # Every argument is given one shape and type, so that all such calls share a compiled program.
    margin = per_step("margin", margin, users, steps, state.weights.dtype)
    valid = valid_steps(valid, users, steps)
    if row_weights is not None:
        row_weights = per_step("row_weights", row_weights, users, steps, margin.dtype)
    plan = Method.named(state.method, max_pivots, bool(history), weights_every)
    return run_users(_run_user, state, (agreement, margin, row_weights, valid), mesh, (plan,))


@functools.partial(jax.jit, static_argnames=("window", "method"))
def _new_states(prior: Array, share: Array, gate: Gate | None, window: int, method: str) -> State:
    share = broadcast("prior_share", share, users=len(prior))
    gate = jax.tree.map(lambda value: broadcast("gate.threshold", value, users=len(prior)), gate)
    # Under `jit` these may be constants, which XLA would work through slowly as it compiles.
    prior, share = jax.lax.optimization_barrier((prior, share))
    return jax.vmap(functools.partial(new_state, window=window, method=method))(prior, share, gate)


def _run_user(state: State, stream: tuple[Any, ...], plan: Method) -> Run:
    state, records = follow(plan, state, *stream)
    loss, flags = objective(state), status(state)
    return Run(state.weights, loss, records.score, records.pivots, flags, state, records.weights)


@first_state
def init(
    experts: int,
    window: int = DEFAULT_WINDOW,
    *,
    method: str = "primal",
    gate: Gate | None = None,
    prior: ArrayLike | None = None,
    prior_share: ArrayLike = 0.0,
    offline: ArrayLike | None = None,
    margin: ArrayLike = 0.3,
    dtype: DTypeLike | None = None,
) -> State:
    """Make one user's state. `simulate` also accepts it as the start of every user.

    Args:
        experts: The number of experts (the paper's m).
        window: How many of the latest rows the weights are fitted to (n).
        method: How the tableau pivots. All four reach the same objective. `"primal"`, the fastest,
            makes primal pivots chosen by steepest edge. `"published"` makes dual pivots to add a
            row and primal ones to delete a row, chosen by greatest improvement. `"dual"` and
            `"primal-greatest"` are the other two combinations.
        gate: Fast-IST's `Gate`. By default there is none, and every row is learned.
        prior: (experts,) the weights before the first row; equal ones by default.
        prior_share: The share of the weight, in [0, 1), that always stays on the prior (lambda).
        offline: (rows, experts) agreements to start from. The last `window` of them fill the
            window, without passing the gate, and the weights start at their optimum.
        margin: The margin of the offline rows.
        dtype: The precision. By default it is JAX's: float32, or float64 in x64 mode.

    Returns:
        The state, for `step` or `simulate`.

    Example:
        >>> weights(init(experts=2, window=10, prior=jnp.array([3.0, 1.0]))).tolist()
        [0.75, 0.25]
    """
    check_count("experts", experts)
    _check_new_user(window, method, gate, prior_share)
    _check_margin(margin)
    prior = jnp.ones(experts) if prior is None else jnp.asarray(prior)
    check_shape("prior", prior, experts=experts)
    check_shape("prior_share", prior_share)
    state = new_state(as_float(prior.astype(dtype or float)), prior_share, gate, window, method)
    if offline is None:
        return state
    offline = as_float(offline)
    check_shape("offline", offline, rows=None, experts=experts)
    return _fill_window(state, offline, margin)


@jax.jit
def _fill_window(state: State, offline: Array, margin: Array) -> State:
    """Learn the last of the offline rows, bypassing the gate. They do not count as `seen`."""
    dtype, last = state.weights.dtype, slice(-state.size, None)
    margins = jnp.broadcast_to(margin, len(offline)).astype(dtype)[last]
    rows = offline[last].astype(dtype), margins, None, jnp.ones(margins.shape, bool)
    filled, _ = follow(Method.named(state.method, None), replace(state, queue=None), *rows)
    return replace(filled, queue=state.queue, seen=state.seen)


@any_mesh
def step(
    state: State,
    agreement: ArrayLike,
    margin: ArrayLike = 0.3,
    max_pivots: int | None = None,
    valid: ArrayLike = True,
) -> tuple[State, StepRecord]:
    """Score one row of one user, and then learn it.

    Args:
        state: One user's state, from `init` or an earlier step.
        agreement: (experts,) the label, 1 or -1, times each expert's output, in [-1, 1].
        margin: The score below which this row has a loss.
        max_pivots: The most pivots to make. By default there is no limit, and the step is exact.
        valid: False for padding, which changes nothing.

    Returns:
        The next state, and an info with two fields. `score` is `agreement . weights` from before
        the row was learned, or 0 if it was skipped. `pivots` is how many the step made.

    Example:
        >>> state = init(experts=3, window=10)
        >>> state, info = step(state, jnp.array([-1.0, 1.0, -1.0]))
        >>> round(float(info.score), 2), int(weights(state).argmax())
        (-0.33, 1)
    """
    agreement = jnp.asarray(agreement)
    _check_margin(margin)
    check_state(state, State)
    check_shape("agreement", agreement, experts=state.weights.size)
    check_shape("margin", margin)
    check_shape("valid", valid)
    return _step(Method.named(state.method, max_pivots, True), state, agreement, margin, valid)


@jax.jit
def _step(plan: Method, state: State, agreement: Array, margin: Array, valid: Array) -> Any:
    dtype = state.weights.dtype
    rows = agreement.astype(dtype)[None], jnp.full(1, margin, dtype), None, jnp.full(1, valid, bool)
    state, records = follow(plan, state, *rows)
    return state, jax.tree.map(lambda leaf: leaf[0], records)


@any_mesh
@functools.partial(jax.jit, static_argnames="max_pivots")
def settle(state: State, max_pivots: int | None = None) -> State:
    """Use idle time to finish the pivoting that `max_pivots` cut short in earlier steps.

    Args:
        state: One user's state, or many users'.
        max_pivots: The most pivots to make for each user. Repeated calls reach the window's
            optimum. By default there is no limit, and one call reaches it.

    Returns:
        The state, with the same window and better weights.

    Example:
        >>> state, _ = step(init(experts=3, window=10), jnp.array([-1.0, 1.0, -1.0]), max_pivots=0)
        >>> round(float(objective(state)), 2), round(float(objective(settle(state))), 2)
        (1.3, 0.0)
    """
    if state.weights.ndim > 1:
        return jax.vmap(lambda one: settle(one, max_pivots))(state)
    return _stream.settle(Method.named(state.method, max_pivots), state)


def weights(state: State) -> Array:
    """Read the experts' weights.

    Args:
        state: One user's state, or many users'.

    Returns:
        (experts,) or (users, experts) weights. They are never negative, and they sum to one.
    """
    return state.weights


@any_mesh
def objective(state: State) -> Array:
    """Compute the window's loss at the current weights. It is differentiable.

    Args:
        state: One user's state, or many users'.

    Returns:
        For each user, the window's sum of `row_weight * max(0, margin - agreement . weights)`.
    """
    if state.weights.ndim > 1:
        return jax.vmap(objective)(state)
    return (1 - state.prior.share) * state.program.objective()


@any_mesh
def status(state: State) -> Array:
    """Read what has gone wrong so far.

    Args:
        state: One user's state, or many users'.

    Returns:
        For each user, an int32 of `Status` flags. It is zero if all is well.

    Example:
        >>> Status(int(status(init(experts=3, window=10)))).name
        'EMPTY'
    """
    return state.flag((state.seen == 0) & (state.entered == 0), Status.EMPTY).status


def _check_new_user(window: int, method: str, gate: Gate | None, prior_share: ArrayLike) -> None:
    """Refuse bad options for a new user. A traced `prior_share` is judged by the status instead."""
    check_count("window", window)
    check_choice("method", method, METHODS)
    if gate is not None:
        check_count("gate.batch", gate.batch)
    if isinstance(prior_share, Real) and not 0 <= float(prior_share) < 1:
        raise ValueError(f"prior_share must be in [0, 1), not {prior_share}")


def _check_margin(margin: ArrayLike) -> None:
    """Refuse a margin that is not finite. An array of margins is judged by the status instead."""
    if isinstance(margin, float) and not math.isfinite(margin):
        raise ValueError(f"margin must be finite, not {margin}")
