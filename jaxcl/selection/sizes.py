"""Which mixtures are within reach, and how many directions their components may keep."""

import numpy as np

from jaxcl.selection import surrogates
from jaxcl.selection.folds import Folds

MOST_RANK, LEAST_RANK = 64, 8
MOST_COMPONENTS = 512
MIXTURE_NUMBERS = 2**23  # components * rank * features


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def rank(folds: Folds, components: str) -> int:
    """A power of two, or all the features; 0 if the mixture is out of reach."""
    moments, parts = folds.natural, folds.parts
    pooling, features = moments.pooling(components), moments.features
    count, rows = len(pooling.weights), np.bincount(pooling.member[parts], folds.rows[parts])
    if count > MOST_COMPONENTS or not surrogates.can_be_exact(folds):
        return 0
    affordable = _power_of_two(MIXTURE_NUMBERS // (count * features) + 1) // 2
    most = min(MOST_RANK, affordable, _power_of_two(max(int(rows.max()), MOST_RANK // 2)))
    return min(most, features) if most >= min(LEAST_RANK, features) else 0


def rank_setting(folds: Folds, components: str) -> int | None:
    """The mixture's `rank`: None where whole covariances are stored and can be afforded."""
    most = rank(folds, components)
    return None if most == folds.natural.features and folds.form == "cell" else most


def mixture_kinds(folds: Folds, strangers: bool) -> list[str]:
    """The components to try. A rule that must serve `strangers` has no Gaussian for each cell."""
    cells, classes = (np.unique(x[folds.parts]) for x in (folds.natural.cell, folds.natural.label))
    kinds = ("class",) if strangers or len(cells) == len(classes) else ("class", "cell")
    return [kind for kind in kinds if rank(folds, kind)]
