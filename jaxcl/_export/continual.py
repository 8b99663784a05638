"""Export of a `ContinualClassifier`'s rule for one task.

A function in `SCORES` calls the rule's own scorer, but first trims its arrays of all that only
other tasks need, so that the file does not reveal it.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import oscl
from jaxcl._core.arrays import divide
from jaxcl._core.containers import container, container_name
from jaxcl._export.file import Network
from jaxcl._export.table import FileInputs
from jaxcl._host import ids
from jaxcl.features.encoding import with_random_features
from jaxcl.rules.fitted import ABSENT, Linear, Scorer, evaluate


@container
class TrimmedScorer:
    """A stand-in for a rule's scorer, which reads only what one task's classes need."""

    whole: Scorer

    def scores(self, X: Array, task: int | None, allowed: np.ndarray) -> Array:
        """Return (rows, classes). If only one class is allowed, nothing need be computed."""
        if allowed.sum() == 1:
            return jnp.zeros((X.shape[0], len(allowed)))
        return SCORES[container_name(type(self.whole))](self.whole, X, task, allowed)


def network(model: Any, task: Any = None) -> Network:
    """Return what `predict_proba` computes for this task."""
    predictor = model.predictor()
    learned = predictor.state
    rule, number, allowed = predictor.rule_for(ids.plain(task, "task"))

    spread, extremes = divide(1, rule.gain), learned.store.extremes()
    spellings = {text for _, _, text in learned.spellings}
    inputs = FileInputs(learned, rule.centre, spread, extremes, spellings)

    def logits(cells: Array) -> Array:
        X = inputs.features(cells, rule.centre[: inputs.width])
        if rule.projection is not None:  # Random features are made from rows that are not centred.
            raw = inputs.features(cells, np.zeros(inputs.width))
            random = np.arange(inputs.width, len(rule.centre))
            features = with_random_features(raw, rule.projection)
            X = jnp.hstack([X, features[:, random] - rule.centre[random]])
        # The centre and the random features are done, so the rest of the rule must skip them.
        rest = replace(rule, scorer=TrimmedScorer(rule.scorer), projection=None, centre=0)
        return evaluate(rest, X, number, allowed)

    network = Network(inputs.graph, learned.classes, inputs.metadata())
    return network.predicting(logits, inputs.cells(predictor.are_gaps))


def _linear(scorer: Any, X: Array, task: int | None, allowed: np.ndarray) -> Array:
    own = np.where(allowed[:, None], scorer.directions, 0), np.where(allowed, scorer.offsets, 0)
    return Linear(*own).scores(X, task, allowed)


def _kernel(scorer: Any, X: Array, task: int | None, allowed: np.ndarray) -> Array:
    return _linear(scorer.linear, scorer.features(X), task, allowed)


def _transfer(scorer: Any, X: Array, task: int | None, allowed: np.ndarray) -> Array:
    """The scorer finds the task's means in NumPy, so no cell's mean reaches the file."""
    means = np.where(allowed[:, None], scorer.class_means, 0)
    # Only the number of the other classes matters, and their shares shift all scores alike.
    shares = np.where(allowed, scorer.class_shares, scorer.class_shares > 0)
    return replace(scorer, class_means=means, class_shares=shares).scores(X, task, allowed)


def _mixture(scorer: Any, X: Array, task: int | None, allowed: np.ndarray) -> Array:
    """Keep the components that this task uses."""
    labels = np.arange(len(allowed)) if scorer.labels is None else scorer.labels
    kept = allowed[labels] & (scorer.offsets > ABSENT / 2)
    if scorer.tasks is not None and task is not None:
        kept &= scorer.serves(task, len(allowed))[:, 0]
    if not kept.all():
        scorer = replace(scorer, labels=labels, tasks=None)
        scorer = jax.tree.map(lambda field: field[kept] if field.ndim else field, scorer)
    return scorer.scores(X, None, allowed)


def _votes(scorer: Any, X: Array, task: int | None, allowed: np.ndarray) -> Array:
    """Keep the contrasts among the allowed classes, with this task's thresholds."""
    rows, layer = scorer.inputs(X, task)
    own = oscl.restricted(scorer.classifier, layer, np.flatnonzero(allowed))
    return oscl.tally(own, rows, None, allowed[allowed])[:, allowed.cumsum() - 1]


# By the name of the scorer's container.
SCORES = {
    "rules.Linear": _linear,
    "rules.Kernel": _kernel,
    "rules.Transfer": _transfer,
    "rules.Mixture": _mixture,
    "rules.Votes": _votes,
}
