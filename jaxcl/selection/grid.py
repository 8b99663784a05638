"""Lays a model's cells out on the dense grid of (layers, classes) that OSCL works on.

Tasks with no class in common share a *layer*: one row of the grid. A stream of new classes is then
a single layer, so a pair of classes has two cells however many tasks there are. One-vs-all merges a
layer's classes, so there each task has a layer to itself.
"""

import jax.numpy as jnp
import numpy as np

from jaxcl import stats
from jaxcl._core.codes import rows_by_code
from jaxcl.stats.moments import Moments
from jaxcl.stats.view import View

# Small grids are padded to a few shapes, so that a growing model compiles few programs.
PADDED_CLASSES, PADDED_LAYERS = 10, (1, 2, 5, 10)


class Grid:
    """Where each task's cells lie, and the units in which OSCL sees them.

    Attributes:
        layer: Each task's layer (tasks,).
        owner: The task of each cell of the grid (layers, classes).
        centre: With `scale`, it turns the view's rows back into the columns' own units.
    """

    def __init__(self, view: View, budget: int, share_layers: bool) -> None:
        moments, scale = view.moments, view.scale * (view.gain > 0)
        # A factor that all columns share makes no difference to OSCL. But it takes fourth powers,
        # so very large or small columns are brought near 1, by a power of two.
        size = np.log2(float(scale.max()) or 1)
        unit = 2.0 ** round(size) if abs(size) > 10 else 1.0
        self.centre, self.scale = ((x / unit).astype(np.float32) for x in (view.centre, scale))
        self._most_scatters = budget // (12 * moments.features**2)  # Posing makes three copies.

        classes, self.layer = moments.classes, np.zeros(moments.tasks, int)
        taken: list[np.ndarray] = []
        for task, parts in rows_by_code(moments.task):
            labels = moments.label[parts] if share_layers else np.arange(classes)
            free = (number for number, owners in enumerate(taken) if (owners[labels] < 0).all())
            self.layer[task] = next(free, len(taken))
            if self.layer[task] == len(taken):
                taken.append(np.full(classes, -1))
            taken[self.layer[task]][labels] = task
        shape = len(taken), max(classes, 2)
        affordable = self._most_scatters // PADDED_CLASSES
        fitting = [layers for layers in PADDED_LAYERS if len(taken) <= layers <= affordable]
        if fitting and classes <= PADDED_CLASSES:
            shape = fitting[0], PADDED_CLASSES
        self.owner = np.zeros(shape, np.int32)
        self.owner[: len(taken), :classes] = np.maximum(taken, 0)

    def cells(
        self, moments: Moments, *, pooled: bool = False, tasks: np.ndarray | None = None
    ) -> stats.Cells:
        """Put moments on the grid, with one covariance if `pooled` or if one each would not fit.

        Another model's moments need `tasks`: the number that each of their tasks has here.
        """
        pooling, (task, label) = moments.by_cell, divmod(moments.codes, moments.classes)
        place = self.layer[task if tasks is None else tasks[task]], label

        def on_grid(values: np.ndarray, dtype: type = np.float32) -> np.ndarray:
            grid: np.ndarray = np.zeros(self.owner.shape + values.shape[1:], dtype)
            grid[place] = values
            return grid

        if moments.own_scatters and not pooled and self.owner.size <= self._most_scatters:
            scatter = on_grid(moments.own_scatter("cell"))
        else:
            scatter = moments.scatter("cell")[None, None].copy()
        scatter *= self.scale[:, None] * self.scale
        means = (pooling.weights > 0)[:, None] * (pooling.means * self.scale + self.centre)
        counts = np.rint(np.bincount(moments.cell, moments.counts * (moments.weights > 0)))
        # Rounded, so that a cell of three rows does not seem to have just under three.
        typical = pooling.weights / np.maximum(pooling.counts.round(2), 1)
        fields = on_grid(counts, np.int32), on_grid(means), scatter, np.int32(0)
        return stats.Cells(*map(jnp.asarray, (*fields, on_grid(pooling.weights), on_grid(typical))))
