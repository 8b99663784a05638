"""What is kept of each row of a stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._core.containers import container
from jaxcl._core.loops import gather
from jaxcl.ist._state import State
from jaxcl.ist._turn import Progress

NO_ROW = -1


@container
class Vertex:
    """All that the weights' derivative needs of a tableau."""

    free: Array  # (experts,) the weights, without the prior
    tight: Array  # (columns,) the origin of the row that each column holds tight, or `NO_ROW`
    edges: Array  # (columns, experts) or, if smaller, (columns, rows); right for tight columns
    place: Array  # (experts,) each weight's position along an edge; negative if it is non-basic
    entered: Array
    seen: Array

    @staticmethod
    def of(state: State) -> "Vertex":
        """The vertex at which a user stands."""
        tableau, experts = state.tableau, state.tableau.experts
        edges, place = tableau.edges, tableau.place[:experts]
        if experts < tableau.values.size:
            edges = jnp.take(edges, place, axis=1, mode="clip")
            place = jnp.where(place >= 0, jnp.arange(experts, dtype=place.dtype), -1)
        origins = jnp.pad(state.window.origin, (experts, 1), constant_values=NO_ROW)
        free, tight = tableau.read(tableau.values, experts), gather(origins, tableau.nonbasic)
        return Vertex(free, tight, tableau.zoomed(edges), place, state.entered, state.seen)


@container
class Notes:
    """Of one row, or with a leading axis of a stream. Whatever is not wanted is None."""

    score: Any
    pivots: Any
    weights: Any
    vertex: Any


@dataclass(frozen=True)
class Wanted:
    """Which notes to keep."""

    history: bool = False
    weights_every: int | None = None
    vertices: bool = False

    def of(self, progress: Progress) -> Notes:
        """The notes of the row in hand, as they stand."""
        return Notes(
            progress.score if self.history else None,
            progress.pivots if self.history else None,
            progress.state.weights if self.weights_every else None,
            Vertex.of(progress.state) if self.vertices else None,
        )

    def map(self, function: Callable[..., Array], *notes: Notes) -> Notes:
        """Call `function(stride, *leaves)`, where each entry of a leaf spans `stride` rows."""

        def field(stride: int, *fields: Any) -> Any:
            return jax.tree.map(lambda *leaves: function(stride, *leaves), *fields)

        return jax.tree.map(field, Notes(1, 1, self.weights_every or 1, 1), *notes)

    def blank(self, progress: Progress, steps: int) -> Notes:
        """Room for a stream's notes. Every turn overwrites the entry of its row."""
        return self.map(
            lambda stride, leaf: jnp.zeros((-(-steps // stride), *leaf.shape), leaf.dtype),
            jax.eval_shape(self.of, progress),
        )
