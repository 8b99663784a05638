"""What is kept for one program: its rows, its tableau, its answer and its status.

The rows lie in fixed *slots*: first the bounds, then the program's own rows, then the window. A
bound of zero is a hard side of its variable. Any other bound is a row like the rest, so that a far
bound costs no precision.
"""

import math
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container, static
from jaxcl._core.loops import gather, larger
from jaxcl._core.operations import matmul, select
from jaxcl.lp._program import Program, Rows, Status, flag, is_moderate, screened
from jaxcl.lp._scaling import Units, reciprocal
from jaxcl.lp.tableau import PERTURBATION_RANGE, Basis, Tableau

VECTOR_WIDTH = 16  # Empty slots pad the rows to a multiple of this, which a CPU multiplies at once.


@container
class State:
    """One stream's program, window and tableau or, with a leading axis, many streams'.

    `init` and `simulate` make one, and `jaxcl.save` can store it. Its other fields are private.

    Attributes:
        x: (variables,) the answer after the last step, and zeros before the first.
        status: The `Status` flags after the last step.
        entered: How many rows have entered the window.
    """

    x: Array
    status: Array
    entered: Array
    cost: Array
    lower: Array
    upper: Array
    rows: Rows  # with the slots along the last axis; the window's are a ring buffer
    tableau: Any  # a `Tableau`, or in a compact state its `Basis`
    units: Units | None  # None if the variables need no scaling
    sizes: Any  # (slots,) what each row is divided by in the tableau
    sound: Array  # whether the program passed its checks; if not, it was replaced by an empty one
    stale: Array  # whether the tableau must be rebuilt before any use
    unsolved: Array  # whether the program must be solved before the next row is scored
    window: int = static()
    bounds: int = static()  # how many slots hold bounds
    fixed: int = static()  # how many come before the window's

    @classmethod
    def of(cls, program: Program, window: int, *, bounds_are_signs: bool = False) -> Self:
        """Make the compact state of one program, whose fields have been broadcast.

        With `bounds_are_signs`, the caller promises that every bound is zero or infinite.
        """
        cost, infinite = program.cost, jnp.full_like(program.cost, jnp.inf)
        lower = -infinite if program.lower is None else program.lower
        upper = infinite if program.upper is None else program.upper
        assert program.rows is not None
        rows, flags = screened(program.rows)
        finite = is_moderate(cost) & ~jnp.isnan(lower) & ~jnp.isnan(upper)
        crossed = (lower > upper) | (lower == jnp.inf) | (upper == -jnp.inf)
        status = flag(~finite.all(), Status.NOT_FINITE) | flag(crossed.any(), Status.CROSSED_BOUNDS)
        status |= jnp.bitwise_or.reduce(flags)
        empty: Any = 0, -infinite, infinite, Rows(0, 0, 0, 0)
        cost, lower, upper, rows = select(status == 0, (cost, lower, upper, rows), empty)

        sides = [(program.lower, lower, (jnp.inf, 0)), (program.upper, upper, (0, jnp.inf))]
        sides = [side for side in sides if side[0] is not None and not bounds_are_signs]
        parts = [_bound_rows(bound, *slopes) for _, bound, slopes in sides]
        bounds, fixed = len(parts) * cost.size, len(parts) * cost.size + rows.b.size
        slots = VECTOR_WIDTH * max(math.ceil((fixed + window) / VECTOR_WIDTH), 1)

        def in_slots(*leaves: Array) -> Array:
            empty = jnp.zeros((slots - fixed, *leaves[0].shape[1:]), cost.dtype)
            return jnp.concatenate([*leaves, empty]).T

        return cls(
            x=jnp.zeros_like(cost),
            status=status,
            entered=jnp.int32(0),
            cost=cost,
            lower=lower,
            upper=upper,
            rows=jax.tree.map(in_slots, *parts, rows),
            tableau=Basis((jnp.arange(cost.size + slots) >= cost.size).astype(jnp.int8)),
            units=Units.none(cost),
            sizes=None,
            sound=status == 0,
            stale=jnp.bool(True),
            unsolved=jnp.bool(True),
            window=window,
            bounds=bounds,
            fixed=fixed,
        )

    @property
    def is_compact(self) -> bool:
        """Whether the state holds a basis in place of a tableau."""
        return isinstance(self.tableau, Basis)

    def basis(self) -> Basis:
        """Return the present basis."""
        return self.tableau if self.is_compact else self.tableau.basis()

    def compact(self) -> Self:
        """Keep only the tableau's basis."""
        return replace(self, tableau=self.basis(), sizes=None, stale=jnp.ones_like(self.stale))

    def expanded(self) -> Self:
        """Make room for a tableau, if the state is compact. The next step rebuilds it."""
        if not self.is_compact:
            return self
        slopes = jnp.zeros(self.tableau.sides.size, self.x.dtype)
        shapes = jax.eval_shape(Tableau.all_slack, self.rows.a, self.rows.b, slopes, slopes)
        tableau = jax.tree.map(jnp.zeros_like, shapes).with_basis(self.tableau)
        return replace(self, tableau=tableau, sizes=jnp.ones_like(self.rows.b))

    def vertex(self) -> Array:
        """Return `x` at the tableau's vertex."""
        x = self.tableau.x()
        x = jnp.where(jnp.abs(x) > PERTURBATION_RANGE[1], x, 0)
        return jnp.clip(self.units.x(x) if self.units else x, self.lower, self.upper)

    def residuals(self) -> Array:
        """Return `a @ x - b` for each slot."""
        return matmul(self.x, self.rows.a) - self.rows.b

    def objective(self) -> Array:
        """Return the objective at `x`, leaving out the hard sides. It is differentiable."""
        residuals, sides = self.residuals(), self.basis().sides[self.x.size :]
        # Derivatives follow the basis: rounding must not put a tight row on either side.
        along = (soft_slopes(self.rows, sides) * residuals).sum()
        loss = lax.stop_gradient((soft_slopes(self.rows, residuals) * residuals).sum())
        return matmul(self.cost, self.x) + loss + (along - lax.stop_gradient(along))

    def optimum(self) -> Array:
        """Return the objective, or an infinity if the program is infeasible or unbounded."""
        objective = jnp.where(self.status & Status.UNBOUNDED, -jnp.inf, self.objective())
        return jnp.where(self.status & Status.INFEASIBLE, jnp.inf, objective)

    def reported(self, results: Any) -> Any:
        """Return these results, or NaN in their place if the program had a bad value."""
        return jax.tree.map(lambda leaf: jnp.where(self.sound, leaf, jnp.nan), results)

    def belief(self) -> tuple[Array, Array]:
        """Return each slot's residual, and its cost's slope, according to the tableau.

        A tight row's slope is the one that balances all the others, if its cost allows that.
        """
        rows, columns = self.rows, self.x.size
        place = self.tableau.place[columns:]
        entries = gather(jnp.concatenate([self.tableau.reduced, self.tableau.values]), place)
        tight, unit = place < columns, self.units.value if self.units else 1
        balancing = larger(-larger(entries * reciprocal(self.sizes), -rows.above), -rows.below)
        residuals = jnp.where(tight, 0, entries * self.sizes * unit)
        return residuals, jnp.where(tight, balancing, soft_slopes(rows, entries))


def soft_slopes(rows: Rows, sides: Array) -> Array:
    """Return each row's slope on the side that has this sign; zero at a kink or on a hard side."""
    slopes = jnp.where(sides < 0, -rows.below, jnp.where(sides > 0, rows.above, 0))
    return jnp.where(jnp.abs(slopes) < jnp.inf, slopes, 0)


def _bound_rows(bound: Array, below: float, above: float) -> Rows:
    """Return a row for each variable. It is empty if the bound is infinite or zero."""
    needed = jnp.isfinite(bound) & (bound != 0)
    rest = (jnp.where(needed, each, 0).astype(bound.dtype) for each in (bound, below, above))
    return Rows(jnp.diag(needed.astype(bound.dtype)), *rest)
