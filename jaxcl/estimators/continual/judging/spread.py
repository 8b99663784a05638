"""How much wider the final linear rule's margins are than those of held-out stand-ins.

Two things differ: the final rule has learned more rows, and a class's own covariance is not the
one that it shares with others. Both show in the final rule's scores of the parts' exact means.
"""

import numpy as np

from jaxcl.estimators._ids import rows_by_code
from jaxcl.estimators.continual.judging.margins import Margins, averager
from jaxcl.estimators.continual.storage.store import FORMS
from jaxcl.estimators.continual.storage.view import View

MOST_PAIRS = 256  # of a cell and a rival


def final_spread(view: View, held_out: Margins, fitted: np.ndarray) -> float:
    """The factor, given the final rule's scores (parts, classes) of the parts' means."""
    panel, nearness = held_out.panel, held_out.nearness()
    nearest = np.argsort(-nearness, axis=None, kind="stable")[:MOST_PAIRS]
    held_cell, rival = np.unravel_index(nearest[nearness.flat[nearest] > 0], nearness.shape)
    if len(rival) == 0:
        return 1.0
    weights = nearness[held_cell, rival]
    part = panel.part[np.unique(panel.cell, return_index=True)[1]][held_cell]

    cell = np.unique(view.cell, return_inverse=True)[1]
    fitted = np.where(np.isfinite(fitted), fitted, 0)
    means = (averager(cell, view.counts) @ fitted)[cell]
    seen = weights @ (means[part, view.label[part]] - means[part, rival])
    unseen = -weights @ held_out.means[held_cell, rival]
    # What a rule gains on its own rows is noise, which shrinks in proportion to the rows learned.
    noise = np.clip(1 - unseen / seen, 0, 1) if seen > 0 else 0
    held_out_share = panel.rows / len(np.unique(view.fold[panel.part])) / view.counts.sum()
    variance = 1 - held_out_share * noise
    if FORMS[view.store.form] < 2:
        residuals = np.sqrt(view.counts)[:, None] * (fitted - means)
        variance *= _own_over_shared(view, residuals, part, rival, weights)
    return float(variance**0.5)


def _own_over_shared(
    view: View, residuals: np.ndarray, part: np.ndarray, rival: np.ndarray, weights: np.ndarray
) -> float:
    """A margin's variance between its cell's folds, over that in all cells of its covariance."""
    pool = view.task * FORMS[view.store.form]
    members = dict(rows_by_code(pool))

    def variance(parts: np.ndarray, own: int, other: int) -> float:
        freedom = len(parts) - len(np.unique(view.cell[parts]))
        return ((residuals[parts, other] - residuals[parts, own]) ** 2).sum() / max(freedom, 1)

    ratios, freedom = np.ones(len(part)), np.zeros(len(part))
    for pair, (one, other) in enumerate(zip(part, rival, strict=True)):
        own = np.flatnonzero(view.cell == view.cell[one])
        if (shared := variance(members[pool[one]], view.label[one], other)) > 0:
            ratios[pair] = variance(own, view.label[one], other) / shared
            freedom[pair] = len(own) - 1
    if not freedom.any():
        return 1.0
    shares = weights * (freedom > 0) / weights[freedom > 0].sum()
    standard_error = np.sqrt(2 * (shares**2 / np.maximum(freedom, 1)).sum())
    return max(float(shares @ ratios * np.exp(-standard_error)), 1.0)
