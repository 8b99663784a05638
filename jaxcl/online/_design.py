"""What never changes along a stream: its settings, its Fourier features and its tilings."""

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
SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(6))]


@container
class Design:
    """Each filter has features of its own, so that together they see more."""

    settings: Settings
    frequencies: Array  # (columns, filters * pairs)
    amplitudes: Array  # (pairs,)
    tilings: Tilings

    @staticmethod
    def draw(settings: Settings, columns: int) -> "Design":
        """The kernel rule's frequencies, and a few of zero, which give a constant feature."""
        random, dtype = np.random.RandomState(settings.seed), jnp.result_type(settings.noises)
        *seeds, last = random.randint(2**31 - 1, size=jnp.size(settings.noises) + 1)
        ones = np.ones(columns)
        maps = [fourier_map(0 * ones, ones, ones / columns, settings.features, x) for x in seeds]
        waves = sum(maps[0].sizes)
        flat = WIDTH_STEP // 2 - waves % (WIDTH_STEP // 2)
        frequencies = np.hstack([np.pad(each.frequencies, ((0, 0), (0, flat))) for each in maps])
        amplitudes = np.repeat([waves**-0.5, flat**-0.5], [waves, flat])
        tilings = Tilings.draw(columns, last, dtype)
        return Design(
            settings, jnp.asarray(frequencies, dtype), jnp.asarray(amplitudes, dtype), tilings
        )

    @property
    def members(self) -> int:
        """The filters, the tiles, the regression and the labels' averages."""
        return jnp.size(self.settings.noises) + 2 + jnp.size(self.settings.label_memories)

    def features(self, weighted: Array) -> Array:
        """(filters, rows, features), from columns whose variances sum to about one."""
        bandwidths = jnp.reshape(self.settings.bandwidths, (-1, 1))
        shape = len(weighted), len(bandwidths), len(self.amplitudes)
        phases = (matmul(weighted, self.frequencies).reshape(shape) * bandwidths).swapaxes(0, 1)
        waves = [_cosine(phases - turn) * self.amplitudes for turn in (0, math.pi / 2)]
        return jnp.concatenate(waves, -1)


def _cosine(phases: Array) -> Array:
    """To 1e-6, by Taylor's series for the half angle. On a CPU `jnp.cos` is not vectorised."""
    half = phases / 2 - np.pi * jnp.round(phases / (2 * np.pi))
    series = jnp.zeros_like(half)
    for coefficient in SINE:
        series = series * half**2 + coefficient
    return 1 - 2 * (half * series) ** 2
