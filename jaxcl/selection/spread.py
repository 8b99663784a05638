"""How much wider the final linear rule's margins are than those of held-out surrogates.

Two things differ: the final rule has learned more rows, and a class's own covariance is not the
one that it shares with others. Both show in the final rule's scores of the parts' exact means.
"""

import numpy as np

from jaxcl._core.arrays import divide, segment_sum
from jaxcl.rules.fitted import Scorer, rows_per_pass
from jaxcl.selection.folds import Folds
from jaxcl.selection.margins import Margins

MOST_PAIRS = 256  # of a cell and a rival


def final_spread(folds: Folds, held_out: Margins, scorer: Scorer) -> float:
    """The factor, given the final rule's `score` (parts, classes) of the parts' means for some."""
    moments, panel, nearness = folds.natural, held_out.panel, held_out.nearness()
    near = np.flatnonzero(nearness)
    nearest = near[np.argsort(-nearness.flat[near], kind="stable")[:MOST_PAIRS]]
    held_cell, rival = np.unravel_index(nearest, nearness.shape)
    if len(rival) == 0:
        return 1.0
    weights = nearness[held_cell, rival]
    part = panel.part[np.unique(panel.cell, return_index=True)[1]][held_cell]

    classes, columns = np.unique([moments.label[part], rival], return_inverse=True)
    present = folds.whole.by_class.weights > 0
    passes = np.array_split(
        moments.means, -(-len(moments.means) // rows_per_pass(scorer, len(present)))
    )
    fitted = np.concatenate([scorer.scores(X, None, present)[:, classes] for X in passes])
    cell, (own, other) = moments.cell, columns.reshape(2, -1)
    fitted = np.where(moments.by_class.weights[classes] > 0, fitted, 0)
    shares = divide(moments.weights, moments.by_cell.weights[cell])
    means = segment_sum(shares[:, None] * fitted, cell, len(moments.codes))[cell]
    seen = weights @ (means[part, own] - means[part, other])
    unseen = -weights @ held_out.means[held_cell, rival]
    # What a rule gains on its own rows is noise, which shrinks in proportion to the rows learned.
    noise = np.clip(1 - unseen / seen, 0, 1) if seen > 0 else 0
    held_out_rows = folds.rows[np.unique(panel.part)].sum() / len(np.unique(folds.fold[panel.part]))
    variance = 1 - noise * held_out_rows / folds.rows[folds.parts].sum()
    if not moments.own_scatters:
        residuals = np.sqrt(moments.counts)[:, None] * (fitted - means)
        variance *= _own_over_shared(folds, residuals, part, (own, other), weights)
    return float(variance**0.5)


def _own_over_shared(
    folds: Folds,
    residuals: np.ndarray,
    part: np.ndarray,
    columns: tuple[np.ndarray, ...],
    weights: np.ndarray,
) -> float:
    """A margin's variance between its cell's folds, over that in all cells of its covariance."""
    cell = folds.natural.cell
    pool = folds.natural.task * (folds.form != "shared")

    def variance(parts: np.ndarray, own: int, other: int) -> float:
        freedom = len(parts) - len(np.unique(cell[parts]))
        return ((residuals[parts, other] - residuals[parts, own]) ** 2).sum() / max(freedom, 1)

    ratios, freedom = np.ones(len(part)), np.zeros(len(part))
    for pair, (one, *classes) in enumerate(zip(part, *columns, strict=True)):
        own = np.flatnonzero(cell == cell[one])
        if (shared := variance(np.flatnonzero(pool == pool[one]), *classes)) > 0:
            ratios[pair] = variance(own, *classes) / shared
            freedom[pair] = len(own) - 1
    if not freedom.any():
        return 1.0
    shares = weights * (freedom > 0) / weights[freedom > 0].sum()
    standard_error = np.sqrt(2 * (shares**2 / np.maximum(freedom, 1)).sum())
    return max(float(shares @ ratios * np.exp(-standard_error)), 1.0)
