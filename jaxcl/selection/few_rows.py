"""Formulas for a shrinkage and a temperature, where classes have too few rows to hold any out.

They lean toward the simplest rule, the nearest class mean, and leave it only on evidence.
"""

import numpy as np

from jaxcl.rules.fitted import Scorer
from jaxcl.stats.moments import Moments

MOST_CLASSES = 256  # So many class means are enough to show how they lie.


def shrinkage(moments: Moments) -> float:
    """Return how far to shrink the pooled covariance toward the identity.

    This is the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero, "Shrinkage
    Algorithms for MMSE Covariance Estimation", 2010.
    """
    scatter, features = moments.scatter("class"), np.count_nonzero(moments.variances)
    trace, counts = float(scatter.trace()), moments.by_class.counts
    squares = sum(float(np.square(row / trace).sum()) for row in scatter) if trace > 0 else 0
    if features < 2 or squares <= 1 / features:
        return 1.0
    freedom, rest = float(np.maximum(counts - 1, 0).sum()), 1 - 2 / features
    share = (rest * squares + 1) / max((freedom + rest) * (squares - 1 / features), 1)
    return min(float(f"{share:.2g}"), 1.0)


def temperature(scorer: Scorer, moments: Moments) -> float:
    """Guess a temperature from how the class means lie, when their rows' spread is unknown.

    In n dimensions, a row's lead for one class over another varies by about 1 / sqrt(n) of the
    lead at that class's mean. A lead of that size gets the logit 2.
    """
    present = moments.by_class.weights > 0
    some = np.flatnonzero(present)[:MOST_CLASSES]
    scores = scorer.scores(moments.by_class.means[some], None, present)[:, some].astype(float)
    scores -= scores.mean(0)
    scores -= scores.mean(1, keepdims=True)  # They are now the centred means' products.
    freedom, trace = len(some) - 1, scores.trace()
    if not trace > 0:
        return 1.0
    # The less alike the means' distances are, the fewer dimensions they truly have.
    unevenness = (scores**2).sum() / trace**2 - 1 / freedom
    dimensions = (1 + 2 / freedom) * (1 - 1 / freedom) / unevenness if unevenness > 1e-6 else np.inf
    dimensions = min(max(dimensions, 1), np.count_nonzero(moments.variances), freedom * len(some))
    return float(trace / freedom / (2 * dimensions**0.5) / _reliability(moments))


def _reliability(moments: Moments) -> float:
    """Return twice the share of the class means' variance that is not chance; 1 if unknown."""
    classes = moments.by_class
    present = classes.weights > 0
    chance = moments.covariance("class").trace() * (1 / classes.counts[present]).mean()
    if chance == 0:
        return 1.0
    return 2 * max(1 - chance / classes.means[present].var(0, ddof=1).sum(), 0.1)
