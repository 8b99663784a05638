"""What is recorded for each row of a stream."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import gather
from jaxcl.ist._phases import Progress
from jaxcl.ist._state import State
from jaxcl.ist.methods import Plan

NO_ROW = -1


@container
class Vertex:
    """The part of a state that `_gradient` needs to differentiate the weights."""

    free: Array  # (experts,) the weights, without the prior
    tight: Array  # (columns,) the `origin` of each column's tight row, or `NO_ROW` for a weight
    edges: Array  # (columns, experts), or (columns, rows) if that is smaller; in the rows' units
    place: Array  # (experts,) each weight's position along an edge; negative if it is non-basic
    entered: Array
    seen: Array

    @staticmethod
    def of(state: State) -> "Vertex":
        """Read a user's current vertex."""
        tableau, experts = state.tableau, state.tableau.experts
        edges, place = tableau.edges, tableau.place[:experts]
        if experts < tableau.values.size:
            edges = jnp.take(edges, place, axis=1, mode="clip")
            place = jnp.where(place >= 0, jnp.arange(experts, dtype=place.dtype), -1)
        origins = jnp.pad(state.window.origin, (experts, 1), constant_values=NO_ROW)
        free, tight = tableau.weights(), gather(origins, tableau.nonbasic)
        return Vertex(free, tight, tableau.scale * edges, place, state.entered, state.seen)


@container
class StepRecord:
    """What one step did or, with a leading axis, each step of a stream.

    A field that was not asked for is None.
    """

    score: Any  # agreement . weights before the row was learned; 0 for padding or a bad row
    pivots: Any
    weights: Any  # after the row
    vertex: Any  # after the row

    @staticmethod
    def of(progress: Progress, plan: Plan) -> "StepRecord":
        """Return the current row's record, as it now stands."""
        score, pivots = (progress.score, progress.pivots) if plan.history else (None, None)
        weights = progress.state.weights if plan.weights_every else None
        vertex = Vertex.of(progress.state) if plan.vertices else None
        return StepRecord(score, pivots, weights, vertex)


def map_records(function: Callable[..., Array], plan: Plan, *records: StepRecord) -> StepRecord:
    """Call `function(stride, *leaves)` for each field. A field has one entry for `stride` rows."""

    def field(stride: int, *fields: Any) -> Any:
        return jax.tree.map(lambda *leaves: function(stride, *leaves), *fields)

    return jax.tree.map(field, StepRecord(1, 1, plan.weights_every or 1, 1), *records)


def blank_records(progress: Progress, plan: Plan, steps: int) -> StepRecord:
    """Make room for a stream's records. Every tick overwrites the entry of its current row."""

    def zeros(stride: int, leaf: Array) -> Array:
        return jnp.zeros((-(-steps // stride), *leaf.shape), leaf.dtype)

    return map_records(zeros, plan, jax.eval_shape(StepRecord.of, progress, plan))
