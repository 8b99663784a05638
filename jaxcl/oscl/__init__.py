"""Supervised PCA with optimised labels (OSCL), from cell statistics alone.

>>> import jax.numpy as jnp
>>> from jaxcl import oscl
>>> means = jnp.array([[[1.0, 0.0], [-1.0, 0.0]], [[0.6, 0.8], [-0.6, -0.8]]])
>>> problem = oscl.population(means, jnp.eye(2), counts=jnp.full((2, 2), 50))
>>> fit = oscl.optimize(problem, jnp.array([0.8, 0.2]))
>>> [round(error, 2) for error in oscl.error(problem, fit.labels)[0].tolist()]
[0.17, 0.23]
"""

from jaxcl.oscl._classifier import Classifier, classifier, evaluate, predict, scores
from jaxcl.oscl._classifier import tally as tally
from jaxcl.oscl._error import error, moments
from jaxcl.oscl._labels import Fit, closed_form, optimize, plain
from jaxcl.oscl._problem import Problem, population, problem
from jaxcl.oscl._problem import pairs as pairs
from jaxcl.oscl._status import Status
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
