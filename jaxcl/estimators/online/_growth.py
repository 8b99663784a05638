"""Room for more classes and columns. Each size is compiled anew, so there are few."""

import jax
import numpy as np

from jaxcl import online
from jaxcl._meshes import without_mesh
from jaxcl.estimators._padding import bucket
from jaxcl.estimators.online._record import Record
from jaxcl.estimators.online._stream import Stream

FEWEST_CLASSES, FEWEST_COLUMNS, RATIO = 4, 16, 4


def blank(settings: online.Settings, columns: int, classes: int, delay: int) -> online.State:
    """A state with room for at least this many classes."""
    room = bucket(classes, FEWEST_CLASSES, RATIO)
    with without_mesh():
        return jax.device_get(online.init(columns, room, settings, delay=delay, dtype=np.float32))


def started(settings: online.Settings, columns: int, classes: int, delay: int) -> Stream:
    """Before any row."""
    return Stream(blank(settings, columns, classes, delay), Record())


def fitted_to(stream: Stream, columns: int, classes: int, delay: int) -> Stream:
    """The same stream, with this delay and with room. New columns have been zero so far."""
    if columns <= stream.columns and classes <= stream.classes and delay == stream.delay:
        return stream
    with without_mesh():
        old = jax.device_get(stream.state.delayed(delay))
    room = stream.columns if columns <= stream.columns else bucket(columns, FEWEST_COLUMNS)
    new = blank(old.design.settings, room, max(classes, stream.classes), delay)
    return Stream(jax.tree.map(_in_corner, old, new), stream.record)


def _in_corner(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    new = np.array(new)
    new[tuple(map(slice, np.shape(old)))] = old
    return new
