"""OSCL's classifier as a rule's scorer. Loading this module loads optax."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import oscl
from jaxcl._core.arrays import Tensor
from jaxcl._core.containers import container
from jaxcl.rules.fitted import ABSENT

FEW_ROWS, MANY_ROWS = 16, 256  # the only two lengths that are compiled for the host's rows


@container
class Votes:
    """Each class's wins among the pairs, or its one-vs-all score."""

    classifier: oscl.Classifier  # its grid may have more classes than the rule
    layer: Tensor  # (tasks,) each task's row of that grid
    centre: Tensor  # (features,) OSCL heeds the columns' origins and units, so they are put back
    scale: Tensor

    def scores(self, X: np.ndarray, task: int | None, allowed: np.ndarray) -> np.ndarray:
        """(rows, classes), for one task at a time."""
        layer = np.int32(-1 if task is None or task < 0 else self.layer[task])
        slots = np.pad(allowed, (0, self.classifier.present.shape[1] - len(allowed)))
        length = FEW_ROWS if len(X) <= 2 * FEW_ROWS else MANY_ROWS
        padded = np.pad(X * self.scale + self.centre, ((0, -len(X) % length), (0, 0)))
        chunks = padded.reshape(-1, length, X.shape[1])
        votes = np.concatenate([oscl.tally(self.classifier, rows, layer, slots) for rows in chunks])
        return votes[: len(X), : len(allowed)]

    def margins(self, X: Array, task: Array, allowed: Array) -> Array:
        """(rows, classes): each class's worst contest, in standard deviations.

        A class that wins all its pairs has the largest of these, and unlike votes they have a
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


def plain_labels(problem: oscl.Problem, task_weights: Array, *, reweighted: bool) -> oscl.Fit:
    """SPCA's labels. If `reweighted`, each task's weight multiplies them, as it would its rows."""
    fit = replace(oscl.plain(problem), task_weights=task_weights / task_weights.sum())
    if not reweighted:
        return fit
    weights = task_weights[problem.owner.ravel()][problem.slots]
    # Each side keeps its total, or the direction would turn toward the mean of all rows.
    rows = problem.counts.ravel()[problem.slots]
    labels = jnp.zeros_like(fit.labels)
    for side in (fit.labels > 0, fit.labels < 0):
        before, after = ((side * rows * each).sum(1, keepdims=True) for each in (1, weights))
        factors = jnp.where(after > 0, weights * before / jnp.where(after > 0, after, 1), 1)
        labels += side * factors * fit.labels
    return replace(fit, labels=labels)
