"""Conformal sets: a class is in a row's set if its odds are above a threshold.

The threshold is one that the true classes of most held-out rows passed.

See Sadinle, Lei and Wasserman, "Least Ambiguous Set-Valued Classifiers with Bounded Error Levels",
2019, and for rows that take turns at being held out, Vovk, "Cross-Conformal Predictors", 2015.
"""

import numpy as np
import scipy

from jaxcl.rules.fitted import ABSENT
from jaxcl.selection.choice import Outcomes


def members(logits: np.ndarray, outcomes: Outcomes | None, coverage: float) -> np.ndarray:
    """Mark the classes (rows, classes) in each row's set. Without measured outcomes, all are."""
    threshold = -np.inf
    if outcomes and outcomes.odds is not None and outcomes.weight is not None:
        threshold = least(outcomes.odds, outcomes.weight, 1 - coverage)
    return (logits > ABSENT / 2) & (log_odds(logits).astype(np.float32) >= threshold)


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Return each class's log odds against the rest. Probabilities would round to a tie at 1."""
    allowed, logits = logits > ABSENT / 2, np.maximum(logits, ABSENT).astype(float)
    rows, best = np.arange(len(logits)), logits.argmax(1)
    logits -= logits.max(1, keepdims=True)
    shares = np.exp(logits)
    others = np.log(np.maximum(shares.sum(1, keepdims=True) - shares, 1))
    rivals = np.where(np.arange(logits.shape[1]) == best[:, None], ABSENT, logits)
    others[rows, best] = scipy.special.logsumexp(rivals, axis=1)
    return np.where(allowed, logits - others, -np.inf)


def least(values: np.ndarray, weight: np.ndarray, share: float) -> float:
    """Return a threshold that a new row's value falls below at most this `share` of the time.

    The new row counts as one more among the held-out `values`, and may be the least of them. So
    with too few rows the threshold is -inf.
    """
    order, weight = np.argsort(values), weight / weight.sum(dtype=float)
    own = float(weight @ weight)
    below = np.cumsum(weight[order]) - weight[order]
    place = np.searchsorted(below + own, share * (1 + own) + 1e-9, side="right")
    return float(values[order[place - 1]]) if place else -np.inf
