"""Scale and centre a program, so that the tableau's tolerances suit it.

Every factor is a power of two, which rounds nothing. Three things are scaled: each column, so that
its coefficients are near 1; `x` as a whole, so that the smaller values of `b` are; and each row.

Columns such as prices are nearly parallel to the intercept, and differ only in their last digits.
So if a free variable has a constant column, a multiple of that is taken off those columns, and off
`b`. This *centring* moves only the intercept.
"""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxcl._core.containers import container
from jaxcl._core.loops import larger, maximum, nearly_largest, take, total
from jaxcl._core.operations import matmul
from jaxcl.lp._program import Rows

LEEWAY = 16  # A row whose largest coefficient is within this factor of 1 is left as it is.
LARGEST_VALUE = 2.0**40  # No row is magnified so much that its `b` exceeds this.
SWEEPS = 6  # Dense programs are balanced after two, and sparse ones gain from a few more.
CONSTANT = 1e-5  # A column is constant if its entries differ from their mean by this share.


@container
class Units:
    """A change of variables, from the program's `x` to the tableau's."""

    columns: Array  # (variables,) what each column is multiplied by, after centring
    value: Array  # what `b` is divided by, after centring
    intercept: Array  # the variable whose column is constant
    centre: Array  # (variables,) the multiple of that column which is taken off each column
    offset: Array  # and off `b`

    @classmethod
    def none(cls, x: Array) -> Self:
        """Return the units that change nothing."""
        zero = jnp.zeros((), x.dtype)
        return cls(jnp.ones_like(x), zero + 1, jnp.int32(0), jnp.zeros_like(x), zero)

    @classmethod
    def suiting(cls, rows: Rows, free: Array, bounds: int) -> Self:
        """Choose units for rows that lie along the last axis. The first `bounds` are bounds."""
        intercept, centre = _centring(jnp.vstack([rows.a, rows.b])[:, bounds:], free)
        units = cls.none(centre[:-1])
        units = replace(units, intercept=intercept, centre=centre[:-1], offset=centre[-1])
        centred = units.applied(rows)
        columns = _balance(jnp.abs(centred.a[:, bounds:]), (rows.below + rows.above)[bounds:])
        sizes = maximum(jnp.abs(centred.a) * columns[:, None])
        values = jnp.where(sizes > 0, jnp.abs(centred.b) / sizes, 0)
        # A unit that is too small does little harm, so outliers and loose bounds are left out.
        value = _typical(jnp.where(values <= 2 * _typical(values), values, 0))
        return replace(units, columns=columns, value=_power_of_two(value))

    def applied(self, rows: Rows) -> Rows:
        """Return one row, or rows along the last axis, in these units."""
        ones = take(rows.a, self.intercept)
        axes = range(1, rows.a.ndim)
        centre, columns = jnp.expand_dims(self.centre, axes), jnp.expand_dims(self.columns, axes)
        a, b = (rows.a - centre * ones[None]) * columns, (rows.b - self.offset * ones) / self.value
        return Rows(a, b, rows.below, rows.above)

    def cost(self, cost: Array) -> Array:
        """Return the cost of the tableau's variables."""
        return (cost - self.centre * take(cost, self.intercept)) * self.columns

    def direction(self, change: Array) -> Array:
        """Turn a change of the tableau's variables into a change of `x`."""
        change *= self.columns
        is_intercept = jnp.arange(self.columns.size) == self.intercept
        return change - jnp.where(is_intercept, matmul(change, self.centre), 0)

    def x(self, scaled: Array) -> Array:
        """Turn the tableau's variables into `x`."""
        is_intercept = jnp.arange(self.columns.size) == self.intercept
        return self.value * self.direction(scaled) + jnp.where(is_intercept, self.offset, 0)


def scaled(rows: Rows, units: Units | None) -> tuple[Rows, Array]:
    """Return one row, or rows along the last axis, as the tableau holds them; and their sizes."""
    rows = units.applied(rows) if units else rows
    size = larger(maximum(jnp.abs(rows.a)), jnp.abs(rows.b) / LARGEST_VALUE)
    size = jnp.where((size >= 1 / LEEWAY) & (size <= LEEWAY), 1, _power_of_two(size))
    factor = reciprocal(size)
    return Rows(rows.a * factor[None], rows.b * factor, rows.below * size, rows.above * size), size


def reciprocal(powers: Array) -> Array:
    """Invert powers of two by negating their exponents, which is quicker than dividing."""
    bits = f"int{8 * powers.dtype.itemsize}"
    one, own = (lax.bitcast_convert_type(x, bits) for x in (jnp.ones_like(powers), powers))
    return lax.bitcast_convert_type(2 * one - own, powers.dtype)


def _power_of_two(sizes: Array) -> Array:
    """Round down to a power of two by clearing the mantissa. Zero gives 1."""
    bits, mantissa = f"int{8 * sizes.dtype.itemsize}", jnp.finfo(sizes.dtype).nmant
    power = lax.bitcast_convert_type(sizes, bits) >> mantissa << mantissa
    return jnp.where(power > 0, lax.bitcast_convert_type(power, sizes.dtype), 1)


def _typical(sizes: Array) -> Array:
    """Return the geometric mean of the sizes that are not zero, or 1 if there are none."""
    count = total((sizes > 0).astype(sizes.dtype))
    return jnp.exp(total(jnp.log(jnp.where(sizes > 0, sizes, 1))) / jnp.maximum(count, 1))


def _balance(sizes: Array, slopes: Array) -> Array:
    """Return column factors with which every column's entries average 1, once rows are scaled.

    A constraint's size means nothing, so its entries are made to average 1 too. Any other row is
    weighted by its slopes: if its coefficients are wild, it does dominate their columns.
    """
    present, hard = ((sizes > 0) & (slopes > 0)[None]).astype(sizes.dtype), slopes == jnp.inf
    in_row, in_column = matmul(jnp.ones_like(sizes[:, 0]), present), total(present)
    slopes, soft_entries = jnp.where(hard, 0, slopes), total(jnp.where(hard, 0, in_row))

    def sweep(_: Array, columns: Array) -> Array:
        sums = matmul(columns, sizes)
        rows = jnp.where(hard, in_row / sums, slopes / total(slopes * sums) * soft_entries)
        column_sums = matmul(sizes, jnp.where(in_row > 0, rows, 0))
        return jnp.where(in_column > 0, in_column / column_sums, 0)

    columns = lax.fori_loop(0, SWEEPS, sweep, jnp.minimum(in_column, 1))
    typical_row = _typical(jnp.where(in_row > 0, matmul(columns, sizes) / in_row, 0))
    return _power_of_two(2**0.5 * columns / typical_row)  # Most rows then need no factor.


def _centring(columns: Array, free: Array) -> tuple[Array, Array]:
    """Return the intercept, and its multiple in each column that is nearly parallel to it."""
    present, sizes = (columns != 0).astype(columns.dtype), total(jnp.abs(columns))
    count = total(present)
    spread = total(present * jnp.abs(columns - (total(columns) / count)[:, None])) / sizes
    constant = jnp.pad(free, (0, 1)) & (spread < CONSTANT) & (count > 2)
    intercept, merit = nearly_largest(jnp.where(constant, count - spread / CONSTANT, 0))
    ones = take(columns, intercept)
    centre = matmul(columns, take(present, intercept)) / total(ones)
    # If nothing but rounding error would be left, the column is another constant one.
    left = total(jnp.abs(columns - centre[:, None] * ones[None])) / sizes
    helps = (merit > 0) & (left < 1 / 2) & (left > 4 * jnp.finfo(left.dtype).eps)
    return intercept, jnp.where(helps & (jnp.arange(len(columns)) != intercept), centre, 0)
