"""Supervised PCA with optimised labels (OSCL), computed from statistics alone.

A *cell* is one class of one task. A *contrast* sets two *sides* against each other: two classes, or
one class and the rest. Its score for a row is a weighted sum of the row's products with the cells'
means, and each cell's weight is set by one real number, its *label*. Theory predicts each task's
error from the labels, so the labels can be chosen to minimise it. docs/mathematics.md has the
formulas.

The steps are `problem` (or `population`), `optimize`, `classifier` and `predict`. Here two tasks
differ a little, and the first is given more weight:

>>> import jax.numpy as jnp
>>> from jaxcl import oscl
>>> means = jnp.array([[[1.0, 0.0], [-1.0, 0.0]], [[0.6, 0.8], [-0.6, -0.8]]])
>>> problem = oscl.population(means, jnp.eye(2), counts=jnp.full((2, 2), 50))
>>> fit = oscl.optimize(problem, jnp.array([0.8, 0.2]))
>>> [round(error, 2) for error in oscl.error(problem, fit.labels)[0].tolist()]
[0.17, 0.23]
>>> oscl.predict(oscl.classifier(problem, fit), jnp.array([[2.0, 0.0], [-1.0, -1.0]])).tolist()
[0, 1]
"""

from jaxcl.oscl._classifier import Classifier, classifier, evaluate, predict, scores
from jaxcl.oscl._classifier import restricted as restricted
from jaxcl.oscl._classifier import tally as tally
from jaxcl.oscl._labels import Fit, Status, closed_form, error, moments, optimize, plain
from jaxcl.oscl._problem import Problem, population, problem
from jaxcl.oscl._weighting import Weighting, task_errors, trade_off, tune_weights

__all__ = [
    "Classifier",
    "Fit",
    "Problem",
    "Status",
    "Weighting",
    "classifier",
    "closed_form",
    "error",
    "evaluate",
    "moments",
    "optimize",
    "plain",
    "population",
    "predict",
    "problem",
    "scores",
    "task_errors",
    "trade_off",
    "tune_weights",
]
