"""The public functions for a window of streamed rows: `simulate`, and `init` and `step`."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import check_count, require
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, any_mesh_by_user, first_state
from jaxcl._core.operations import float_type
from jaxcl._core.shapes import check_shape
from jaxcl._core.streams import check_state, per_step, replicate, run_users, valid_steps
from jaxcl.lp._program import (
    Program,
    Rows,
    Status,
    broadcast_program,
    flag,
    precision,
    read_program,
    read_rows,
    screened,
)
from jaxcl.lp.gradient import follow
from jaxcl.lp.primal import Plan
from jaxcl.lp.state import State


@container
class Run:
    """The result of `simulate`. `Solution` says what `x` and `objective` are with each status.

    Attributes:
        x: (streams, variables) the optimum after the last step.
        objective: (streams,) the last window's objective.
        scores: (streams, steps) `a @ x`, from before each row entered; 0 for a row that was
            skipped. None if `history=False`.
        snapshots: (streams, steps // k, variables) `x` after every k-th step, if
            `snapshots_every=k`. Otherwise None.
        pivots: (streams, steps) the pivots made for each row, not counting forced pivots or
            rebuilds. None if `history=False`.
        statuses: (streams, steps) the status after each step. None if `history=False`.
        status: (streams,) `Status` flags after the last step; zero if all is well.
        state: Every stream's state, to pass to the next call.
    """

    x: Array
    objective: Array
    scores: Any
    snapshots: Any
    pivots: Any
    statuses: Any
    status: Array
    state: State


@container
class StepInfo:
    """What `step` did. The fields are one entry of those of a `Run`."""

    score: Array
    x: Array
    objective: Array
    pivots: Array
    status: Array


@any_mesh_by_user
def simulate(
    program: Program | None,
    rows: Rows,
    window: int | None = None,
    valid: ArrayLike | None = None,
    state: State | None = None,
    mesh: Mesh | None = None,
    *,
    max_pivots: int | None = None,
    snapshots_every: int | None = None,
    history: bool = True,
    long_steps: bool = True,
) -> Run:
    """After each row of each stream, solve the program plus the stream's latest `window` rows.

    The result's `x`, `objective`, `scores` and `snapshots` are differentiable with respect to the
    program and the rows.

    Args:
        program: The part that stays: one `Program` for all streams, or one with a leading axis of
            streams. With a `state` it may be None, and the state's own program then goes on.
        rows: The streams. `rows.a` is (streams, steps, variables), and the other fields broadcast
            to (streams, steps). For a slope for each stream, pass `slope[:, None]`.
        window: How many of the latest rows are kept. It is needed unless there is a `state`.
        valid: (streams, steps), false for padding, which changes nothing. By default all are true.
        state: Where to start: an earlier run's state, or one from `init` for all streams.
        mesh: Devices to share the streams among, such as `sharding.mesh()`.
        max_pivots: The most pivots for each row. By default every step reaches the optimum.
        snapshots_every: With a number k, `snapshots` holds `x` after steps k, 2k and so on.
        history: Whether to return `scores`, `pivots` and `statuses`.
        long_steps: Whether a pivot may cross several kinks, which saves pivots in regressions.

    Returns:
        A `Run`. A row with a bad value is skipped, and flagged in its stream's `status`.

    Example:
        >>> y = jnp.array([[1.0, 2.0, 9.0, 4.0, 5.0]])  # The rolling median of the latest three.
        >>> rows = Rows(jnp.ones((1, 5, 1)), y, below=0.5, above=0.5)
        >>> run = simulate(Program([0.0]), rows, window=3, snapshots_every=1)
        >>> run.snapshots[0, 2:, 0].tolist(), run.status.tolist()
        ([2.0, 4.0, 5.0], [0])
    """
    rows = read_rows("rows", rows)
    program = None if program is None and state is not None else read_program(program)
    check_shape("rows.a", rows.a, streams=None, steps=None, variables=None)
    streams, steps, _ = rows.a.shape
    if state is None:
        check_count("window", window)
        state = _new_states(program, streams, window, precision(program, rows))
    else:
        check_state(state, State, streams, window=window)
        if program is not None:
            state = _with_program(state, _new_states(program, streams, state.window, state.x.dtype))
    check_shape("rows.a", rows.a, streams=None, steps=None, variables=state.x.shape[-1])

    # Every argument is given one shape and type, so that all such calls share a compiled program.
    numbers = {"rows.b": rows.b, "rows.below": rows.below, "rows.above": rows.above}.items()
    rows = Rows(rows.a, *(per_step(*each, streams, steps, state.x.dtype) for each in numbers))
    valid = valid_steps(valid, streams, steps)
    plan = Plan(max_pivots, bool(long_steps), history=history, snapshots_every=snapshots_every)
    return run_users(_run_stream, state, (rows, valid), mesh, (plan,))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _new_states(program: Program, streams: int, window: int, dtype: DTypeLike) -> State:
    batch = broadcast_program(program, dtype).cost.shape[:-1]
    fits = batch in [(), (1,), (streams,)]
    require(fits, f"program has leading axes {batch}, but rows.a has {streams} streams")
    program = broadcast_program(program, dtype, (streams,))
    return jax.vmap(lambda one: State.of(one, window).expanded())(program)


@jax.jit
def _with_program(state: State, new: State) -> State:
    """Give states the programs of `new`. Those for which that is a change are solved again."""
    same = new.x.shape[-1] == state.x.shape[-1] and new.fixed == state.fixed
    complaint = "program has another shape than the one that the state was made with"
    require(same and new.bounds == state.bounds, complaint)

    def one(old: State, new: State) -> State:
        def with_window(kept: Array, given: Array) -> Array:
            return jnp.concatenate([given[..., : old.fixed], kept[..., old.fixed :]], -1)

        rows = jax.tree.map(with_window, old.rows, new.rows)
        state = replace(old, cost=new.cost, lower=new.lower, upper=new.upper, rows=rows)
        pairs = zip(jax.tree.leaves(old), jax.tree.leaves(state), strict=True)
        changed = jnp.stack([(a != b).any() for a, b in pairs if a is not b]).any()
        stale, unsolved = old.stale | changed, old.unsolved | changed
        status = old.status | new.status
        return replace(state, status=status, sound=new.sound, stale=stale, unsolved=unsolved)

    return jax.vmap(one)(state if state.status.ndim else replicate(state, new.status.shape), new)


def _run_stream(state: State, stream: tuple[Rows, Array], plan: Plan) -> Run:
    rows, valid = stream
    # A number that is too large for the state's precision is screened out as infinite.
    rows, flags = screened(replace(rows, a=rows.a.astype(state.x.dtype)))
    flags = jnp.where(valid, flags, 0)
    state, records = follow(plan, state, rows, valid & (flags == 0))
    state = replace(state, status=state.status | jnp.bitwise_or.reduce(flags))
    steps = jax.tree.map(lambda leaf: leaf[1:], records)
    statuses, index = steps.status, jnp.arange(flags.size)
    for fault in (Status.NOT_FINITE, Status.NEGATIVE_SLOPE) if plan.history else ():
        first = index.min(where=flags & fault > 0, initial=flags.size)
        statuses |= flag(index >= first, fault)  # A skipped row's flag stays.
    results = state.x, state.optimum(), steps.score, steps.x
    x, objective, scores, snapshots = state.reported(results)
    return Run(x, objective, scores, snapshots, steps.pivots, statuses, state.status, state)


@first_state
def init(program: Program, window: int, *, dtype: DTypeLike | None = None) -> State:
    """Make one stream's state, with an empty window. `simulate` also starts all streams from it.

    Args:
        program: The part that stays, without leading axes. It is solved in the first step.
        window: How many of the latest rows are kept.
        dtype: The precision. By default it is that of the program's arrays.

    Returns:
        The state, for `step` or `simulate`.

    Example:
        >>> int(init(Program([0.0]), window=3).entered)
        0
    """
    check_count("window", window)
    program = read_program(program)
    dtype = precision(program) if dtype is None else float_type(dtype)
    program = broadcast_program(program, dtype)
    check_shape("cost", program.cost, variables=None)
    return _new_state(program, window)


@functools.partial(jax.jit, static_argnums=1)
def _new_state(program: Program, window: int) -> State:
    return State.of(program, window).expanded()


@any_mesh
def step(
    state: State,
    row: Rows,
    valid: ArrayLike = True,
    max_pivots: int | None = None,
    *,
    long_steps: bool = True,
) -> tuple[State, StepInfo]:
    """Score one row of one stream, let it into the window, and restore the optimum.

    Each call copies the state, so `simulate` is several times as fast for rows that are known.

    Args:
        state: One stream's state, from `init` or an earlier step.
        row: `Rows` whose `a` is (variables,), and whose other fields are numbers.
        valid: False for padding, which changes nothing.
        max_pivots: The most pivots to make. By default the step reaches the optimum.
        long_steps: Whether a pivot may cross several kinks, which saves pivots in regressions.

    Returns:
        The next state, and an info. Its `score` is `a @ x` from before the row entered. Its `x`,
        `objective`, `pivots` and `status` are from after.

    Example:
        >>> state, info = step(init(Program([0.0]), window=3), Rows([1.0], 7.0, 0.5, 0.5))
        >>> float(info.score), info.x.tolist()
        (0.0, [7.0])
    """
    check_state(state, State)
    row = read_rows("row", row)
    check_shape("row.a", row.a, variables=state.x.size)
    numbers = {"row.b": row.b, "row.below": row.below, "row.above": row.above, "valid": valid}
    for name, value in numbers.items():
        check_shape(name, value)
    return _step(Plan(max_pivots, bool(long_steps), history=True), state, row, valid)


@jax.jit
def _step(plan: Plan, state: State, row: Rows, valid: Array) -> tuple[State, StepInfo]:
    rows = jax.tree.map(lambda leaf: leaf.astype(state.x.dtype)[None], row)
    run = _run_stream(state, (rows, jnp.full(1, valid, bool)), plan)
    return run.state, StepInfo(run.scores[0], run.x, run.objective, run.pivots[0], run.status)


@any_mesh
@jax.jit
def compact(state: State) -> State:
    """Halve the size of states by dropping their tableaus, which the next step rebuilds.

    Later results then agree with those from the whole states to rounding, but not bit for bit.

    Args:
        state: One stream's state, or one with any leading axes.

    Returns:
        A state that holds only the program, the window, the basis and the answer.
    """
    return jax.vmap(compact)(state) if state.status.ndim else state.compact()
