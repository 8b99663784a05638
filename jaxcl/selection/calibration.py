"""Finds the temperature that turns held-out scores into probabilities, and how good those are."""

import numpy as np

LOG_TEMPERATURES = (-6.0, 16.0)
CLOSE_ENOUGH, MOST_STEPS = 1e-3, 30  # for the log of the temperature
WIDEST_LEAD = 1e9
LEAST_LOGIT = -40  # Less would add nothing, and its square would be a slow subnormal number.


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
    leads, contested = _leads(scores, label, rivals)
    if leads.size == 0:
        return 1.0, 0.0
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


def _leads(scores: np.ndarray, label: np.ndarray, rivals: int | None) -> tuple[np.ndarray, ...]:
    """Return the rivals' leads (rivals, outcomes) in the contested outcomes, and mark those."""
    outcome, scores = np.arange(len(label)), np.array(scores, np.float32)
    own = scores[outcome, label]
    scores[outcome, label] = -np.inf
    if rivals and scores.shape[1] > rivals:
        scores = np.sort(scores, axis=1)[:, -rivals:]
    scores = np.ascontiguousarray(scores.T)
    contested = np.isfinite(own) & np.isfinite(scores.max(0))
    if not contested.all():
        scores, own = scores[:, contested], own[contested]
    return np.clip(scores - own, -WIDEST_LEAD, WIDEST_LEAD), contested
