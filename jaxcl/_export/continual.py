"""Export of a `ContinualClassifier`'s rule for one task.

The rule's own code is recorded, but its scorer is replaced by one from `SCORES`. Those leave out
all that only other tasks need, so that the file does not reveal it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl._core.codes import ranks
from jaxcl._core.containers import container, container_name
from jaxcl._export.graph import Network, Value
from jaxcl._export.table import FileInputs
from jaxcl._host import ids
from jaxcl.features.encoding import with_random_features
from jaxcl.rules.fitted import ABSENT, Scorer, evaluate


@container
class TrimmedScorer:
    """A stand-in for a rule's scorer, which records only what one task's classes need."""

    whole: Scorer

    def scores(self, X: Value, task: int | None, allowed: np.ndarray) -> Value:
        """Return (rows, classes). If only one class is allowed, nothing need be computed."""
        if allowed.sum() == 1:
            return X.columns([-1] * len(allowed))
        return SCORES[container_name(type(self.whole))](self.whole, X, task, allowed)


def network(model: Any, task: Any = None) -> Network:
    """Record what `predict_proba` gives for this task."""
    predictor = model.predictor()
    learned = predictor.state
    rule, number, allowed = predictor.rule_for(ids.plain(task, "task"))

    spread, extremes = divide(1, rule.gain), learned.store.extremes()
    spellings = {text for _, _, text in learned.spellings}
    inputs = FileInputs(learned, learned.usual, rule.centre, spread, extremes, spellings)
    X = inputs.features(rule.centre[: inputs.width], predictor.are_gaps)
    if rule.projection is not None:  # Random features are made from rows that are not centred.
        random = np.arange(inputs.width, len(rule.centre))
        columns = inputs.features(np.zeros(inputs.width), predictor.are_gaps)
        features = with_random_features(columns, rule.projection)
        X = np.hstack([X, features[:, random] - rule.centre[random]])
    # The centre and the random features are done, so the rest of the rule must skip them.
    rest = replace(rule, scorer=TrimmedScorer(rule.scorer), projection=None, centre=0)
    return inputs.network(evaluate(rest, X, number, allowed))


def _linear(scorer: Any, X: Value, task: int | None, allowed: np.ndarray) -> Value:
    directions = np.where(allowed[:, None], scorer.directions, 0)
    return X @ directions.T + np.where(allowed, scorer.offsets, 0)


def _kernel(scorer: Any, X: Value, task: int | None, allowed: np.ndarray) -> Value:
    return _linear(scorer.linear, scorer.features(X), task, allowed)


def _transfer(scorer: Any, X: Value, task: int | None, allowed: np.ndarray) -> Value:
    """Record the rule's own code. It finds the task's means in NumPy, so no cell's is recorded."""
    means = np.where(allowed[:, None], scorer.class_means, 0)
    # Only the number of the other classes matters, and their shares shift all scores alike.
    shares = np.where(allowed, scorer.class_shares, scorer.class_shares > 0)
    return replace(scorer, class_means=means, class_shares=shares).scores(X, task, allowed)


def _mixture(scorer: Any, X: Value, task: int | None, allowed: np.ndarray) -> Value:
    """Say again what `Mixture.scores` does, for just the components that this task uses.

    The rule's own code keeps rows on the last axis. Recorded so, it ran a fifth to four fifths
    slower in onnxruntime.
    """
    labels = np.arange(len(allowed)) if scorer.labels is None else scorer.labels
    kept = allowed[labels] & (scorer.offsets > ABSENT / 2)
    if scorer.tasks is not None and task is not None:
        own = kept & (scorer.tasks == task)
        kept &= own | ~np.isin(labels, labels[own])
    directions = scorer.directions[kept]  # (components, rank, features)
    along = (X @ np.vstack(directions).T).reshape(len(X), *directions.shape[:2])
    logs = ((along - scorer.centres[kept]) ** 2 * scorer.gains[kept]).sum(2)
    logs = logs + scorer.slope * (X @ scorer.linear[kept].T) + scorer.offsets[kept]
    by_class = logs.columns(_members(labels[kept], len(allowed)), ABSENT)
    best = by_class.max(2)
    return best + np.log(np.exp(by_class - best.reshape(len(X), len(allowed), 1)).sum(2))


def _votes(scorer: Any, X: Value, task: int | None, allowed: np.ndarray) -> Value:
    """Say again what `oscl.tally` does in JAX, for just this task and its allowed classes."""
    classifier, layer = scorer.classifier, -1 if task is None else scorer.layer[task]
    slots, one_vs_all = classifier.present.shape[1], classifier.layout.one_vs_all
    sides = np.arange(slots)[None] if one_vs_all else np.array(np.triu_indices(slots, 1))
    kept = np.isin(sides, np.flatnonzero(allowed)).all(0)

    def own(by_task: Any) -> np.ndarray:
        return np.asarray(by_task)[kept, layer]

    raw = (X * scorer.scale + scorer.centre) @ np.asarray(classifier.directions)[kept].T
    if one_vs_all:
        points = own(classifier.orientation) * (raw - own(classifier.centres))
        points = points / own(classifier.deviations)
    else:
        leads = own(classifier.orientation) * (raw - own(classifier.thresholds))
        wins = (leads >= 0).astype(np.float32)
        points = np.hstack([wins, 1 - wins])
    return points.columns(_members(sides[:, kept].ravel(), len(allowed))).sum(2)


def _members(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return a row for each class: its positions among some labels, padded with -1."""
    places = ranks(labels)
    members = np.full((classes, places.max() + 1), -1)
    members[labels, places] = np.arange(len(labels))
    return members


# By the name of the scorer's container.
SCORES = {
    "rules.Linear": _linear,
    "rules.Kernel": _kernel,
    "rules.Transfer": _transfer,
    "rules.Mixture": _mixture,
    "rules.Votes": _votes,
}
