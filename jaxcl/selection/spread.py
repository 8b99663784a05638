"""How much wider the final linear rule's real margins are than those of held-out surrogates.

Two things differ. The final rule has learned more rows, which narrows its margins a little. And if
classes share a stored covariance, the easily confused ones may truly be wider than it says. Both
show in the final rule's scores of the parts' means, which are exact.
"""

import numpy as np

from jaxcl._core.arrays import divide, segment_sum
from jaxcl.rules.fitted import Scorer, passes
from jaxcl.selection.folds import Folds
from jaxcl.selection.margins import Margins

MOST_PAIRS = 256  # of a cell and a rival class


def final_spread(folds: Folds, held_out: Margins, final: Scorer) -> float:
    """Return the factor, judged on the cells and rivals that are most easily confused."""
    moments, panel, nearness = folds.natural, held_out.panel, held_out.nearness()
    near = np.flatnonzero(nearness)
    if len(near) == 0:
        return 1.0
    nearest = near[np.argsort(-nearness.flat[near], kind="stable")[:MOST_PAIRS]]
    (held_cell, rival), weights = np.unravel_index(nearest, nearness.shape), nearness.flat[nearest]
    part = panel.part[np.unique(panel.cell, return_index=True)[1]][held_cell]  # one of each cell's

    classes, columns = np.unique([moments.label[part], rival], return_inverse=True)
    present, (own, other) = folds.whole.by_class.weights > 0, columns.reshape(2, -1)
    pieces = passes(final, moments.means, len(present))
    fitted = np.concatenate([final.scores(X, None, present)[:, classes] for X in pieces])
    fitted = np.where(moments.by_class.weights[classes] > 0, fitted, 0)
    shares = divide(moments.weights, moments.by_cell.weights[moments.cell])
    means = segment_sum(shares[:, None] * fitted, moments.cell, len(moments.codes))[moments.cell]
    seen = weights @ (means[part, own] - means[part, other])
    unseen = -weights @ held_out.means[held_cell, rival]
    # What a rule gains on its own rows is noise, which shrinks in proportion to the rows learned.
    noise = np.clip(1 - unseen / seen, 0, 1) if seen > 0 else 0
    held_out_rows = folds.rows[np.unique(panel.part)].sum() / len(np.unique(folds.fold[panel.part]))
    variance = 1 - noise * held_out_rows / folds.rows[folds.parts].sum()
    if not moments.own_scatters:
        residuals = np.sqrt(moments.counts)[:, None] * (fitted - means)
        variance *= _own_over_shared(folds, residuals, np.c_[part, own, other], weights)
    return float(variance**0.5)


def _own_over_shared(
    folds: Folds, residuals: np.ndarray, pairs: np.ndarray, weights: np.ndarray
) -> float:
    """Compare margins' variance between their own cells' folds with that in all cells that share.

    Each row of `pairs` holds one part of a cell, and the columns of `residuals` for its own class
    and for the rival. The mean ratio is lowered by a standard error, and is at least 1.
    """
    cell, pool = folds.natural.cell, folds.natural.task * (folds.form != "shared")

    def variance(parts: np.ndarray, own: int, other: int) -> float:
        freedom = len(parts) - len(np.unique(cell[parts]))
        return ((residuals[parts, other] - residuals[parts, own]) ** 2).sum() / max(freedom, 1)

    ratios, freedom = np.ones(len(pairs)), np.zeros(len(pairs))
    for pair, (part, *classes) in enumerate(pairs):
        own = np.flatnonzero(cell == cell[part])
        if (shared := variance(np.flatnonzero(pool == pool[part]), *classes)) > 0:
            ratios[pair], freedom[pair] = variance(own, *classes) / shared, len(own) - 1
    if not freedom.any():
        return 1.0
    shares = weights * (freedom > 0) / weights[freedom > 0].sum()
    standard_error = np.sqrt(2 * (shares**2 / np.maximum(freedom, 1)).sum())
    return max(float(shares @ ratios * np.exp(-standard_error)), 1.0)
