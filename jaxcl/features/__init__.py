"""Fixed, untrained features to put in front of any rule."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core import arrays as _arrays
from jaxcl._core.arrays import Tensor
from jaxcl._core.checks import check_count
from jaxcl._core.containers import container, static
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import as_float, matmul
from jaxcl._core.shapes import check_shape

__all__ = ["hog", "random_convolutions", "random_relu"]

HOG_EPSILON = 1e-5  # This and the clip are L2-Hys as scikit-image has it.
HOG_CLIP = 0.2
IMAGES_PER_CHUNK = 64  # Bounds the memory of the intermediate maps.
# Blocks of Fourier features: the usual size of a phase, the columns that each reads, and twelfths.
BANDS = ((0.45, None, 2), (0.9, None, 3), (1.8, None, 4), (3.6, None, 1), (1.8, 3, 2))
SOFT_LIMIT = 4  # spans, beyond which a value counts by its logarithm


@any_mesh
@functools.partial(jax.jit, static_argnames=("cell", "block", "orientations"))
def hog(images: ArrayLike, cell: int = 4, block: int = 2, orientations: int = 9) -> Array:
    """Histograms of oriented gradients with L2-Hys normalisation, equal to scikit-image's.

    Args:
        images: (rows, height, width), grey.
        cell: The side of a histogram's square, in pixels.
        block: The side of a normalised block, in such squares.
        orientations: The number of bins over 180 degrees.

    >>> hog(jnp.zeros((3, 28, 28))).shape
    (3, 1296)
    """
    images = as_float(images)
    check_shape("images", images, rows=None, height=None, width=None)
    for name, size in {"cell": cell, "block": block, "orientations": orientations}.items():
        check_count(name, size)
    down, across = images.shape[1] // cell, images.shape[2] // cell
    if min(down, across) < block:
        raise ValueError(f"images must be at least {cell * block} pixels a side for one block")

    def describe(image: Array) -> Array:
        vertical = jnp.pad(image[2:] - image[:-2], ((1, 1), (0, 0)))
        horizontal = jnp.pad(image[:, 2:] - image[:, :-2], ((0, 0), (1, 1)))
        bins = _orientation_bins(vertical, horizontal, orientations)
        votes = jnp.hypot(vertical, horizontal)[..., None] * (
            bins[..., None] == np.arange(orientations)
        )
        squares = votes[: down * cell, : across * cell].reshape(down, cell, across, cell, -1)
        histograms = squares.mean((1, 3))
        shifts = [
            histograms[i : i + down - block + 1, j : j + across - block + 1]
            for i, j in np.ndindex(block, block)
        ]
        return _normalise(jnp.minimum(_normalise(jnp.concatenate(shifts, -1)), HOG_CLIP)).ravel()

    return lax.map(describe, images, batch_size=IMAGES_PER_CHUNK)


def _orientation_bins(vertical: Array, horizontal: Array, orientations: int) -> Array:
    """Count the bin edges that each gradient has passed.

    Comparing directions is exact on the axes and diagonals, where `arctan2` in float32 is not.
    """
    flip = jnp.where((vertical < 0) | ((vertical == 0) & (horizontal < 0)), -1, 1)
    edges = np.pi * np.arange(1, orientations) / orientations
    cos, sin = (jnp.asarray(f(edges).round(14), vertical.dtype) for f in (np.cos, np.sin))
    return ((flip * vertical)[..., None] * cos >= (flip * horizontal)[..., None] * sin).sum(-1)


def _normalise(blocks: Array) -> Array:
    return blocks / jnp.sqrt((blocks**2).sum(-1, keepdims=True) + HOG_EPSILON**2)


def _normal(seed: int, *shape: int) -> np.ndarray:
    # NumPy promises that this generator's stream never changes, so saved models stay valid.
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def relu_weights(features: int, count: int, seed: int) -> np.ndarray:
    """The projection behind `random_relu`."""
    return _normal(seed, features, count) / np.float32(np.sqrt(features))


@any_mesh
def random_relu(X: ArrayLike, count: int, seed: int = 0) -> Array:
    """`max(0, X @ W)` for `count` Gaussian directions. Give it columns of like scale."""
    X = as_float(X)
    check_shape("X", X, rows=None, features=None)
    check_count("count", count)
    return jax.nn.relu(matmul(X, relu_weights(X.shape[1], count, seed)))


def softened(standardised: Tensor) -> Tensor:
    """Values near zero as they are, and far ones by their logarithm."""
    return SOFT_LIMIT * _arrays.namespace(standardised).arcsinh(standardised / SOFT_LIMIT)


@container
class FourierMap:
    """The kernel rule's features. Call it on rows (rows, columns), NumPy's or JAX's.

    They are the standardised columns z, and then `cos(z @ frequencies)` and its sine. Within a
    block, their products average to a Gaussian kernel of that block's bandwidth. See Rahimi and
    Recht, "Random Features for Large-Scale Kernel Machines", 2007.
    """

    centre: Tensor  # (columns,)
    gain: Tensor  # (columns,)
    frequencies: Tensor  # (columns, pairs)
    sizes: tuple[int, ...] = static()  # each block's pairs
    names: tuple[str, ...] | None = static(default=None)  # of the columns

    def __call__(self, X: Tensor) -> Tensor:
        """(rows, `width`)."""
        xp = _arrays.namespace(X, self.frequencies)
        columns = softened((X - self.centre) * self.gain).astype(self.frequencies.dtype)
        phases = _arrays.matmul(columns, self.frequencies)
        return xp.hstack([columns, xp.cos(phases), xp.sin(phases)])

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.centre) + 2 * sum(self.sizes)

    @property
    def blocks(self) -> np.ndarray:
        """Each feature's block. The columns are block 0."""
        waves = np.repeat(np.arange(len(self.sizes)) + 1, self.sizes)
        return np.r_[np.zeros(len(self.centre), int), waves, waves]

    def equals(self, other: "FourierMap") -> bool:
        """Whether it is the same map, though perhaps read from a file."""
        pairs = zip(jax.tree.leaves(self), jax.tree.leaves(other), strict=True)
        return self.sizes == other.sizes and all(np.array_equal(*pair) for pair in pairs)

    def of_standardised(self, centre: Tensor, scale: Tensor) -> "FourierMap":
        """The same map, for rows that come as `(row - centre) / scale`."""
        return replace(self, centre=(self.centre - centre) / scale, gain=self.gain * scale)


def fourier_map(
    centre: np.ndarray,
    scale: np.ndarray,
    variances: np.ndarray,
    count: int,
    seed: int,
    names: tuple[str, ...] | None = None,
) -> FourierMap:
    """About `count` features, for columns that have these variances once divided by `scale`."""
    random, columns, blocks = np.random.RandomState(seed), len(centre), []
    for size, reads, twelfths in BANDS:
        pairs = max(count * twelfths // 24, 1)
        if reads is None:
            block = _orthogonal(random, columns, pairs)
        else:  # Columns often act a few at a time, as they do in a tree.
            block = np.zeros((columns, pairs))
            read = random.randint(columns, size=(reads, pairs))
            block[read, np.arange(pairs)] = random.standard_normal(read.shape)
        blocks.append(block * size / ((variances @ block**2).mean() or 1) ** 0.5)
    sizes = tuple(block.shape[1] for block in blocks)
    return FourierMap(centre, 1 / scale, np.hstack(blocks, dtype=np.float32), sizes, names)


def _orthogonal(random: np.random.RandomState, columns: int, count: int) -> np.ndarray:
    """Gaussian directions, at right angles as far as can be, so that fewer are needed."""
    shape = -(-count // columns), columns, min(columns, count)
    directions = np.hstack(list(np.linalg.qr(random.standard_normal(shape))[0]))[:, :count]
    return directions * np.sqrt(random.chisquare(columns, count))


@any_mesh
@functools.partial(jax.jit, static_argnames=("filters", "size", "grid", "seed"))
def random_convolutions(
    images: ArrayLike, filters: int = 128, size: int = 5, grid: int = 4, seed: int = 0
) -> Array:
    """Random filters, rectified both ways, averaged over a grid, under a square root.

    Args:
        images: (rows, height, width), grey.
        filters: The number of Gaussian filters. Each has zero mean.
        size: A filter's side, in pixels.
        grid: Responses are averaged over `grid` by `grid` overlapping tents.
        seed: Picks the filters.

    Returns:
        (rows, 2 * filters * grid**2).
    """
    images = as_float(images)
    check_shape("images", images, rows=None, height=None, width=None)
    for name, count in {"filters": filters, "size": size, "grid": grid}.items():
        check_count(name, count)
    down, across = (side - size + 1 for side in images.shape[1:])
    if min(down, across) < grid:
        raise ValueError(f"images must be at least {size + grid - 1} pixels a side")
    bank = _normal(seed, size * size, filters)
    bank = (bank - bank.mean(0)) / size
    pooling = jnp.asarray(np.kron(_tents(down, grid), _tents(across, grid)), images.dtype)

    def describe(image: Array) -> Array:
        patches = [image[i : i + down, j : j + across].ravel() for i, j in np.ndindex(size, size)]
        responses = matmul(jnp.stack(patches, -1), bank)
        pooled = [matmul(pooling, jax.nn.relu(sign * responses)) for sign in (1, -1)]
        return jnp.sqrt(jnp.concatenate(pooled).ravel())

    return lax.map(describe, images, batch_size=IMAGES_PER_CHUNK)


def _tents(length: int, count: int) -> np.ndarray:
    position = (np.arange(length) + 0.5) * count / length - 0.5
    weights = np.maximum(1 - np.abs(position - np.arange(count)[:, None]), 0)
    return weights / weights.sum(1, keepdims=True)
