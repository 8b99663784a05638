"""How much wider the final linear rule's margins are than those of held-out surrogates.

Two things differ: the final rule has learned more rows, and a class's own covariance is not the
one that it shares with others. Both show in the final rule's scores of the parts' exact means.
"""

import numpy as np

from jaxcl._arrays import divide, segment_sum
from jaxcl.selection.folds import Folds
from jaxcl.selection.margins import Margins

MOST_PAIRS = 256  # of a cell and a rival


def final_spread(folds: Folds, held_out: Margins, fitted: np.ndarray) -> float:
    """The factor, given the final rule's scores (parts, classes) of the parts' means."""
    moments, panel, nearness = folds.natural, held_out.panel, held_out.nearness()
    nearest = np.argsort(-nearness, axis=None, kind="stable")[:MOST_PAIRS]
    held_cell, rival = np.unravel_index(nearest[nearness.flat[nearest] > 0], nearness.shape)
    if len(rival) == 0:
        return 1.0
    weights = nearness[held_cell, rival]
    part = panel.part[np.unique(panel.cell, return_index=True)[1]][held_cell]

    fitted, cell = np.where(np.isfinite(fitted), fitted, 0), moments.cell
    shares = divide(moments.weights, moments.by_cell.weights[cell])
    means = segment_sum(shares[:, None] * fitted, cell, len(moments.codes))[cell]
    seen = weights @ (means[part, moments.label[part]] - means[part, rival])
    unseen = -weights @ held_out.means[held_cell, rival]
    # What a rule gains on its own rows is noise, which shrinks in proportion to the rows learned.
    noise = np.clip(1 - unseen / seen, 0, 1) if seen > 0 else 0
    held_out_rows = folds.rows[np.unique(panel.part)].sum() / len(np.unique(folds.fold[panel.part]))
    variance = 1 - noise * held_out_rows / folds.rows[folds.parts].sum()
    if not moments.own_scatters:
        residuals = np.sqrt(moments.counts)[:, None] * (fitted - means)
        variance *= _own_over_shared(folds, residuals, part, rival, weights)
    return float(variance**0.5)


def _own_over_shared(
    folds: Folds, residuals: np.ndarray, part: np.ndarray, rival: np.ndarray, weights: np.ndarray
) -> float:
    """A margin's variance between its cell's folds, over that in all cells of its covariance."""
    cell, label = folds.natural.cell, folds.natural.label
    pool = folds.natural.task * (folds.form != "shared")

    def variance(parts: np.ndarray, own: int, other: int) -> float:
        freedom = len(parts) - len(np.unique(cell[parts]))
        return ((residuals[parts, other] - residuals[parts, own]) ** 2).sum() / max(freedom, 1)

    ratios, freedom = np.ones(len(part)), np.zeros(len(part))
    for pair, (one, other) in enumerate(zip(part, rival, strict=True)):
        own = np.flatnonzero(cell == cell[one])
        if (shared := variance(np.flatnonzero(pool == pool[one]), label[one], other)) > 0:
            ratios[pair] = variance(own, label[one], other) / shared
            freedom[pair] = len(own) - 1
    if not freedom.any():
        return 1.0
    shares = weights * (freedom > 0) / weights[freedom > 0].sum()
    standard_error = np.sqrt(2 * (shares**2 / np.maximum(freedom, 1)).sum())
    return max(float(shares @ ratios * np.exp(-standard_error)), 1.0)
