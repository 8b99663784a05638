"""A tableau's tolerances suit agreements near 1, so it magnifies a window of only faint ones.

Multiplying all agreements and margins alike moves no optimum, and a power of two rounds nothing.
"""

import jax.numpy as jnp
from jax import Array

from jaxcl._core.loops import maximum, minima, when
from jaxcl.ist._state import Rows
from jaxcl.ist._tableau import Tableau

LEEWAY = 16  # The largest magnified agreement stays within this factor of 1.
MOST = 2.0**100  # Margins are multiplied too, and must stay finite.


def _largest(window: Rows) -> Array:
    return maximum(jnp.abs(minima(-jnp.abs(window.agreement), axis=1)))


def _suiting(largest: Array) -> Array:
    zoom = jnp.minimum(2 ** -jnp.ceil(jnp.log2(largest)), MOST)
    return jnp.where((largest > 0) & (largest < 1 / LEEWAY), zoom, 1)


def suiting(window: Rows) -> Array:
    """The factor for these rows."""
    return _suiting(_largest(window))


def is_outgrown(tableau: Tableau, window: Rows, newest: Rows, *, lockstep: bool) -> Array:
    """Whether a window that has just taken a row needs another factor."""
    zoom = tableau.zoom
    if zoom is None:
        return jnp.bool(False)

    def unsuited(largest: Array) -> Array:
        return (zoom * largest < 1 / LEEWAY) | (zoom * largest > LEEWAY)

    def of_window(_: Array) -> Array:
        largest = _largest(window)
        return unsuited(largest) & (_suiting(largest) != zoom)

    doubtful = unsuited(maximum(jnp.abs(newest.agreement)))
    return when(doubtful, of_window, jnp.bool(False), lockstep=lockstep)
