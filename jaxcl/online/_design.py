"""The part of a stream's state that never changes: its settings and its random features.

A row z has the Fourier features `cos(z @ frequencies)` and `sin(z @ frequencies)`. Each filter has
frequencies of its own, so that together the filters see more.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.operations import matmul
from jaxcl.features import fourier_map
from jaxcl.online._settings import Settings
from jaxcl.online.tiles import Tilings

WIDTH_STEP = 16  # A filter's width is a multiple of this, which suits vector instructions.
SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(6))]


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
        shape = len(weighted), bandwidths.size, len(self.amplitudes)
        phases = (matmul(weighted, self.frequencies).reshape(shape) * bandwidths).swapaxes(0, 1)
        waves = [_cosine(phases - turn) * self.amplitudes[None, None] for turn in (0, math.pi / 2)]
        return jnp.concatenate(waves, -1)


def _cosine(phases: Array) -> Array:
    """Return the cosine to within 1e-6, as `1 - 2 sin(phase / 2)^2` with Taylor's series.

    On a CPU `jnp.cos` is not vectorised, and this is.
    """
    half = phases / 2 - np.pi * jnp.round(phases / (2 * np.pi))
    series = jnp.zeros_like(half)
    for coefficient in SINE_SERIES:
        series = series * half**2 + coefficient
    return 1 - 2 * (half * series) ** 2
