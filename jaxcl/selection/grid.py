"""A model's cells on the dense grid that OSCL works on, whichever scenario they turn out to be.

Tasks with no class in common share a *layer*: one row of the grid. A class-incremental stream is
then a single layer, and a pair has two slots however many tasks there are. One-vs-all merges a
layer's classes, so there each task has a layer to itself.
"""

import jax.numpy as jnp
import numpy as np

from jaxcl import stats
from jaxcl._core.codes import rows_by_code
from jaxcl._core.padding import bucket
from jaxcl.selection.view import View
from jaxcl.stats.moments import Moments

# Small grids are padded to a few shapes, which share compiled programs as a stream goes on.
PADDED_CLASSES, PADDED_LAYERS = 10, (1, 2, 5, 10)


def dense_bytes(cells: int, features: int) -> int:
    """What posing a problem takes with a covariance for each cell: three copies of them."""
    return 12 * cells * features**2


class Grid:
    """Where each task's cells lie."""

    def __init__(self, view: View, budget: int, share_layers: bool) -> None:
        moments = view.folds.natural
        # OSCL heeds the columns' ratios, but not a factor that they share. It takes fourth powers,
        # so a power of two brings very large or small columns near 1.
        size = np.log2(float(np.max(view.scale * (view.gain > 0))) or 1)
        self._unit = 2.0 ** round(size) if abs(size) > 10 else 1.0
        classes, features = moments.classes, moments.features
        taken: list[np.ndarray] = []
        self.layer = np.zeros(moments.tasks, int)
        for task, parts in rows_by_code(moments.task):
            labels = moments.label[parts] if share_layers else np.arange(classes)
            free = (number for number, owners in enumerate(taken) if (owners[labels] < 0).all())
            self.layer[task] = next(free, len(taken))
            taken += [np.full(classes, -1)] * int(self.layer[task] == len(taken))
            taken[self.layer[task]][labels] = task
        shape = len(taken), max(classes, 2)
        for layers in PADDED_LAYERS if classes <= PADDED_CLASSES else ():
            if layers >= len(taken) and dense_bytes(layers * PADDED_CLASSES, features) <= budget:
                shape = layers, PADDED_CLASSES
                break
        self.owner = np.zeros(shape, np.int32)
        self.owner[: len(taken), :classes] = np.maximum(taken, 0)
        self.weight_slots = bucket(moments.tasks, 16)

    def units(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """What to add to a view's rows, and before that to multiply them by."""
        scale = view.scale * (view.gain > 0) / self._unit
        return (view.centre / self._unit).astype(np.float32), scale.astype(np.float32)

    def cells(
        self, moments: Moments, view: View, budget: int, layer: np.ndarray | None = None
    ) -> stats.Cells:
        """Moments in the columns' own units, with one covariance if one each would not fit.

        Another model's moments need the `layer` of each of their tasks.
        """
        pooling, (task, label) = moments.by_cell, divmod(moments.codes, moments.classes)
        place = (self.layer if layer is None else layer)[task], label

        def on_grid(values: np.ndarray, dtype: type = np.float32) -> np.ndarray:
            grid: np.ndarray = np.zeros(self.owner.shape + values.shape[1:], dtype)
            grid[place] = values
            return grid

        if moments.own_scatters and dense_bytes(self.owner.size, moments.features) <= budget:
            scatter = on_grid(moments.own_scatter("cell"))
        else:
            scatter = moments.scatter("cell")[None, None].copy()
        centre, scale = self.units(view)
        scatter *= scale[:, None] * scale
        means = (pooling.weights > 0)[:, None] * (pooling.means * scale + centre)
        counts = np.rint(np.bincount(moments.cell, moments.counts * (moments.weights > 0)))
        # Rounded, so that a cell of three rows does not seem to have just under three.
        typical = pooling.weights / np.maximum(pooling.counts.round(2), 1)
        fields = on_grid(counts, np.int32), on_grid(means), scatter, np.int32(0)
        return stats.Cells(*map(jnp.asarray, (*fields, on_grid(pooling.weights), on_grid(typical))))

    def padded(self, numbers: np.ndarray, filler: float = 0.0) -> np.ndarray:
        """One number for each task, lengthened to the problem's weight slots."""
        extra = self.weight_slots - len(numbers)
        return np.pad(numbers.astype(np.float32), (0, extra), constant_values=filler)
