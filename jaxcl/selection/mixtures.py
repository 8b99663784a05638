"""Which mixtures to try, and how many directions their components can afford to keep."""

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.padding import bucket
from jaxcl.rules import registry
from jaxcl.selection.choice import Settings
from jaxcl.selection.folds import Folds
from jaxcl.selection.held_out import can_be_exact

LEAST_RANK = 8
MOST_COMPONENTS = 512
MOST_NUMBERS = 2**23  # components * rank * features


def affordable_rank(folds: Folds, components: str) -> int:
    """Return a power of two or the number of features; or 0 if no such mixture is affordable."""
    pooling, features = folds.natural.pooling(components), folds.natural.features
    count = len(pooling.weights)
    if count > MOST_COMPONENTS or not can_be_exact(folds):
        return 0
    rows = int(np.bincount(pooling.member[folds.parts], folds.rows[folds.parts]).max())
    affordable = bucket(MOST_NUMBERS // (count * features) + 1) // 2
    most = min(empirical.MIXTURE_RANK, affordable, bucket(rows, empirical.MIXTURE_RANK // 2))
    return min(most, features) if most >= min(LEAST_RANK, features) else 0


def affordable_kinds(folds: Folds, strangers: bool) -> list[str]:
    """List the kinds of component to try. Gaussians for cells are no use to `strangers`."""
    cells, classes = (np.unique(x[folds.parts]) for x in (folds.natural.cell, folds.natural.label))
    kinds = ("class",) if strangers or len(cells) == len(classes) else ("class", "cell")
    return [kind for kind in kinds if affordable_rank(folds, kind)]


def candidates(
    rule: str, folds: Folds, linear: Settings, kinds: list[str], shrinkage: float | None
) -> list[Settings]:
    """List mixtures that have the linear rule's target, down to as little shrinkage as it has."""
    grid, found = registry.module(rule).candidates(folds.whole, shrinkage), []
    least, target = min(each["shrinkage"] for each in grid), linear.keywords["target"]
    for each in grid:
        if each["shrinkage"] == least:
            each["shrinkage"] = min(least, linear.keywords["shrinkage"])
    for kind in kinds:
        most = affordable_rank(folds, kind)
        rank = None if most == folds.natural.features and folds.form == "cell" else most
        found += [Settings.of(rule, **x, target=target, components=kind, rank=rank) for x in grid]
    return found


def together(alike: list[Settings], features: int) -> Settings:
    """Join mixtures that differ only in their blend. That needs a rank, if only the full one."""
    first = alike[0].keywords
    if "blend" not in first:
        return alike[0]
    blends = tuple(each.keywords["blend"] for each in alike)
    return alike[0].but(blend=blends, rank=first["rank"] or features)
