"""Task weights for OSCL by its own errors, which are means over pairs of classes."""

from dataclasses import replace

import numpy as np

from jaxcl import oscl
from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.selection.oscl import Oscl
from jaxcl.selection.view import View
from jaxcl.stats.store import Store


class PairErrors:
    """`oscl.tune_weights` and `oscl.trade_off` for a model.

    Without `held_out`, errors are predicted from all of its statistics. One of its own folds would
    have so few rows of a small task that the weights would chase their noise.
    """

    def __init__(
        self, learned: Learned, options: Options, held_out: Store | None, known_task: bool
    ) -> None:
        method = Oscl(learned, replace(options, task_weights=None))
        self._grid, self._problem, cells = method.grid, method.whole_problem, None
        if held_out is not None:
            view, number = View(held_out, learned.classes), positions(learned.tasks)
            layer = method.grid.layer[[number[task] for task in ids.ordered(held_out.limits)]]
            cells = method.grid.cells(view.folds.natural, view, method.budget, layer)
        self._cells, self._threshold = cells, "task" if known_task else "shared"

    def tune(self, goal: str, caps: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """The weights, the errors, and whether the caps are met."""
        limits = self._grid.padded(caps, np.inf)
        result = oscl.tune_weights(
            self._problem, goal, caps=limits, held_out=self._cells, threshold=self._threshold
        )
        status = oscl.Status(int(result.status))
        if oscl.Status.NOT_FINITE in status:
            raise ValueError(status.message)
        weights, errors = (
            np.asarray(x, float)[: len(caps)] for x in (result.task_weights, result.errors)
        )
        return weights, errors, oscl.Status.CAPS_UNMET not in status

    def trade_off(self, first: int, second: int, shares: np.ndarray) -> np.ndarray:
        """(shares, 2)."""
        curve = oscl.trade_off(
            self._problem, shares, first, second, held_out=self._cells, threshold=self._threshold
        )
        return np.asarray(curve.errors)[:, [first, second]]
