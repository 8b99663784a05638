"""Fixed, untrained features to put in front of any rule.

They make a linear rule non-linear. Since they never change, statistics that were gathered at
different times can still be merged.

Random features are drawn by `np.random.RandomState`. NumPy promises that its numbers never change,
so a saved seed gives the same features for ever.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count, require
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import as_float, matmul
from jaxcl._core.shapes import check_shape
from jaxcl.features._fourier import FourierMap as FourierMap
from jaxcl.features._fourier import fourier_map as fourier_map
from jaxcl.features._fourier import softened as softened

__all__ = ["hog", "random_convolutions", "random_relu"]

HOG_EPSILON, HOG_CLIP = 1e-5, 0.2  # the constants of L2-Hys normalisation in scikit-image
IMAGES_PER_CHUNK = 64  # This bounds the memory of the intermediate maps.


def _gaussians(seed: int, *shape: int) -> np.ndarray:
    """Draw standard Gaussian numbers, as float32."""
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def relu_weights(features: int, count: int, seed: int) -> np.ndarray:
    """Return the matrix W (features, count) of `random_relu`."""
    return _gaussians(seed, features, count) / np.float32(np.sqrt(features))


@any_mesh
def random_relu(X: ArrayLike, count: int, seed: int = 0) -> Array:
    """Compute `max(0, X @ W)` for a random Gaussian matrix W.

    Args:
        X: The rows (rows, features). Their columns should have similar scales.
        count: The number of features to make.
        seed: The seed of W. The default is 0.

    Returns:
        Features (rows, count).

    Example:
        >>> random_relu(np.ones((3, 5)), 100).shape
        (3, 100)
    """
    X = as_float(X)
    check_shape("X", X, rows=None, features=None)
    check_count("count", count)
    return jax.nn.relu(matmul(X, relu_weights(X.shape[1], count, seed)))


@any_mesh
@functools.partial(jax.jit, static_argnames=("cell", "block", "orientations"))
def hog(images: ArrayLike, cell: int = 4, block: int = 2, orientations: int = 9) -> Array:
    """Compute histograms of oriented gradients (HOG), as scikit-image does with L2-Hys.

    An image is cut into small squares. Each square gets a histogram of its gradients' directions,
    and each block of neighbouring squares is normalised.

    Args:
        images: Grey images (rows, height, width).
        cell: The side of a square, in pixels. The default is 4.
        block: The side of a block, in squares. The default is 2.
        orientations: The number of a histogram's bins, over 180 degrees. The default is 9.

    Returns:
        Features (rows, blocks * block^2 * orientations).

    Example:
        >>> hog(jnp.zeros((3, 28, 28))).shape
        (3, 1296)
    """
    images = _checked(images, cell=cell, block=block, orientations=orientations)
    down, across = images.shape[1] // cell, images.shape[2] // cell
    require(min(down, across) >= block, f"images must be at least {cell * block} pixels a side")

    def describe(image: Array) -> Array:
        vertical = jnp.pad(image[2:] - image[:-2], ((1, 1), (0, 0)))
        horizontal = jnp.pad(image[:, 2:] - image[:, :-2], ((0, 0), (1, 1)))
        bins = _orientation_bins(vertical, horizontal, orientations)
        in_bin = bins[..., None] == np.arange(orientations)
        votes = jnp.hypot(vertical, horizontal)[..., None] * in_bin
        squares = votes[: down * cell, : across * cell].reshape(down, cell, across, cell, -1)
        histograms = squares.mean((1, 3))
        high, wide = down - block + 1, across - block + 1  # in blocks
        shifted = [histograms[i : i + high, j : j + wide] for i, j in np.ndindex(block, block)]
        return _normalise(jnp.minimum(_normalise(jnp.concatenate(shifted, -1)), HOG_CLIP)).ravel()

    return lax.map(describe, images, batch_size=IMAGES_PER_CHUNK)


def _orientation_bins(vertical: Array, horizontal: Array, orientations: int) -> Array:
    """Return each gradient's bin, by counting the edges between bins that it has passed.

    Comparing directions is exact on the axes and diagonals, where `arctan2` in float32 is not.
    """
    flip = jnp.where((vertical < 0) | ((vertical == 0) & (horizontal < 0)), -1, 1)
    edges = np.pi * np.arange(1, orientations) / orientations
    cos, sin = (jnp.asarray(f(edges).round(14), vertical.dtype) for f in (np.cos, np.sin))
    return ((flip * vertical)[..., None] * cos >= (flip * horizontal)[..., None] * sin).sum(-1)


def _normalise(blocks: Array) -> Array:
    return blocks / jnp.sqrt((blocks**2).sum(-1, keepdims=True) + HOG_EPSILON**2)


@any_mesh
@functools.partial(jax.jit, static_argnames=("filters", "size", "grid", "seed"))
def random_convolutions(
    images: ArrayLike, filters: int = 128, size: int = 5, grid: int = 4, seed: int = 0
) -> Array:
    """Compute the features of one untrained convolutional layer.

    Random filters are run over an image. The positive and negative parts of each response are
    averaged over the regions of a grid, and a feature is the square root of such an average.

    Args:
        images: Grey images (rows, height, width).
        filters: The number of Gaussian filters, each of which has zero mean. The default is 128.
        size: The side of a filter, in pixels. The default is 5.
        grid: The number of regions along each side. Neighbouring regions overlap. The default is 4.
        seed: The seed of the filters. The default is 0.

    Returns:
        Features (rows, 2 * filters * grid^2).

    Example:
        >>> random_convolutions(jnp.ones((3, 12, 12)), filters=8, grid=2).shape
        (3, 64)
    """
    images = _checked(images, filters=filters, size=size, grid=grid)
    down, across = (side - size + 1 for side in images.shape[1:])
    require(min(down, across) >= grid, f"images must be at least {size + grid - 1} pixels a side")
    bank = _gaussians(seed, size * size, filters)
    bank = (bank - bank.mean(0)) / size
    pooling = jnp.asarray(np.kron(_tents(down, grid), _tents(across, grid)), images.dtype)

    def describe(image: Array) -> Array:
        patches = [image[i : i + down, j : j + across].ravel() for i, j in np.ndindex(size, size)]
        responses = matmul(jnp.stack(patches, -1), bank)
        pooled = [matmul(pooling, jax.nn.relu(sign * responses)) for sign in (1, -1)]
        return jnp.sqrt(jnp.concatenate(pooled).ravel())

    return lax.map(describe, images, batch_size=IMAGES_PER_CHUNK)


def _tents(length: int, count: int) -> np.ndarray:
    """Return the weights (count, length) of overlapping, triangular averages along one side."""
    position = (np.arange(length) + 0.5) * count / length - 0.5
    weights = np.maximum(1 - np.abs(position - np.arange(count)[:, None]), 0)
    return weights / weights.sum(1, keepdims=True)


def _checked(images: ArrayLike, **sizes: int) -> Array:
    for name, size in sizes.items():
        check_count(name, size)
    check_shape("images", as_float(images), rows=None, height=None, width=None)
    return as_float(images)
