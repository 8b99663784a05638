"""Turns scores into probabilities, by a temperature, and into sets of classes, by a threshold.

A class is in a row's set if its odds are above a threshold that the true classes of most held-out
rows passed. See Sadinle, Lei and Wasserman, "Least Ambiguous Set-Valued Classifiers with Bounded
Error Levels", 2019, and for rows that take turns at being held out, Vovk, "Cross-Conformal
Predictors", 2015.
"""

import numpy as np
import scipy

from jaxcl._core import empirical
from jaxcl.rules.fitted import ABSENT, Scorer
from jaxcl.selection.choice import Outcomes
from jaxcl.stats.moments import Moments

LOG_TEMPERATURES = (-6.0, 16.0)
CLOSE_ENOUGH, MOST_STEPS = 1e-3, 30  # for the log of the temperature
WIDEST_LEAD = 1e9
LEAST_LOGIT = -40  # Less would add nothing, and its square would be a slow subnormal number.
MOST_CLASSES = 256  # So many class means are enough to show how they lie.


def judge(
    scores: np.ndarray,
    label: np.ndarray,
    rows: float,
    rivals: int | None = None,
    weight: np.ndarray | None = None,
) -> tuple[float, float]:
    """Return the temperature that minimises the log loss, and the Brier score at that temperature.

    Args:
        scores: (outcomes, classes), with -inf for a class that is ruled out.
        label: (outcomes,) the true classes.
        rows: How many real rows they stand for. Each label gives one part in `rows + 2` to its best
            rival, so that a few rows that are all right do not teach certainty.
        rivals: Heed only this many of each outcome's best wrong classes, which is quicker.
        weight: Each outcome's weight. By default they are equal.
    """
    outcome, scores = np.arange(len(label)), np.array(scores, np.float32)
    own = scores[outcome, label]
    scores[outcome, label] = -np.inf
    if rivals and scores.shape[1] > rivals:
        scores = np.sort(scores, axis=1)[:, -rivals:]
    scores = np.ascontiguousarray(scores.T)  # NumPy reduces a short first axis much faster.
    contested = np.isfinite(own) & np.isfinite(scores.max(0))
    if not contested.any():
        return 1.0, 0.0
    leads = (scores.compress(contested, 1) - own[contested]).clip(-WIDEST_LEAD, WIDEST_LEAD)
    weight = (np.ones(len(label)) if weight is None else weight)[contested]
    best_rival, weight = leads.max(0), weight / weight.sum()
    # The own class comes first, with a lead of zero. All are then measured from the largest.
    logits = np.vstack([np.zeros_like(best_rival), leads]) - np.maximum(best_rival, 0)
    wanted = float(weight @ (logits[0] + best_rival / np.float32(rows + 2)))

    # Newton's method on the loss's slope, kept inside a bracket that shrinks.
    low, high = LOG_TEMPERATURES
    guess = float(np.clip(np.log(weight @ np.abs(best_rival) / 4 + 1e-30), low, high))
    for _ in range(MOST_STEPS):
        temperature = float(np.exp(guess))
        scaled = np.maximum(logits / np.float32(temperature), LEAST_LOGIT)
        shares = np.exp(scaled)
        shares /= shares.sum(0)
        weighted = shares * scaled
        means = weighted.sum(0)
        slope = float(weight @ means) - wanted / temperature
        curvature = float(weight @ (np.einsum("ij,ij->j", weighted, scaled) - means**2))
        low, high = (guess, high) if slope > 0 else (low, guess)
        step = slope / curvature if curvature > 0 else np.inf
        if abs(step) < CLOSE_ENOUGH or high - low < CLOSE_ENOUGH:
            break
        guess = guess + step if low < guess + step < high and abs(step) < 3 else (low + high) / 2
    shares[0] -= 1
    return temperature, float(weight @ np.einsum("ij,ij->j", shares, shares))


def guess_temperature(scorer: Scorer, moments: Moments) -> float:
    """Guess a temperature from how the class means lie, for too few rows to hold any out.

    In n dimensions, a row's lead for one class over another varies by about 1 / sqrt(n) of the
    lead at that class's mean. A lead of that size gets the logit `LOGIT_OF_A_DEVIATION`.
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
    deviation = trace / freedom / dimensions**0.5
    return float(deviation / empirical.LOGIT_OF_A_DEVIATION / _reliability(moments))


def _reliability(moments: Moments) -> float:
    """Return twice the share of the class means' variance that is not chance; 1 if unknown."""
    classes = moments.by_class
    present = classes.weights > 0
    chance = moments.covariance("class").trace() * (1 / classes.counts[present]).mean()
    if chance == 0:
        return 1.0
    return 2 * max(1 - chance / classes.means[present].var(0, ddof=1).sum(), 0.1)


def sets(logits: np.ndarray, outcomes: Outcomes | None, coverage: float) -> np.ndarray:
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
