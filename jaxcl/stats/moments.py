"""`Moments`: the weighted statistics that every rule is fitted from, in NumPy or JAX arrays.

A *part* is some of the rows of one cell. `Cells` have one part for each cell, and an estimator has
one for each fold of a cell. Weighting tasks or classes, and holding out a fold, are all done by
multiplying the parts' weights.

There is one scatter for each *group* of parts, and they are held either `Dense` or `Ragged`. If
every part is a group of its own, both can also give the scatters of *components*, which are classes
or cells: that within a component's parts, plus that of the parts' means about its own mean.
"""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcl._core.arrays import Tensor, diagonal, divide, eigh, matmul, namespace, segment_sum
from jaxcl._core.containers import container, static
from jaxcl._core.hosting import in_parallel
from jaxcl.stats._cells import Cells, effective_rows
from jaxcl.stats.scatter import Scatter, total

PARTS_PER_PRODUCT = 8192  # Bounds the copies that are made of the means.


@container
class Pooling:
    """Parts pooled by class or by cell. A class or cell that has no weight holds zeros."""

    member: Tensor  # (parts,) each part's class or cell
    weights: Tensor
    typical: Tensor  # the weighted mean of the rows' weights; estimating a mean uses up this much
    means: Tensor

    @property
    def counts(self) -> Tensor:
        """The effective numbers of rows."""
        return divide(self.weights, self.typical)


@container
class Dense:
    """Whole matrices in one array, as `Cells` keep them."""

    matrices: Tensor  # (groups, features, features)

    def total(self, multipliers: Tensor) -> Tensor:
        """Return the sum of all scatters (features, features), each times its multiplier."""
        flat = matmul(multipliers, self.matrices.reshape(len(multipliers), -1))
        return flat.reshape(self.matrices.shape[1:])

    def of_components(self, moments: "Moments", pooling: Pooling) -> Tensor:
        """Return each component's scatter (components, features, features)."""
        offsets = moments.means - pooling.means[pooling.member]
        between = (moments.weights[:, None] * offsets)[..., None] * offsets[:, None]
        within = moments.multipliers[:, None, None] * self.matrices
        return segment_sum(within + between, pooling.member, len(pooling.weights))

    def leading(self, moments: "Moments", pooling: Pooling, rank: int) -> Tensor:
        """Return factors (components, rank, features) of the components' leading directions."""
        values, vectors = eigh(self.of_components(moments, pooling))
        xp, values = namespace(values), values[:, -rank:]
        real = values > 16 * np.finfo(values.dtype).eps * values[:, -1:]  # The rest is rounding.
        lengths = xp.where(real, xp.sqrt(xp.where(real, values, 1)), 0)
        return lengths[..., None] * vectors[..., -rank:].mT


@container
class Ragged:
    """A store's scatters, which differ in size. They are read in place, and scaled as needed."""

    scatters: list[Scatter]  # in the columns' own units
    scale: np.ndarray  # (features,) what the columns are divided by
    gain: np.ndarray  # (features,) its inverse, or zero for a column that is ignored

    def total(self, multipliers: np.ndarray) -> np.ndarray:
        """Return the sum of all scatters (features, features), each times its multiplier."""
        return self._matrix(self._sum(np.flatnonzero(multipliers), multipliers))

    def of_components(self, moments: "Moments", pooling: Pooling) -> np.ndarray:
        """Return each component's scatter (components, features, features)."""
        numbers = range(len(pooling.weights))
        return np.stack([self._matrix(self._component(moments, pooling, x)) for x in numbers])

    def leading(self, moments: "Moments", pooling: Pooling, rank: int) -> np.ndarray:
        """Return factors (components, rank, features) of the components' leading directions."""
        factors = np.zeros((len(pooling.weights), rank, len(self.gain)), np.float32)

        def fill(number: int) -> None:
            factor = self._component(moments, pooling, number).truncated(rank, self.scale).factor
            factors[number, : len(factor)] = factor * self.gain

        in_parallel(fill, range(len(factors)), len(self.gain))
        return factors

    def _matrix(self, scatter: Scatter) -> np.ndarray:
        matrix = scatter.matrix()
        matrix *= self.gain[:, None]
        matrix *= self.gain
        return matrix

    def _sum(self, groups: Any, multipliers: np.ndarray, start: Scatter | None = None) -> Scatter:
        some = (self.scatters[group].times(float(multipliers[group])) for group in groups)
        return total(some, len(self.gain), start)

    def _component(self, moments: "Moments", pooling: Pooling, number: int) -> Scatter:
        parts = np.flatnonzero((pooling.member == number) & (moments.weights > 0))
        offsets = moments.means[parts] - pooling.means[number]
        between = np.sqrt(moments.weights[parts, None]) * offsets
        return self._sum(parts, moments.multipliers, Scatter(between * self.scale))


@container
class Moments:
    """The statistics of parts of centred rows. Whatever follows from them is worked out once."""

    weights: Tensor  # (parts,) the sum of the rows' weights
    counts: Tensor  # (parts,) the effective number of rows, which no rescaling of weights changes
    means: Tensor  # (parts, features)
    cell: Tensor  # (parts,) positions in `codes`
    codes: Tensor  # (cells,) `task * classes + class`, rising
    group: Tensor  # (parts,) the scatter that each part's rows went into
    multipliers: Tensor  # (groups,) of the scatters
    scatters: Dense | Ragged
    tasks: int = static()
    classes: int = static()
    own_scatters: bool = static()  # whether each part is a group of its own
    unbiased: bool = static(default=False)  # whether covariances allow for the estimated means
    evened: bool = static(default=False)  # whether distances do, so small classes can win

    @property
    def features(self) -> int:
        """The number of columns."""
        return self.means.shape[1]

    @functools.cached_property
    def task(self) -> Tensor:
        """Each part's task."""
        return self.codes[self.cell] // self.classes

    @functools.cached_property
    def label(self) -> Tensor:
        """Each part's class."""
        return self.codes[self.cell] % self.classes

    @functools.cached_property
    def spare(self) -> Tensor:
        """Each part's weight, less what its mean uses up: what its scatter is divided by."""
        return self.weights - divide(self.weights, self.counts)

    def weighted(self, factors: Tensor) -> "Moments":
        """Return the moments with each part's rows' weights multiplied by its factor.

        Where parts share a scatter, it is multiplied by the mean of their factors.
        """
        factors = multipliers = factors.astype(self.weights.dtype)
        if not self.own_scatters:
            sums = (self.spare * factors, self.spare)
            multipliers = divide(*(segment_sum(x, self.group, len(self.multipliers)) for x in sums))
        weights, multipliers = self.weights * factors, self.multipliers * multipliers
        return replace(self, weights=weights, multipliers=multipliers)

    @functools.cached_property
    def by_class(self) -> Pooling:
        """The parts pooled by class, over all tasks."""
        return self._pool(self.label, self.classes)

    @functools.cached_property
    def by_cell(self) -> Pooling:
        """The parts pooled by cell, in the order of `codes`."""
        return self._pool(self.cell, len(self.codes))

    def pooling(self, by: str) -> Pooling:
        """Return the parts pooled by `"class"` or by `"cell"`."""
        return self.by_cell if by == "cell" else self.by_class

    @functools.cached_property
    def mean(self) -> Tensor:
        """The mean of all rows."""
        return matmul(divide(self.weights, self.weights.sum()), self.means)

    @functools.cached_property
    def variances(self) -> Tensor:
        """Each column's variance over all rows."""
        between = matmul(self.by_class.weights, (self.by_class.means - self.mean) ** 2)
        return divide(diagonal(self.scatter("class")) + between, self.weights.sum())

    def scatter(self, by: str) -> Tensor:
        """Return the scatter of all rows about the mean of their `"class"` or their `"cell"`."""
        if ("scatter", by) not in self._memory:
            pooling, scatter = self.pooling(by), self._within_parts
            for start in range(0, len(self.weights), PARTS_PER_PRODUCT):
                some = slice(start, start + PARTS_PER_PRODUCT)
                offsets = self.means[some] - pooling.means[pooling.member[some]]
                scatter = scatter + matmul(offsets.T * self.weights[some], offsets)
            self._memory["scatter", by] = scatter
        return self._memory["scatter", by]

    def covariance(self, by: str) -> Tensor:
        """Return the pooled covariance within classes or cells."""
        return self.scatter(by) * divide(1, self._divisors(by).sum())

    def own_scatter(self, by: str) -> Tensor:
        """Return each class's or cell's own scatter (components, features, features)."""
        assert self.own_scatters
        return self.scatters.of_components(self, self.pooling(by))

    def covariances(self, by: str) -> Tensor:
        """Return each class's or cell's own covariance (components, features, features)."""
        return self.own_scatter(by) * divide(1, self._divisors(by))[:, None, None]

    def factors(self, by: str, rank: int) -> Tensor:
        """Return factors F (components, rank, features) whose `F' F` approximate `covariances`."""
        if ("factors", by, rank) not in self._memory:
            xp, divisors = namespace(self.means), self._divisors(by)
            roots = xp.sqrt(xp.where(divisors > 0, divisors, 1))
            leading = self.scatters.leading(self, self.pooling(by), rank)
            self._memory["factors", by, rank] = leading / roots[:, None, None]
        return self._memory["factors", by, rank]

    @functools.cached_property
    def _memory(self) -> dict[Any, Tensor]:
        return {}

    @functools.cached_property
    def _within_parts(self) -> Tensor:
        return self.scatters.total(self.multipliers)

    def _divisors(self, by: str) -> Tensor:
        pooling = self.pooling(by)
        return pooling.weights - pooling.typical if self.unbiased else pooling.weights

    def _pool(self, member: Tensor, size: int) -> Pooling:
        weights = segment_sum(self.weights, member, size)
        shares = divide(self.weights, weights[member])
        typical = segment_sum(shares * divide(self.weights, self.counts), member, size)
        means = segment_sum(shares[:, None] * self.means, member, size)
        return Pooling(member, weights, typical, means)


def of_cells(cells: Cells) -> tuple[Moments, Tensor]:
    """Return the moments of a grid of cells, and the centre that was taken off their means."""
    tasks, classes, features = cells.means.shape
    weights, means = cells.weights.ravel(), cells.means.reshape(-1, features)
    anchor = means[weights.argmax()]  # Measured from here, a constant column is exactly zero.
    centre = anchor + matmul(divide(weights, weights.sum()), means - anchor)
    matrices, cell = cells.scatter.reshape(-1, features, features), np.arange(len(weights))
    moments = Moments(
        weights=weights,
        counts=effective_rows(cells).ravel(),
        means=jnp.where(weights[:, None] > 0, means - centre, 0),
        cell=jnp.asarray(cell),
        codes=jnp.asarray(cell),
        group=jnp.asarray(cell // (len(cell) // len(matrices))),
        multipliers=jnp.ones(len(matrices), means.dtype),
        scatters=Dense(matrices),
        tasks=tasks,
        classes=classes,
        own_scatters=len(matrices) == len(cell),
    )
    return moments, centre
