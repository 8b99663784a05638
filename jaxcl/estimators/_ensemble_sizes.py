"""How much memory an ensemble's lanes would take, and a quick refusal if that is too much."""

import psutil

from jaxcl._host.limits import LIMITS, WouldNotFitError, check_limit, format_bytes
from jaxcl.estimators._ensemble_contrasts import Contrasts
from jaxcl.estimators._ensemble_recipe import Recipe
from jaxcl.tables.votes import Votes

BOOKKEEPING = 300  # bytes of Python objects for each lane
SMALL = 2**26  # Less than this is not worth asking the system about.
SMALLER = "Use a smaller window, fewer experts, or contrasts='tree'."


def _lane_bytes(recipe: Recipe, soft: bool) -> int:
    return (
        (4 if soft else 1) * recipe.window * recipe.experts + recipe.fields.itemsize + BOOKKEEPING
    )


def check_classes(recipe: Recipe, classes: int, tree: bool) -> None:
    """Refuse classes for which one user would be too large."""
    check_limit("ensemble classes", classes, "Are the label column and the votes the right ones?")
    contrasts = classes - 1 if tree else classes * (classes - 1) // 2
    most = LIMITS["bytes of a user"]
    if (needed := contrasts * _lane_bytes(recipe, soft=False)) > most:
        raise WouldNotFitError(
            f"each user would need {format_bytes(needed)} for {contrasts:,} contrasts of "
            f"{recipe.experts:,} experts and a window of {recipe.window:,}, more than the limit of "
            f"{format_bytes(most)}. {SMALLER}"
        )


def check_batch(recipe: Recipe, contrasts: Contrasts, votes: Votes, users: int) -> None:
    """Refuse a batch whose new lanes, which stand beside the old for a while, would not fit."""
    lanes = min(len(votes.values) * contrasts.most_of_a_class, users * len(contrasts.all))
    needed = lanes * _lane_bytes(recipe, soft=votes.values.ndim == 3)
    if needed > SMALL and needed > (free := psutil.virtual_memory().available):
        raise WouldNotFitError(
            f"these {users:,} users would need {format_bytes(needed)}, and the machine has "
            f"{format_bytes(free)} free. {SMALLER}"
        )
