"""Random Fourier features, which the kernel rule and the online learner use."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcl._core.arrays import Tensor, matmul, namespace
from jaxcl._core.checks import require
from jaxcl._core.containers import array, container, static

# Fourier features come in blocks. Each has a typical size of phase, a number of columns that one
# feature reads (None for all), and its twelfths of the features.
BANDS = ((0.45, None, 2), (0.9, None, 3), (1.8, None, 4), (3.6, None, 1), (1.8, 3, 2))
SOFT_LIMIT = 4  # Beyond about this size, a standardised value counts by its logarithm.


def softened(standardised: Tensor) -> Tensor:
    """Leave values near zero as they are, and shrink far ones to about their logarithm."""
    return SOFT_LIMIT * namespace(standardised).arcsinh(standardised / SOFT_LIMIT)


@container
class FourierMap:
    """The kernel rule's features. Call it on NumPy's or JAX's rows (rows, columns).

    The features are the standardised columns z, then `cos(z @ frequencies)`, and then
    `sin(z @ frequencies)`. Within one block, the products of two rows' features average to a
    Gaussian kernel of that block's bandwidth. See Rahimi and Recht, "Random Features for
    Large-Scale Kernel Machines", 2007.
    """

    centre: Tensor = array(None, low=-np.inf, high=np.inf)  # each column's
    gain: Tensor = array("centre", low=-np.inf, high=np.inf)  # one over each column's scale
    frequencies: Tensor = array("centre", None)  # (columns, pairs of a cosine and a sine)
    sizes: tuple[int, ...] = static()  # the number of pairs in each block
    names: tuple[str, ...] | None = static(default=None)  # the columns' names

    def check(self) -> None:
        """Refuse a saved map whose blocks do not fit its frequencies."""
        require(sum(self.sizes) == self.frequencies.shape[1], "its map's blocks have wrong sizes")

    def __call__(self, X: Tensor) -> Tensor:
        """Return the features (rows, `width`)."""
        xp = namespace(X, self.frequencies)
        columns = softened((X - self.centre) * self.gain).astype(self.frequencies.dtype)
        phases = matmul(columns, self.frequencies)
        return xp.hstack([columns, xp.cos(phases), xp.sin(phases)])

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.centre) + 2 * sum(self.sizes)

    @property
    def blocks(self) -> np.ndarray:
        """The block of each feature. The standardised columns are block 0."""
        waves = np.repeat(np.arange(len(self.sizes)) + 1, self.sizes)
        return np.r_[np.zeros(len(self.centre), int), waves, waves]

    def equals(self, other: "FourierMap") -> bool:
        """Return whether another map gives the same features."""
        pairs = zip(jax.tree.leaves(self), jax.tree.leaves(other), strict=True)
        return self.sizes == other.sizes and all(np.array_equal(*pair) for pair in pairs)

    def of_standardised(self, centre: Tensor, scale: Tensor) -> "FourierMap":
        """Return the same map for rows that are given as `(row - centre) / scale`."""
        return replace(self, centre=(self.centre - centre) / scale, gain=self.gain * scale)


def fourier_map(
    centre: Tensor, scale: Tensor, variances: Tensor, count: int, seed: int, names: Any = None
) -> FourierMap:
    """Draw a map of about `count` Fourier features.

    Args:
        centre: What is subtracted from each column (columns,).
        scale: What each column is then divided by.
        variances: The columns' variances after that. They set the size of the frequencies.
        count: About how many features to make.
        seed: The seed of the frequencies.
        names: The columns' names as a tuple, or None.
    """
    random, columns, blocks = np.random.RandomState(seed), len(centre), []
    for size, reads, twelfths in BANDS:
        pairs = max(count * twelfths // 24, 1)
        if reads is None:
            block = _orthogonal(random, columns, pairs)
        else:  # Columns often act a few at a time, as they do in a decision tree.
            block = np.zeros((columns, pairs))
            read = random.randint(columns, size=(reads, pairs))
            block[read, np.arange(pairs)] = random.standard_normal(read.shape)
        blocks.append(block * size / ((variances @ block**2).mean() or 1) ** 0.5)
    sizes = tuple(block.shape[1] for block in blocks)
    return FourierMap(centre, 1 / scale, np.hstack(blocks, dtype=np.float32), sizes, names)


def _orthogonal(random: np.random.RandomState, columns: int, count: int) -> np.ndarray:
    """Draw Gaussian directions, at right angles where they can be, so that fewer are needed."""
    shape = -(-count // columns), columns, min(columns, count)
    directions = np.hstack(list(np.linalg.qr(random.standard_normal(shape))[0]))[:, :count]
    return directions * np.sqrt(random.chisquare(columns, count))
