"""Give a stream room for more columns or classes, keeping what it has learned."""

from dataclasses import replace

import jax
import numpy as np

from jaxcl.online._functions import init
from jaxcl.online._stream import State

# Tilings cut only the columns that they were drawn for. They are drawn again, and the tiles learn
# afresh, once this many times as many columns are in use.
RETILED_AT = 1.2


def grow(state: State, columns: int, classes: int, used: int = 0) -> State:
    """Return one stream's state with room for this many columns and classes, as NumPy arrays.

    Args:
        state: A state that is no larger than that.
        columns: The new number of columns. The old ones come first.
        classes: The new number of classes.
        used: How many of the columns hold data, if that number has risen.
    """
    settings, dtype = state.design.settings, state.design.frequencies.dtype
    blank = jax.device_get(init(columns, classes, settings, delay=state.delay, dtype=dtype))
    state, tiles = jax.tree.map(_in_corner, state, blank), blank.members.tiles
    if used <= RETILED_AT * (state.design.tilings.columns.max() + 1):
        return state
    tilings = replace(blank.design.tilings, columns=blank.design.tilings.columns % used)
    late = state.late and replace(state.late, members=replace(state.late.members, tiles=tiles))
    design, members = replace(state.design, tilings=tilings), replace(state.members, tiles=tiles)
    return replace(state, design=design, members=members, late=late)


def _in_corner(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    new = np.array(new)
    new[tuple(map(slice, np.shape(old)))] = old
    return new
