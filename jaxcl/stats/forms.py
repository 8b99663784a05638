"""The two ways in which `Moments` hold their scatter matrices: `Dense` and `Ragged`.

Each has one scatter for each *group* of parts, and takes a multiplier for each. If every part is a
group of its own, each can also give the scatters of *components*, which are classes or cells. A
component's scatter is that within its parts, plus that of the parts' means about its own mean.
"""

from collections.abc import Iterator

import numpy as np

from jaxcl._core.arrays import Tensor, eigh, matmul, namespace, segment_sum
from jaxcl._core.containers import container
from jaxcl.stats.scatter import Scatter, total


@container
class Membership:
    """How parts make up components."""

    component: Tensor  # (parts,) the component that each part belongs to
    components: int
    weights: Tensor  # (parts,)
    offsets: Tensor  # (parts, features) of each part's mean from its component's
    multipliers: Tensor  # (parts,) of the scatters


@container
class Dense:
    """Whole matrices in one array, as `Cells` keep them."""

    matrices: Tensor  # (groups, features, features)

    def total(self, multipliers: Tensor) -> Tensor:
        """Return the sum of all scatters (features, features), each times its multiplier."""
        flat = matmul(multipliers, self.matrices.reshape(len(multipliers), -1))
        return flat.reshape(self.matrices.shape[1:])

    def of_components(self, members: Membership) -> Tensor:
        """Return each component's scatter (components, features, features)."""
        between = (members.weights[:, None] * members.offsets)[..., None] * members.offsets[:, None]
        within = members.multipliers[:, None, None] * self.matrices
        return segment_sum(within + between, members.component, members.components)

    def leading(self, members: Membership, rank: int) -> Tensor:
        """Return factors (components, rank, features) of the components' leading directions."""
        values, vectors = eigh(self.of_components(members))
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

    @staticmethod
    def of(scatters: list[Scatter], scale: np.ndarray, gain: np.ndarray) -> "Ragged":
        """Wrap some scatters. If any is in float64, all are copied into units that suit float32."""
        if {gain.dtype, *(each.dtype for each in scatters)} == {np.dtype(np.float32)}:
            return Ragged(scatters, scale, gain)
        ones = np.ones(len(gain), np.float32)
        return Ragged([each.standardised(gain) for each in scatters], ones, ones * (gain > 0))

    def total(self, multipliers: np.ndarray) -> np.ndarray:
        """Return the sum of all scatters (features, features), each times its multiplier."""
        some = self._some(np.flatnonzero(multipliers), multipliers)
        return self._matrix(total(some, len(self.gain)))

    def of_components(self, members: Membership) -> np.ndarray:
        """Return each component's scatter (components, features, features)."""
        return np.stack([self._matrix(each) for each in self._components(members)])

    def leading(self, members: Membership, rank: int) -> np.ndarray:
        """Return factors (components, rank, features) of the components' leading directions."""
        factors = np.zeros((members.components, rank, len(self.gain)), np.float32)
        for own, scatter in zip(factors, self._components(members), strict=True):
            factor = scatter.truncated(rank, self.scale).factor
            own[: len(factor)] = factor * self.gain
        return factors

    def _matrix(self, scatter: Scatter) -> np.ndarray:
        matrix = scatter.matrix()
        matrix *= self.gain[:, None]
        matrix *= self.gain
        return matrix

    def _some(self, groups: np.ndarray, multipliers: np.ndarray) -> Iterator[Scatter]:
        return (self.scatters[group].times(float(multipliers[group])) for group in groups)

    def _components(self, members: Membership) -> Iterator[Scatter]:
        between = np.sqrt(members.weights)[:, None] * members.offsets * self.scale
        for component in range(members.components):
            parts = np.flatnonzero((members.component == component) & (members.weights > 0))
            within = self._some(parts, members.multipliers)
            yield total([Scatter(between[parts]), *within], len(self.gain))
