"""The turns of a cross-validation: what is learned in each, and the rows that it is judged on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxcl.selection import surrogates
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.surrogates import HeldOut
from jaxcl.stats.moments import Moments

# How many surrogates to draw in all. A few real rows are noisier than even the fewer draws.
DRAWS, FEW_DRAWS, FEW_ROWS = 4000, 1000, 200
MOST_KEPT_ROWS = 16_000
MOST_SCORES = 2**22  # of one candidate: rows * classes
MOST_TASKS_JUDGED = 32
# A rule is hardly worse for losing this share of its rows, so fine turns aim at it.
SHARE_LEFT_OUT, MOST_TURNS = 0.05, 10

Turns = Iterator[tuple[Moments, HeldOut]]


def turns(splits: Splits, *, exact: bool = False) -> Turns:
    """Hold out folds in turn, and judge on their kept rows, or else on surrogates.

    Surrogates are `exact` if that is asked for and possible.
    """
    judged, every = splits.judged, splits.turns(exact=exact)
    if judged.kept is not None:
        kept, _ = kept_rows(judged, _affordable(judged, MOST_KEPT_ROWS))
        for fold, parts in every:
            if (own := np.isin(kept.part, parts)).any():
                yield splits.learned(fold), kept.take(own)
        return
    draws = _affordable(judged, DRAWS if judged.rows[judged.parts].sum() > FEW_ROWS else FEW_DRAWS)
    weight = sum(float(judged.whole.weights[parts].sum(dtype=float)) for _, parts in every)
    make = surrogates.exact if exact and surrogates.can_be_exact(judged) else surrogates.sampled
    for fold, parts in every:
        random = np.random.default_rng(fold or 0)
        yield splits.learned(fold), make(judged, parts, draws / weight, random)


def fine_turns(splits: Splits) -> Turns:
    """Hold out a few kept rows in turn, so that each rule is nearly the final one.

    Where single rows cannot be taken out of the statistics, hold out whole folds.
    """
    judged, trained, kept = splits.judged, splits.trained, splits.judged.kept
    if splits.apart or kept is None or kept.without is None or not splits.turns():
        yield from turns(splits)
        return
    rows, index = kept_rows(judged, _affordable(judged, MOST_KEPT_ROWS))
    share = kept.own_weight[index].sum() / judged.natural.weights.sum()
    most = MOST_TURNS if len(index) >= DRAWS else 2 * MOST_TURNS
    count = min(max(int(np.ceil(share / SHARE_LEFT_OUT)), 2), most, len(index))
    for turn in range(count):
        own = np.arange(turn, len(index), count)
        moments, parts = kept.without(kept.number[index[own]])
        moments = moments if trained.emphasis is None else moments.weighted(trained.emphasis[parts])
        yield replace(moments, evened=trained.natural.evened), rows.take(own)


def kept_rows(folds: Folds, most: int) -> tuple[HeldOut, np.ndarray]:
    """Pick at most so many kept rows that have weight. Return them, and their places in `kept`."""
    kept = folds.kept
    assert kept is not None
    weight = kept.weight * (1 if folds.emphasis is None else folds.emphasis[kept.part])
    index = np.flatnonzero(weight > 0)
    index = index[np.linspace(0, len(index) - 1, min(most, len(index))).astype(int)]
    return HeldOut(kept.X, kept.part, weight).take(index), index


def of_some_tasks(rows: HeldOut, splits: Splits) -> HeldOut:
    """Keep the rows of a few evenly spaced tasks, since each known task is scored separately."""
    task = splits.judged.natural.task[rows.part]
    tasks = np.unique(task)
    step = 1 if splits.thorough else -(-len(tasks) // MOST_TASKS_JUDGED)
    return rows.take(np.isin(task, tasks[::step]))


def _affordable(folds: Folds, rows: int) -> int:
    return max(min(rows, MOST_SCORES // folds.natural.classes), FEW_DRAWS)
