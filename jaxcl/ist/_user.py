"""One user at a time, for people's own `scan` and `vmap`."""

import functools
from dataclasses import replace
from numbers import Real

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, first_state
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import check_shape
from jaxcl.ist._gradient import follow, linearised_at
from jaxcl.ist._notes import Wanted
from jaxcl.ist._pace import advance
from jaxcl.ist._rebuild import empty_tableau
from jaxcl.ist._state import Gate, Prior, Queue, Rows, State
from jaxcl.ist._status import Status
from jaxcl.ist._turn import Phase
from jaxcl.ist.methods import METHODS


@container
class Info:
    """What one step did."""

    score: Array  # agreement . weights before the row was learned; 0 for padding or a bad row
    pivots: Array


def check_options(margin: ArrayLike, max_pivots: int | None) -> None:
    """Refuse what can be judged before tracing. The status reports the rest."""
    if max_pivots is not None:
        check_count("max_pivots", max_pivots, least=0)
    if isinstance(margin, float) and not abs(margin) < float("inf"):
        raise ValueError(f"margin must be finite, not {margin}")


def check_start(window: int, method: str, gate: Gate | None, prior_share: ArrayLike) -> None:
    """Refuse a bad description of a new user."""
    check_count("window", window)
    check_choice("method", method, METHODS)
    if gate is not None:
        check_count("gate.batch", gate.batch)
    if isinstance(prior_share, Real) and not 0 <= float(prior_share) < 1:
        raise ValueError(f"prior_share must be in [0, 1), not {prior_share}")


def start(
    prior: Array, share: ArrayLike, window: int, method: str, gate: Gate | None = None
) -> State:
    """A user with an empty window, in the prior's precision."""
    experts, dtype = prior.size, prior.dtype
    share, total = jnp.asarray(share, dtype), prior.sum()
    sound = (prior >= 0).all() & (total > 0) & (total < jnp.inf) & (share >= 0) & (share < 1)
    weights = jnp.where(sound, prior, 1) / jnp.where(sound, total, experts)
    queue = None
    if gate is not None:
        queue = Queue(
            rows=Rows.empty(gate.batch, experts, dtype),
            length=jnp.int32(0),
            threshold=jnp.asarray(gate.threshold, dtype),
            mean_loss=jnp.zeros((), dtype),
        )
    return State(
        tableau=empty_tableau(experts, window, dtype),
        window=Rows.empty(window, experts, dtype),
        entered=jnp.int32(0),
        seen=jnp.int32(0),
        weights=weights,
        prior=Prior(jnp.copy(weights), jnp.where(sound, share, 0)),
        queue=queue,
        status=jnp.int32(0),
        method=method,
    ).flag(~sound, Status.BAD_PRIOR)


def meet(
    state: State, agreement: Array, margin: Array, weight: Array | None = None
) -> tuple[State, Rows]:
    """A state and a stream's rows, of which both have row weights or neither has."""
    rows = Rows(agreement, margin, jnp.zeros(margin.shape, jnp.int32), weight)
    if weight is None and state.window.weight is None:
        return state, rows

    def weighted(rows: Rows, weight: Array) -> Rows:
        return replace(rows, weight=weight.astype(margin.dtype)) if rows.weight is None else rows

    held = [weighted(some, jnp.arange(some.margin.size) < state.entered) for some in state.held()]
    if state.queue is not None:
        held[1] = weighted(state.queue.rows, jnp.ones_like(state.queue.rows.margin))
    state = replace(state.holding(held), tableau=replace(state.tableau, costs=held[0].costs()))
    return state, weighted(rows, jnp.ones_like(margin))


@first_state
def init(
    experts: int,
    window: int = 100,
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
        experts: The number of experts (m).
        window: The number of latest rows that the weights are fitted to (n).
        method: `"primal"`: primal pivots by steepest edge, the fastest. `"published"`: dual pivots
            on adding a row and primal ones on deleting, by greatest improvement. `"dual"` and
            `"primal-greatest"` are the other two combinations. All reach the same objective.
        gate: Fast-IST's gate. Without one, every row is learned.
        prior: Weights (experts,) to report before the first row; equal ones by default.
        prior_share: The share (lambda) in [0, 1) of the weight that always stays on the prior.
        offline: Agreements (rows, experts) to start from. The last `window` of them fill the
            window, with this `margin` and no gate, and the tableau starts at their optimum.
        margin: The offline rows' margin.
        dtype: The precision; by default JAX's, which is float32 unless x64 is enabled.
    """
    check_count("experts", experts)
    check_start(window, method, gate, prior_share)
    check_options(margin, None)
    prior = jnp.ones(experts) if prior is None else jnp.asarray(prior)
    check_shape("prior", prior, experts=experts)
    if offline is not None:
        offline = as_float(offline)
        check_shape("offline", offline, rows=None, experts=experts)
    return _init(
        as_float(prior.astype(dtype or float)), prior_share, window, method, gate, offline, margin
    )


@functools.partial(jax.jit, static_argnames=("window", "method"))
def _init(
    prior: Array,
    share: Array,
    window: int,
    method: str,
    gate: Gate | None,
    offline: Array | None,
    margin: Array,
) -> State:
    state = start(prior, share, window, method, gate)
    if offline is None:
        return state
    margins = jnp.broadcast_to(margin, offline.shape[:1]).astype(prior.dtype)[-window:]
    rows, valid = offline[-window:].astype(prior.dtype), jnp.ones(margins.shape, bool)
    learned, _ = follow(None, Wanted(), *meet(replace(state, queue=None), rows, margins), valid)
    queue = state.queue and replace(state.queue, mean_loss=learned.mean_loss())
    return replace(learned, queue=queue, seen=state.seen)


@any_mesh
def step(
    state: State,
    agreement: ArrayLike,
    margin: ArrayLike = 0.3,
    max_pivots: int | None = None,
    valid: ArrayLike = True,
) -> tuple[State, Info]:
    """Score one row (experts,) of one user, then learn it. The arguments are `simulate`'s.

    >>> state = init(experts=3, window=10)
    >>> state, info = step(state, jnp.array([-1.0, 1.0, -1.0]))
    >>> round(float(info.score), 2), int(weights(state).argmax())
    (-0.33, 1)
    """
    check_options(margin, max_pivots)
    check_shape("state's weights (step takes one user)", state.weights, experts=None)
    check_shape("agreement", agreement, experts=state.weights.size)
    check_shape("margin", margin)
    check_shape("valid", valid)
    return _step(state, jnp.asarray(agreement), margin, valid, max_pivots)


@functools.partial(jax.jit, static_argnames="max_pivots")
def _step(
    state: State, agreement: Array, margin: Array, valid: Array, max_pivots: int | None
) -> tuple[State, Info]:
    dtype = state.weights.dtype
    state, rows = meet(state, agreement.astype(dtype)[None], jnp.full(1, margin, dtype))
    state, notes = follow(max_pivots, Wanted(history=True), state, rows, jnp.full(1, valid, bool))
    return state, Info(notes.score[0], notes.pivots[0])


@any_mesh
@functools.partial(jax.jit, static_argnames="max_pivots")
def settle(state: State, max_pivots: int | None = None) -> State:
    """Spend idle pivots on work that a budget cut off, for one user or many.

    Repeated calls lead to the window's optimum; `max_pivots=None` gets there in one.
    """
    check_options(0.0, max_pivots)
    if state.weights.ndim > 1:
        return jax.vmap(lambda state: settle(state, max_pivots))(state)

    fixed = jax.lax.stop_gradient(state)
    no_row = jax.tree.map(lambda leaf: leaf[:1], fixed.window), jnp.zeros(1, bool)
    settled, _ = advance(fixed, *no_row, max_pivots, Wanted(), Phase.PIVOT)
    return linearised_at(settled, state)


def weights(state: State) -> Array:
    """The experts' weights (..., experts): never negative, and summing to one."""
    return state.weights


@any_mesh
def objective(state: State) -> Array:
    """The window's loss at those weights: the sum of `max(0, margin - agreement . weights)`."""
    return _objective(state) if state.weights.ndim == 1 else jax.vmap(objective)(state)


@any_mesh
def status(state: State) -> Array:
    """The `Status` flags."""
    return state.flag((state.seen == 0) & (state.entered == 0), Status.EMPTY).status


def _objective(state: State) -> Array:
    # Tight rows stay tight as the vertex moves, so rounding must not let them add a gradient.
    tableau, shortfall = state.tableau, state.window.shortfall(state.weights)
    tight = tableau.place[tableau.experts : -1] < 0
    losses = jnp.where(shortfall > 0, shortfall, 0)
    return state.window.weighted(jnp.where(tight, jax.lax.stop_gradient(losses), losses)).sum()
