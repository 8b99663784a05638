"""The two forms in which `Moments` hold scatter matrices. Each has one scatter for each *group*.

Both take `multipliers` (groups,) of the scatters. Where each part is a group of its own they also
give the scatters of *components*: the sum, over a component's parts, of each part's scatter and
of its weight times the outer product of its mean's offset.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxcl._core.arrays import Tensor, eigh, matmul, namespace, segment_sum
from jaxcl._core.containers import container
from jaxcl.stats.scatter import Scatter, total


class Members(NamedTuple):
    """How parts make up components."""

    component: Tensor  # (parts,)
    components: int
    weights: Tensor  # (parts,)
    offsets: Tensor  # (parts, features) of each part's mean from its component's
    multipliers: Tensor  # (parts,) of the scatters


@container
class Dense:
    """Whole matrices in one array, as `Cells` keep them."""

    matrices: Tensor  # (groups, features, features)

    def total(self, multipliers: Tensor) -> Tensor:
        """The sum of all (features, features)."""
        flat = matmul(multipliers, self.matrices.reshape(len(multipliers), -1))
        return flat.reshape(self.matrices.shape[1:])

    def of_components(self, members: Members) -> Tensor:
        """(components, features, features)."""
        between = (members.weights[:, None] * members.offsets)[..., None] * members.offsets[:, None]
        within = members.multipliers[:, None, None] * self.matrices
        return segment_sum(within + between, members.component, members.components)

    def leading(self, members: Members, rank: int) -> Tensor:
        """Factors (components, rank, features) of the components' leading directions."""
        values, vectors = eigh(self.of_components(members))
        xp, values = namespace(values), values[:, -rank:]
        real = values > 16 * np.finfo(values.dtype).eps * values[:, -1:]  # The rest is rounding.
        lengths = xp.where(real, xp.sqrt(xp.where(real, values, 1)), 0)
        return lengths[..., None] * vectors[..., -rank:].mT


@dataclass(frozen=True)
class Ragged:
    """An estimator's stored scatters, each of its own size, read in place."""

    scatters: list[Scatter]  # in the columns' own units
    scale: np.ndarray  # (features,) what the columns are divided by
    gain: np.ndarray  # (features,) its inverse, or zero for a column that is ignored

    @staticmethod
    def of(scatters: list[Scatter], scale: np.ndarray, gain: np.ndarray) -> "Ragged":
        """Scatters in float64 are copied, in units that suit float32."""
        if {gain.dtype, *(each.dtype for each in scatters)} == {np.dtype(np.float32)}:
            return Ragged(scatters, scale, gain)
        ones = np.ones(len(gain), np.float32)
        return Ragged([each.standardised(gain) for each in scatters], ones, ones * (gain > 0))

    def total(self, multipliers: np.ndarray) -> np.ndarray:
        """The sum of all (features, features)."""
        return self._matrix(
            total(self._some(np.flatnonzero(multipliers), multipliers), self._width)
        )

    def of_components(self, members: Members) -> np.ndarray:
        """(components, features, features)."""
        return np.stack([self._matrix(each) for each in self._components(members)])

    def leading(self, members: Members, rank: int) -> np.ndarray:
        """Factors (components, rank, features) of the components' leading directions."""
        factors = np.zeros((members.components, rank, self._width), np.float32)
        for own, scatter in zip(factors, self._components(members), strict=True):
            factor = scatter.truncated(rank, self.scale).factor
            own[: len(factor)] = factor * self.gain
        return factors

    @property
    def _width(self) -> int:
        return len(self.gain)

    def _matrix(self, scatter: Scatter) -> np.ndarray:
        matrix = scatter.matrix()
        matrix *= self.gain[:, None]
        matrix *= self.gain
        return matrix

    def _some(self, groups: np.ndarray, multipliers: np.ndarray) -> Iterator[Scatter]:
        return (self.scatters[group].times(float(multipliers[group])) for group in groups)

    def _components(self, members: Members) -> Iterator[Scatter]:
        between = np.sqrt(members.weights)[:, None] * members.offsets * self.scale
        for component in range(members.components):
            parts = np.flatnonzero((members.component == component) & (members.weights > 0))
            within = self._some(parts, members.multipliers)
            yield total([Scatter(between[parts]), *within], self._width)
