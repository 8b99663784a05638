"""The public functions for programs that are solved once: `solve` and `linprog`."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcl._core.batching import fused
from jaxcl._core.checks import require
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh
from jaxcl.lp import gradient
from jaxcl.lp._program import (
    Program,
    Rows,
    as_array,
    broadcast_program,
    joint_batch,
    precision,
    read_program,
)
from jaxcl.lp.primal import Plan
from jaxcl.lp.state import State
from jaxcl.lp.tableau import Basis


@container
class Solution:
    """The result of `solve` or `linprog`. Every field has the programs' leading axes.

    Attributes:
        x: (variables,) the optimum, if the status is zero. It is NaN for a program with a bad
            value, and otherwise the last vertex that was reached.
        objective: The objective at `x`. It is infinity for an infeasible program, minus infinity
            for an unbounded one, and NaN for one with a bad value.
        duals: (rows,) the derivative of the optimal objective with respect to each row's `b`.
        pivots: How many pivots were made.
        status: `Status` flags; zero if `x` is optimal.
        state: The final basis, from which a program of the same shape can start.
    """

    x: Array
    objective: Array
    duals: Array
    pivots: Array
    status: Array
    state: Basis


@any_mesh
def solve(
    program: Program,
    state: Basis | None = None,
    max_pivots: int | None = None,
    *,
    long_steps: bool = True,
) -> Solution:
    """Solve a linear program, or a batch of them.

    The result's `x`, `objective` and `duals` are differentiable with respect to every field of the
    program. The derivatives are those of the final basis, so `x` has none in `cost` or the slopes.

    Args:
        program: A `Program`. Leading axes of its fields make a batch.
        state: A hot start: the `state` of an earlier solution, of a program of the same shape.
        max_pivots: The most pivots to make. By default there are as many as the optimum needs.
        long_steps: Whether a pivot may cross several kinks, which saves pivots in regressions.

    Returns:
        A `Solution`. A program with a bad value is flagged in its own `status`.

    Example:
        >>> median = Rows(a=[[1.0], [1.0], [1.0]], b=[1.0, 2.0, 9.0], below=0.5, above=0.5)
        >>> done = solve(Program([0.0], median))
        >>> done.x.tolist(), float(done.objective), int(done.status)
        ([2.0], 4.0, 0)
    """
    return _solve(read_program(program), state, Plan(max_pivots, bool(long_steps)), False)


@any_mesh
def linprog(
    c: ArrayLike,
    A_ub: ArrayLike | None = None,
    b_ub: ArrayLike | None = None,
    A_eq: ArrayLike | None = None,
    b_eq: ArrayLike | None = None,
    bounds: Any = (0, None),
    *,
    state: Basis | None = None,
    max_pivots: int | None = None,
) -> Solution:
    """Minimise `c @ x` with `A_ub @ x <= b_ub` and `A_eq @ x == b_eq`, as SciPy's `linprog` does.

    Leading axes of the arguments make a batch of programs. `solve` describes the derivatives.

    Args:
        c: (..., variables) the costs.
        A_ub: (..., inequalities, variables), or None if there are no inequalities.
        b_ub: (..., inequalities).
        A_eq: (..., equalities, variables), or None if there are no equalities.
        b_eq: (..., equalities).
        bounds: One pair `(least, greatest)` for all variables, or a pair for each. None in a pair
            means no bound. By default every variable is at least 0.
        state: A hot start: the `state` of an earlier call, with arguments of the same shapes.
        max_pivots: The most pivots to make. By default there are as many as the optimum needs.

    Returns:
        A `Solution`. Its `duals` are SciPy's marginals: the inequalities', then the equalities'.

    Example:
        >>> done = linprog([-1.0, -2.0], A_ub=[[1.0, 1.0]], b_ub=[4.0], bounds=(0, 3))
        >>> done.x.tolist(), float(done.objective), done.duals.tolist()
        ([1.0, 3.0], -7.0, [-1.0])
    """
    c = as_array("c", c)
    require(c.shape[-1:] > (0,), f"c must have shape (..., variables), not {c.shape}")
    a_ub, b_ub = _constraints("ub", A_ub, b_ub, c)
    a_eq, b_eq = _constraints("eq", A_eq, b_eq, c)
    *limits, are_signs = _bounds(bounds, c.shape[-1])
    leading = {"c": c.shape[:-1], "A_ub": a_ub.shape[:-2], "A_eq": a_eq.shape[:-2]}
    leading |= {"b_ub": b_ub.shape[:-1], "b_eq": b_eq.shape[:-1]}
    joint_batch(leading | {"bounds": max(np.shape(limit)[:-1] for limit in limits)})
    plan = Plan(max_pivots, long_steps=False)  # Constraints have no kinks to cross.
    return _linprog(c, (a_ub, a_eq), (b_ub, b_eq), limits, state, plan, are_signs)


def _constraints(kind: str, a: Any, b: Any, c: Array) -> tuple[Array, Array]:
    """Check `linprog`'s inequalities or equalities."""
    require((a is None) == (b is None), f"A_{kind} and b_{kind} must be given together")
    if a is None:
        return jnp.zeros((0, c.shape[-1]), c.dtype), jnp.zeros(0, c.dtype)
    a, b = as_array(f"A_{kind}", a), jnp.atleast_1d(as_array(f"b_{kind}", b))
    fits = a.ndim >= 2 and a.shape[-1] == c.shape[-1]
    require(fits, f"A_{kind} must have shape (..., rows, variables={c.shape[-1]}), not {a.shape}")
    fits = b.shape[-1] == a.shape[-2]
    require(fits, f"b_{kind} of shape {b.shape} does not fit A_{kind} of shape {a.shape}")
    return a, b


def _bounds(bounds: Any, variables: int) -> tuple[Any, Any, bool]:
    """Return the lower and upper bounds, and whether they are known to be zero or infinite."""

    def filled(pair: Any) -> Any:
        """Put an infinity in place of each None, in a pair or in lists of pairs."""
        pair = pair.tolist() if isinstance(pair, np.ndarray) else pair
        if not isinstance(pair, list | tuple):
            return pair
        ends = (-np.inf, np.inf) if len(pair) == 2 else [np.nan] * len(pair)
        return [end if each is None else filled(each) for each, end in zip(pair, ends, strict=True)]

    bounds = filled(bounds)
    bounds = [0, np.inf] if bounds is None or (isinstance(bounds, list) and not bounds) else bounds
    known = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(bounds))
    complaint = f"bounds must be a pair (least, greatest), or one for each of {variables} variables"
    try:
        pairs = (np if known else jnp).asarray(bounds, float)
    except (TypeError, ValueError):
        raise ValueError(complaint) from None
    require(pairs.shape[-2:] in [(2,), (1, 2), (variables, 2)], complaint)
    if not known:
        return pairs[..., 0], pairs[..., 1], False
    lower = None if (pairs[..., 0] == -np.inf).all() else pairs[..., 0]
    upper = None if (pairs[..., 1] == np.inf).all() else pairs[..., 1]
    return lower, upper, bool(np.isin(pairs, [0, -np.inf, np.inf]).all())


@functools.partial(jax.jit, static_argnames="are_signs")
def _linprog(
    c: Array, a: Any, b: Any, limits: Any, basis: Any, plan: Plan, are_signs: bool
) -> Solution:
    """Join the inequalities and the equalities, and solve."""
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in a), *(x.shape[:-1] for x in b))

    def join(parts: Any, axis: int) -> Array:
        return jnp.concatenate([jnp.broadcast_to(x, batch + x.shape[axis:]) for x in parts], axis)

    below = np.repeat([0, np.inf], [part.shape[-1] for part in b])
    program = Program(c, Rows(join(a, -2), join(b, -1), below, np.array(np.inf)), *limits)
    program = jax.tree.map(lambda leaf: jnp.asarray(leaf, precision(c, a, b)), program)
    return _solve(program, basis, plan, are_signs)


@functools.partial(jax.jit, static_argnames="bounds_are_signs")
def _solve(program: Program, basis: Basis | None, plan: Plan, bounds_are_signs: bool) -> Solution:
    require(isinstance(basis, Basis | None), "state must be an lp.Basis, as a solution's state is")
    hot_starts = basis.sides.shape[:-1] if basis else ()
    program = broadcast_program(program, precision(program), hot_starts)
    batch, variables = program.cost.shape[:-1], program.cost.shape[-1]
    plan = replace(plan, history=True, typical_pivots=variables)

    assert program.rows is not None
    solver: Any = functools.partial(_solve_one, plan, bounds_are_signs)
    solver = functools.partial(fused, solver, 3 * variables + program.rows.b.shape[-1])
    for _ in batch:
        solver = jax.vmap(solver)
    return solver(program, basis and jnp.broadcast_to(basis.sides, batch + basis.sides.shape[-1:]))


def _solve_one(plan: Plan, bounds_are_signs: bool, program: Any, sides: Array | None) -> Solution:
    state = State.of(program, 0, bounds_are_signs=bounds_are_signs)
    if sides is not None:
        require(sides.shape == state.tableau.sides.shape, "state is of a program of another shape")
        state = replace(state, tableau=Basis(sides))
    state, records = gradient.settle(plan, state)
    duals = 0 - gradient.slopes(state)[state.bounds : state.fixed]  # A minus would give -0.
    x, objective, duals = state.reported((state.x, state.optimum(), duals))
    return Solution(x, objective, duals, records.pivots[0], state.status, state.basis())
