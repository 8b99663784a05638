"""Conformal sets: the classes whose odds are as good as held-out rows' true classes' mostly were.

See Sadinle, Lei and Wasserman, "Least Ambiguous Set-Valued Classifiers with Bounded Error Levels",
2019, and for rows that take turns at being held out, Vovk, "Cross-Conformal Predictors", 2015.
"""

import numpy as np
import scipy

from jaxcl.rules.fitted import ABSENT


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Each class's against all others. Unlike probabilities, they do not round to a tie at 1."""
    allowed, logits = logits > ABSENT / 2, np.maximum(logits, ABSENT).astype(float)
    rows, best = np.arange(len(logits)), logits.argmax(1)
    logits -= logits.max(1, keepdims=True)
    shares = np.exp(logits)
    others = np.log(np.maximum(shares.sum(1, keepdims=True) - shares, 1))
    rivals = np.where(np.arange(logits.shape[1]) == best[:, None], ABSENT, logits)
    others[rows, best] = scipy.special.logsumexp(rivals, axis=1)
    return np.where(allowed, logits - others, -np.inf)


def least(values: np.ndarray, weight: np.ndarray, share: float) -> float:
    """The value that a new row falls below at most this share of the time, by held-out rows'.

    The new row counts as one more, which may be the least. So with too few rows it is -inf.
    """
    order, weight = np.argsort(values), weight / weight.sum(dtype=float)
    own = float(weight @ weight)
    below = np.cumsum(weight[order]) - weight[order]
    place = np.searchsorted(below + own, share * (1 + own) + 1e-9, side="right")
    return float(values[order[place - 1]]) if place else -np.inf
