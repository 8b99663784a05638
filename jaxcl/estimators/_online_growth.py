"""Room for more classes and columns. Each size is compiled anew, so there are few."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxcl import online
from jaxcl._core.meshes import without_mesh
from jaxcl._core.padding import bucket
from jaxcl.estimators._online_record import Record
from jaxcl.estimators._online_stream import Stream

FEWEST_CLASSES, FEWEST_COLUMNS, RATIO = 4, 16, 4
RETILED_AT = 1.2  # times the columns that the tilings cut


def blank(settings: online.Settings, columns: int, classes: int, delay: int) -> online.State:
    """A state with room for at least this many classes."""
    room = bucket(classes, FEWEST_CLASSES, RATIO)
    with without_mesh():
        return jax.device_get(online.init(columns, room, settings, delay=delay, dtype=np.float32))


def started(settings: online.Settings, columns: int, classes: int, delay: int) -> Stream:
    """Before any row."""
    return Stream(blank(settings, columns, classes, delay), Record())


def fitted_to(stream: Stream, before: int, columns: int, classes: int, delay: int) -> Stream:
    """The same stream, with this delay, and room for more columns than it had `before`."""
    if columns == before and classes <= stream.classes and delay == stream.delay:
        return stream
    with without_mesh():
        old = jax.device_get(stream.state.delayed(delay))
    room = stream.columns if columns <= stream.columns else bucket(columns, FEWEST_COLUMNS)
    new = blank(old.design.settings, room, max(classes, stream.classes), delay)
    grown = jax.tree.map(_in_corner, old, new)
    if columns > before and columns > RETILED_AT * (old.design.tilings.columns.max() + 1):
        grown = _retiled(grown, new, columns)
    return Stream(grown, stream.record)


def _retiled(state: online.State, new: online.State, columns: int) -> online.State:
    """Tilings cut only the columns that they were drawn for, so the tiles must start again."""

    def fresh(members: Any) -> Any:
        return replace(members, tiles=new.members.tiles)

    tilings = replace(new.design.tilings, columns=new.design.tilings.columns % columns)
    late = state.late and replace(state.late, members=fresh(state.late.members))
    design = replace(state.design, tilings=tilings)
    return replace(state, design=design, members=fresh(state.members), late=late)


def _in_corner(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    new = np.array(new)
    new[tuple(map(slice, np.shape(old)))] = old
    return new
