"""The scorer that OSCL and SPCA share: a vote among contrasts. This module loads optax."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import oscl
from jaxcl._core.arrays import Tensor
from jaxcl._core.containers import container
from jaxcl.rules.fitted import ABSENT

FEW_ROWS, MANY_ROWS = 16, 256  # Rows are scored in chunks of these two lengths, to compile little.


@container
class Votes:
    """Scores each class by its wins among the pairs of classes, or by its one-vs-all contrast."""

    classifier: oscl.Classifier  # Its grid of cells may be padded with more classes.
    layer: Tensor  # (tasks,) each task's row of that grid
    # OSCL depends on the columns' origins and units, so it sees `row * scale + centre`.
    centre: Tensor  # (features,)
    scale: Tensor  # (features,)
    status: Tensor | None = None  # (contrasts,) the `oscl.Status` flags of its labels

    def scores(self, X: np.ndarray, task: int | None, allowed: np.ndarray) -> np.ndarray:
        """Count the votes (rows, classes) for NumPy rows that all have the same task."""
        layer = np.int32(-1 if task is None or task < 0 else self.layer[task])
        slots = np.pad(allowed, (0, self.classifier.present.shape[1] - len(allowed)))
        length = FEW_ROWS if len(X) <= 2 * FEW_ROWS else MANY_ROWS
        padded = np.pad(X * self.scale + self.centre, ((0, -len(X) % length), (0, 0)))
        chunks = padded.reshape(-1, length, X.shape[1])
        votes = np.concatenate([oscl.tally(self.classifier, rows, layer, slots) for rows in chunks])
        return votes[: len(X), : len(allowed)]

    def margins(self, X: Array, task: Array, allowed: Array) -> Array:
        """Return each class's lead in its worst contest (rows, classes), in standard deviations.

        A class that wins all its pairs has the largest margin, and unlike votes, margins have a
        gradient. Each row has its own `task`, or -1, and its own `allowed` classes.
        """
        classifier, classes = self.classifier, allowed.shape[1]
        layer = jnp.where(task < 0, -1, self.layer[task])
        points = oscl.scores(classifier, X * self.scale + self.centre, layer)
        if not classifier.layout.one_vs_all:
            slots = classifier.present.shape[1]
            first, second = oscl.pairs(slots).T
            present = jnp.pad(allowed, ((0, 0), (0, slots - classes)))
            contested = (present[:, first] & present[:, second]).T
            points = points.T / classifier.deviations[:, -1:]
            leads = jnp.where(contested, jnp.stack([points, -points]), -ABSENT)
            whose = np.concatenate([first, second])
            points = jax.ops.segment_min(leads.reshape(len(whose), -1), whose, slots).T
        return jnp.where(allowed, points[:, :classes], ABSENT)


@container
class PosedProblem:
    """What a voting rule learns from: OSCL's problem, and how tasks and rows map onto it.

    The last three fields are those of `Votes`.
    """

    problem: oscl.Problem
    layer: Tensor
    centre: Tensor
    scale: Tensor

    def votes(self, fit: oscl.Fit, placement: str) -> Votes:
        """Make the scorer that these labels give."""
        classifier = oscl.classifier(self.problem, fit, placement=placement)
        return Votes(classifier, self.layer, self.centre, self.scale, fit.status)
