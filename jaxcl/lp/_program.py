"""What a caller gives the solver, how it is checked, and what can go wrong."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxcl._core.checks import require
from jaxcl._core.containers import Flags, container
from jaxcl._core.operations import float_type, select
from jaxcl._core.shapes import broadcast
from jaxcl.lp.tableau import penalty


class Status(Flags):
    """The bit flags in a program's `status`. Zero means that `x` is optimal.

    In a stream, `INFEASIBLE`, `UNBOUNDED` and `PIVOT_LIMIT` describe the present window, and the
    other flags stay once they are raised. `message` says what happened and what to do.

    Example:
        >>> print(Status.INFEASIBLE.message)
        No x meets all the constraints and bounds. Give some rows a finite slope.
    """

    OK = 0
    INFEASIBLE = 1, "No x meets all the constraints and bounds. Give some rows a finite slope."
    UNBOUNDED = 2, "The objective can fall without end. Add bounds, or wait for more rows."
    PIVOT_LIMIT = 4, "`max_pivots` ran out before the optimum. Raise it, or go on from the state."
    STALLED = 8, "The pivots went round in circles, so x may not be optimal. Use float64."
    INACCURATE = 16, "Rounding error outlasted a rebuild, so x may not be optimal. Use float64."
    NOT_FINITE = (
        32,
        "A program was not solved, or a streamed row was skipped, for NaN, infinity, or a cost or "
        "slope too large for its precision.",
    )
    NEGATIVE_SLOPE = 64, "A program was not solved, or a streamed row was skipped, for a slope < 0."
    CROSSED_BOUNDS = 128, "A program was not solved, as no number lies between some of its bounds."


@container
class Rows:
    """Rows that each cost `below * max(0, b - a @ x) + above * max(0, a @ x - b)`.

    Args:
        a: (..., rows, variables) the coefficients. The other fields broadcast to (..., rows).
        b: The value of `a @ x` at which the row has its kink, and costs nothing.
        below: The cost of each unit by which `a @ x` falls short of `b`, at least 0. Infinity
            makes the constraint `a @ x >= b`.
        above: The cost of each unit by which `a @ x` exceeds `b`, at least 0. Infinity makes the
            constraint `a @ x <= b`. A row with two infinite slopes is an equality.
    """

    a: Any
    b: Any
    below: Any
    above: Any


@container
class Program:
    """A linear program: minimise `cost @ x` plus what the rows cost, within the bounds.

    Leading axes make a batch of programs, and they broadcast.

    Args:
        cost: (..., variables) the cost of each unit of each variable.
        rows: The program's `Rows`. By default there are none.
        lower: The least value of each variable; it broadcasts to `cost`. By default there is none.
        upper: The greatest value of each variable; it broadcasts to `cost`. By default there is
            none.
    """

    cost: Any
    rows: Rows | None = None
    lower: Any = -math.inf
    upper: Any = math.inf

    def __post_init__(self) -> None:
        # No bound is kept as None. Under `jit` infinity would be traced, and would take up rows.
        for name, absent in [("lower", -math.inf), ("upper", math.inf)]:
            if isinstance(bound := getattr(self, name), float) and bound == absent:
                object.__setattr__(self, name, None)


def as_array(name: str, values: Any) -> Array:
    """Turn the argument called `name` into an array. JAX would wrap large integers to 32 bits."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    if isinstance(values, int | float):  # It takes the precision of the other arguments.
        return jnp.asarray(float(values))
    complaint = f"{name} must be a dense array of numbers, not this {type(values).__name__}"
    try:
        array = np.asarray(values)  # A frame with columns of several types gives objects.
        require(values is not None and array.dtype.kind in "biufOV", complaint)
        as_it_is = array.dtype.kind == "f" or array.itemsize <= 2
        return jnp.asarray(array if as_it_is else array.astype(float))
    except (TypeError, ValueError):
        raise ValueError(complaint) from None


def read_rows(name: str, rows: Rows) -> Rows:
    """Turn the fields of the argument called `name` into arrays."""
    require(isinstance(rows, Rows), f"{name} must be an lp.Rows, not {type(rows).__name__}")
    return Rows(*(as_array(f"{name}.{field}", values) for field, values in vars(rows).items()))


def read_program(given: Any) -> Program:
    """Turn a `Program`'s fields into arrays."""
    kind = type(given).__name__
    require(isinstance(given, Program), f"program must be an lp.Program, not {kind}")
    rows = None if given.rows is None else read_rows("rows", given.rows)
    lower = None if given.lower is None else as_array("lower", given.lower)
    upper = None if given.upper is None else as_array("upper", given.upper)
    return Program(as_array("cost", given.cost), rows, lower, upper)


def precision(*trees: Any) -> DTypeLike:
    """Return the precision in which these arrays are solved: that of the widest float."""
    floats = [leaf for leaf in jax.tree.leaves(trees) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return float_type(jnp.result_type(*floats, 0.0))


def joint_batch(leading: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Broadcast the leading axes of some arguments, or name the first that does not fit."""
    batch: tuple[int, ...] = ()
    for name, own in leading.items():
        try:
            batch = jnp.broadcast_shapes(batch, own)
        except ValueError:
            raise ValueError(f"{name} has leading axes {own}, but others have {batch}") from None
    return batch


def broadcast_program(program: Program, dtype: DTypeLike, state: tuple[int, ...] = ()) -> Program:
    """Give all fields one precision and the same leading axes, which include those of a `state`."""
    shape = jnp.shape(program.cost)
    require(shape[-1:] > (0,), f"cost must have shape (..., variables), not {shape}")
    rows = program.rows or Rows(jnp.zeros((0, shape[-1])), *jnp.zeros((3, 1)))
    fits = rows.a.ndim >= 2 and rows.a.shape[-1] == shape[-1]
    require(fits, f"rows.a must have shape (..., rows, variables={shape[-1]}), not {rows.a.shape}")

    fields = {"cost": program.cost, "lower": program.lower, "upper": program.upper}
    fields |= {f"rows.{name}": value for name, value in vars(rows).items()}
    own = {name: np.shape(value)[:-1] for name, value in fields.items()}
    batch = joint_batch(own | {"rows.a": rows.a.shape[:-2], "state": state})

    def spread(name: str, **axes: int) -> Array | None:
        leading = {f"batch{axis}": size for axis, size in enumerate(batch)}
        value = fields[name]
        return None if value is None else broadcast(name, value.astype(dtype), **leading, **axes)

    count = rows.a.shape[-2]
    a = spread("rows.a", rows=count, variables=shape[-1])
    rows = Rows(a, *(spread(f"rows.{name}", rows=count) for name in ("b", "below", "above")))
    cost, lower, upper = (spread(name, variables=shape[-1]) for name in ("cost", "lower", "upper"))
    return Program(cost, rows, lower, upper)


def is_moderate(slope: Array) -> Array:
    """Return whether a cost or slope is small enough to be told from a constraint's."""
    return jnp.abs(slope) < penalty(slope) / 100


def screened(rows: Rows) -> tuple[Rows, Array]:
    """Return the rows with finite `b`, and each row's `Status`. A flagged row must not be used."""
    # A row such as `a @ x <= inf` never costs anything.
    idle = (rows.b == jnp.inf) & (rows.below == 0) | (rows.b == -jnp.inf) & (rows.above == 0)
    finite = jnp.isfinite(rows.a).all(-1) & (jnp.isfinite(rows.b) | idle)
    for slope in (rows.below, rows.above):
        finite &= is_moderate(slope) | jnp.isinf(slope)
    status = flag(~finite, Status.NOT_FINITE)
    status |= flag((rows.below < 0) | (rows.above < 0), Status.NEGATIVE_SLOPE)
    return Rows(rows.a, *select(idle, (0, 0, 0), (rows.b, rows.below, rows.above))), status


def flag(condition: Array, status: int) -> Array:
    """Return a status where `condition` holds, and zero elsewhere."""
    return jnp.where(condition, jnp.int32(status), 0)
