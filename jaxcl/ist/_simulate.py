"""Many users in one compiled program."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh_by_user
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl._core.streams import per_step, run_users
from jaxcl.ist._gradient import follow
from jaxcl.ist._notes import Wanted
from jaxcl.ist._state import Gate, State
from jaxcl.ist._user import check_options, check_start, meet, objective, start, status

DEFAULT_WINDOW = 100


@container
class Run:
    """The result of `simulate`."""

    weights: Array  # (users, experts), after the last step
    objective: Array  # (users,) the last window's loss at those weights
    scores: Array | None  # (users, steps) agreement . weights, before that row was learned
    pivots: Array | None  # (users, steps), not counting forced pivots or rebuilds
    status: Array  # (users,) `Status` flags
    state: State  # to go on from
    snapshots: Array | None = None  # (users, steps // k, experts), after every k-th step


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
    """Adapt every user's weights to that user's stream, predicting each row before learning it.

    After each row the weights minimise, over the latest `window` rows,

        sum of row_weight * max(0, margin - agreement . weights),  weights >= 0,  sum(weights) = 1.

    `weights`, `objective`, `scores` and `snapshots` are differentiable with respect to `agreement`,
    `margin`, `prior` and `prior_share`, and `objective` also with respect to `row_weights`.

    Args:
        agreement: (users, steps, experts) in [-1, 1]: the label times each expert's output, and
            0 for an abstention. Integers, such as int8, are computed with in float32.
        window: The number of rows kept (n): 100, or with a `state` that state's.
        margin: The score (rho) below which a row has a loss: one number, or an array that
            broadcasts to (users, steps). For one margin a user, pass `margin[:, None]`: a vector
            is one for each step. A row keeps the margin that it entered with.
        max_pivots: The budget (C) for each row learned; `None` reaches the optimum every time.
        valid: (users, steps), false for padding, which changes nothing.
        state: Where to go on from: an earlier run's, or one from `init` for all users.
        history: Whether to return `scores` and `pivots`.
        method: As in `init`. This and the following describe new users: a `state` has its own.
        gate: As in `init`.
        prior: As in `init`: (experts,) or (users, experts).
        prior_share: As in `init`: one number or (users,).
        row_weights: Each row's weight >= 0, which broadcasts to (users, steps). A row of weight
            zero still takes its place in the window.
        weights_every: With k, `snapshots` holds the weights after steps k, 2k and so on.
        mesh: Devices to share the users among.

    >>> agreement = jnp.array([[[1, -1, 1], [-1, 1, 1], [-1, -1, 1]]])
    >>> run = simulate(agreement, margin=1.0)
    >>> run.weights.tolist(), run.status.tolist()
    ([[0.0, 0.0, 1.0]], [0])
    """
    agreement = jnp.asarray(agreement)
    check_shape("agreement", agreement, users=None, steps=None, experts=None)
    check_options(margin, max_pivots)
    if weights_every is not None:
        check_count("weights_every", weights_every)
    users, steps, experts = agreement.shape
    if experts == 0:
        raise ValueError("agreement must have at least one expert on its last axis")

    if state is not None:
        options = {"gate": gate, "prior": prior, "prior_share": prior_share}
        _check_state(state, users, experts, window, method, options)
        if state.weights.ndim == 1:
            state = _repeat(state, users)
    else:
        window = DEFAULT_WINDOW if window is None else window
        share = 0.0 if prior_share is None else prior_share
        method = "primal" if method is None else method
        check_start(window, method, gate, share)
        prior = jnp.ones(experts) if prior is None else jnp.asarray(prior)
        prior = prior.astype(as_float(agreement[:0]).dtype)
        state = _start_all(prior, share, gate, users, experts, window, method)
    # Arguments of one shape and type, however they were given, compile one program.
    margin = per_step("margin", margin, users, steps, state.weights.dtype)
    valid = per_step("valid", True if valid is None else valid, users, steps, bool)
    if row_weights is not None:
        row_weights = per_step("row_weights", row_weights, users, steps, margin.dtype)
    fixed = max_pivots, Wanted(bool(history), weights_every)
    return run_users(_run_user, state, (agreement, margin, row_weights, valid), mesh, fixed)


def _check_state(
    state: State,
    users: int,
    experts: int,
    window: int | None,
    method: str | None,
    options: Mapping[str, object],
) -> None:
    if state.weights.shape not in [(experts,), (users, experts)]:
        raise ValueError(
            f"state holds weights of shape {state.weights.shape}, "
            f"but agreement has {users} users and {experts} experts"
        )
    for name, given, own in [("window", window, state.size), ("method", method, state.method)]:
        if given not in (None, own):
            raise ValueError(f"{name} is {given!r}, but the state was made with {own!r}")
    for name, option in options.items():
        if option is not None:
            raise ValueError(f"{name} cannot be given with a state, which holds its own")


@functools.partial(jax.jit, static_argnames="users")
def _repeat(state: State, users: int) -> State:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (users, *leaf.shape)), state)


@functools.partial(jax.jit, static_argnames=("users", "experts", "window", "method"))
def _start_all(
    prior: Array,
    share: Array,
    gate: Gate | None,
    users: int,
    experts: int,
    window: int,
    method: str,
) -> State:
    prior = broadcast("prior", prior, users=users, experts=experts)
    share = broadcast("prior_share", share, users=users)
    gate = jax.tree.map(lambda threshold: broadcast("gate.threshold", threshold, users=users), gate)
    start_each = jax.vmap(lambda prior, share, gate: start(prior, share, window, method, gate))
    return start_each(prior, share, gate)


def _run_user(state: State, rows: tuple, max_pivots: int | None, wanted: Wanted) -> Run:
    state, notes = follow(max_pivots, wanted, *meet(state, *rows[:3]), rows[3])
    history = notes.score, notes.pivots
    return Run(state.weights, objective(state), *history, status(state), state, notes.weights)
