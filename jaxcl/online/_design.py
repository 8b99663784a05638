"""The part of a stream's state that never changes: its settings and its random features.

A row z has the Fourier features `cos(z @ frequencies)` and `sin(z @ frequencies)`. Each filter has
frequencies of its own, so that together the filters see more.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.batching import by_platform
from jaxcl._core.checks import BOOLEAN, Constraint, number, several, whole
from jaxcl._core.containers import Number, container, setting
from jaxcl._core.operations import matmul
from jaxcl.features import fourier_map
from jaxcl.online.filters import Tilings

WIDTH_STEP = 16  # A filter's width is a multiple of this, which suits vector instructions.
SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(6))]

EMPTY = Constraint("empty", lambda value: np.size(value) == 0, lambda *_: ())


@container
class Settings:
    """The settings of the online learner.

    All but the last three are traced by JAX, so they can be swept with `vmap` and learned with
    `grad`.

    Args:
        noises: How fast each Kalman filter forgets: the variance that every row adds to its
            weights, whose prior variance is one. There is one filter for each number. The default,
            `(1e-5, 3e-4, 1e-2, 0.3)`, ranges from steady to very quick.
        bandwidths: A factor for the frequencies of the filters' Fourier features: one number, or
            one for each filter. A larger one gives a less smooth boundary. Default 1.
        variance: The variance of a one-hot target around a filter's score. Default 0.1.
        tile_noise: The variance added to a tile's weights when a row falls in it. Default 0.001.
        rate: The learning rate of the logistic regression, as in `ensemble.Regression`. Default 6.
        label_memories: One number for each running average of the labels: the share of the average
            that is kept at each row. With 0 the average is the last label. Default `(0, 0.9)`.
        memory: The share that is kept, at each row, of the evidence that a column matters, and of
            the averages with which drifts are found. Default 0.999.
        mixing_noise: The variance that a completely wrong prediction adds to the mixture's weights.
            With late labels it is divided by the delay plus one. Default 0.02.
        threshold: The evidence, as a log-odds, at which a drift is marked. Default 12.
        features: About how many Fourier features each filter has. The time for a row grows with
            the square of this number. Default 128.
        fixed_scales: If true, the columns are taken to be standardised already, and all count
            equally. Default false.
        seed: The seed of the random features and tiles. Default 0.

    Example:
        Two filters, of which the first never forgets:

        >>> Settings(noises=(0.0, 0.01), features=64).variance
        0.1
    """

    noises: Number = setting((1e-5, 3e-4, 1e-2, 0.3), several(number("[0, 100]")))
    bandwidths: Number = setting(1.0, several(number("[0, 100]")))
    # With less variance, a block's Cholesky factor could fail in float32.
    variance: Number = setting(0.1, number("[0.001, 1e6]"))
    tile_noise: Number = setting(1e-3, number("[0, 100]"))
    rate: Number = setting(6.0, number("[0, 1000]"))
    label_memories: Number = setting((0.0, 0.9), several(number("[0, 1]")) | EMPTY)
    memory: Number = setting(0.999, number("[0, 1]"))
    mixing_noise: Number = setting(0.02, number("[0, 10]"))
    threshold: Number = setting(12.0, number("[0, 1e30]"))
    features: int = setting(128, whole(1), is_static=True)
    fixed_scales: bool = setting(False, BOOLEAN, is_static=True)
    seed: int = setting(0, whole(0), is_static=True)


@container
class Design:
    """The settings, the Fourier features and the tilings. A *pair* is a cosine and its sine."""

    settings: Settings
    frequencies: Array  # (columns, filters * pairs)
    amplitudes: Array  # (pairs,)
    tilings: Tilings

    @staticmethod
    def draw(settings: Settings, columns: int) -> "Design":
        """Draw frequencies as the kernel rule does, and the tilings."""
        random, dtype = np.random.RandomState(settings.seed), settings.noises.dtype
        *seeds, tile_seed = random.randint(2**31 - 1, size=settings.noises.size + 1)
        ones = np.ones(columns)
        maps = [fourier_map(0 * ones, ones, ones / columns, settings.features, x) for x in seeds]
        waves = sum(maps[0].sizes)
        # Frequencies of zero round the width up, and give the filter a constant feature.
        zeros = WIDTH_STEP // 2 - waves % (WIDTH_STEP // 2)
        padded = np.hstack([np.pad(each.frequencies, ((0, 0), (0, zeros))) for each in maps])
        amplitudes = jnp.asarray(np.repeat([waves**-0.5, zeros**-0.5], [waves, zeros]), dtype)
        tilings = Tilings.draw(columns, tile_seed, dtype)
        return Design(settings, jnp.asarray(padded, dtype), amplitudes, tilings)

    def features(self, weighted: Array) -> Array:
        """Return the features (filters, rows, width) of rows whose variances sum to about one."""
        bandwidths = self.settings.bandwidths[None, :, None]
        shape = weighted.shape[0], bandwidths.size, len(self.amplitudes)
        phases = (matmul(weighted, self.frequencies).reshape(shape) * bandwidths).swapaxes(0, 1)
        waves = [by_platform(_cosine, jnp.cos, each) for each in (phases, phases - math.pi / 2)]
        return jnp.concatenate([each * self.amplitudes[None, None] for each in waves], -1)


def _cosine(phases: Array) -> Array:
    """Return the cosine to within 1e-6, as `1 - 2 sin(phase / 2)^2` with Taylor's series.

    On a CPU `jnp.cos` is not vectorised, and this is.
    """
    half = phases / 2 - np.pi * jnp.round(phases / (2 * np.pi))
    series = jnp.zeros_like(half)
    for coefficient in SINE_SERIES:
        series = series * half**2 + coefficient
    return 1 - 2 * (half * series) ** 2
