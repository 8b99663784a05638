"""The rules that vote among contrasts. This module loads optax.

A contrast is a pair of classes, or one class against the rest. Its direction is a sum of cells'
means, each multiplied by its *label*. OSCL chooses the labels that minimise the predicted error.
Its baseline, plain supervised PCA, labels the two sides +1 and -1.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcl import oscl
from jaxcl._core.arrays import Tensor
from jaxcl._core.containers import container

FEW_ROWS, MANY_ROWS = 16, 256  # Rows are scored in chunks of these two lengths, to compile little.
# What runs before L-BFGS finishes the work, for each value of the estimator's `optimizer`.
OPTIMIZERS = {"lbfgs": None, "adam": optax.adam(0.02), "sgd": optax.sgd(0.3, momentum=0.5)}


@container
class Votes:
    """Scores each class by its wins among the pairs of classes, or by its one-vs-all contrast."""

    classifier: oscl.Classifier  # Its grid of cells may be padded with more classes.
    layer: Tensor  # (tasks,) each task's row of that grid
    # OSCL depends on the columns' origins and units, so it sees `row * scale + centre`.
    centre: Tensor  # (features,)
    scale: Tensor  # (features,)
    status: Tensor | None = None  # (contrasts,) the `oscl.Status` flags of its labels

    def inputs(self, X: Tensor, task: int | None) -> tuple[Any, Any]:
        """Return some rows and their one task as OSCL takes them."""
        layer = np.int32(-1 if task is None or task < 0 else self.layer[task])
        return X * self.scale + self.centre, layer

    def scores(self, X: np.ndarray, task: int | None, allowed: np.ndarray) -> np.ndarray:
        """Count the votes (rows, classes) for NumPy rows that all have the same task."""
        X, layer = self.inputs(X, task)
        slots = np.pad(allowed, (0, self.classifier.present.shape[1] - len(allowed)))
        length = FEW_ROWS if len(X) <= 2 * FEW_ROWS else MANY_ROWS
        padded = np.pad(X, ((0, -len(X) % length), (0, 0)))
        chunks = padded.reshape(-1, length, X.shape[1])
        votes = np.concatenate([oscl.tally(self.classifier, rows, layer, slots) for rows in chunks])
        return votes[: len(X), : len(allowed)]


def fit(
    problem: oscl.Problem, weights: Array, rule: str, known: bool, weighted: bool, **options: Any
) -> tuple[oscl.Classifier, Array]:
    """Label the cells, and return the classifier that the labels give, with their status.

    Args:
        problem: The contrasts.
        weights: A weight for each task.
        rule: `"oscl"` or `"spca"`.
        known: Whether the task will be known, so that OSCL may count on a threshold for each.
        weighted: Whether SPCA multiplies each task's labels by its weight.
        **options: The estimator's options. OSCL reads `optimizer`, and SPCA reads `placement`.
    """
    if rule == "oscl":
        threshold, optimizer = "task" if known else "shared", OPTIMIZERS[options["optimizer"]]
        best = oscl.optimize(problem, weights, threshold=threshold, optimizer=optimizer)
        return oscl.classifier(problem, best, placement="optimal"), best.status
    plain = oscl.plain(problem)
    labels = _reweighted(problem, plain.labels, weights) if weighted else plain.labels
    plain = replace(plain, labels=labels, task_weights=weights)  # Only their ratios matter.
    return oscl.classifier(problem, plain, placement=options["placement"]), plain.status


def _reweighted(problem: oscl.Problem, labels: Array, task_weights: Array) -> Array:
    """Keep each side's total, or the direction would turn toward the mean of all rows."""
    weights = task_weights[problem.owner.ravel()][problem.slots]
    rows = problem.counts.ravel()[problem.slots]
    result = jnp.zeros_like(labels)
    for side in (labels > 0, labels < 0):
        before, after = ((side * rows * each).sum(1, keepdims=True) for each in (1, weights))
        factors = jnp.where(after > 0, weights * before / jnp.where(after > 0, after, 1), 1)
        result += side * factors * labels
    return result


def describe(rule: str, span: str, contrasts: str, **_: Any) -> str:
    """Put the options into words."""
    return f"OSCL, span {span}, {contrasts}" if rule == "oscl" else f"plain SPCA, {contrasts}"
