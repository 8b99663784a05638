"""Changes to all users at once: experts that are retrained or added, and two models made one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._host.ids import listing
from jaxcl.estimators import _ensemble_lanes as _lanes
from jaxcl.estimators._ensemble_contrasts import Contrast
from jaxcl.estimators._ensemble_lanes import Lane
from jaxcl.estimators._ensemble_ledger import Ledger
from jaxcl.estimators._ensemble_recipe import Recipe
from jaxcl.estimators.ensemble_state import Population, User
from jaxcl.tables.schema import Schema

# A record's arrays whose last axis begins with the experts. The first hold their votes.
FROM_VOTES = ("queue", "pull", "coefficients")
BY_EXPERT = (*FROM_VOTES, "weights", "averages", "basis")
NEW = -1


def _edited(
    population: Population, edit: Callable[[Lane], Lane], recipe: Recipe, columns: Schema
) -> Population:
    """A copy in which every lane is edited, the offline ones too."""

    def each(lanes: Mapping[Contrast, Lane]) -> dict[Contrast, Lane]:
        return {contrast: edit(lane) for contrast, lane in lanes.items()}

    users = {name: user._replace(lanes=each(user.lanes)) for name, user in population.users.items()}
    starts = each(population.starts)
    return replace(population, recipe=recipe, columns=columns, starts=starts, users=Ledger(users))


def with_abstentions(population: Population, experts: list[int]) -> Population:
    """A copy in which some experts never voted."""
    recipe = population.recipe

    def abstaining(lane: Lane) -> Lane:
        record, window = _lanes.table(recipe, [lane]), lane.window.copy()
        window[:, experts] = 0
        for name in set(FROM_VOTES).intersection(recipe.fields.names or ()):
            record[name][..., experts] = 0
        return Lane(record.tobytes(), window)

    result = _edited(population, abstaining, recipe, population.columns)
    everyone: list[Any] = [User(result.starts), *result.users.values()]
    work = [(user, contrast) for user in everyone for contrast in user.lanes]
    for (user, contrast), lane in zip(work, result.advanced(work, None), strict=True):
        user.lanes[contrast] = lane
    return result


def rearranged(population: Population, columns: Schema, order: list[int]) -> Population:
    """A copy with the experts at these old positions.

    A `NEW` one has no weight, and has abstained so far. On the simplex only differences in the
    pull count, so it gets the others' mean: nothing speaks for it, or against it.
    """
    old = population.recipe
    added = tuple(at for at, was in enumerate(order) if was == NEW or was in old.added)
    recipe = replace(old, experts=columns.count, added=added)

    def arrange(values: np.ndarray, name: str) -> np.ndarray:
        new = values.mean(-1, keepdims=True) if name == "pull" else 0
        experts = np.where(np.equal(order, NEW), new, values[..., order])
        return np.concatenate([experts, values[..., old.experts :]], -1)

    def edit(lane: Lane) -> Lane:
        before, after = _lanes.table(old, [lane]), np.zeros(1, recipe.fields)
        for name in recipe.fields.names or ():
            after[name] = arrange(before[name], name) if name in BY_EXPERT else before[name]
        return Lane(after.tobytes(), arrange(lane.window, "window"))

    return _edited(population, edit, recipe, columns)


def merged(ours: Population, theirs: Population) -> Population:
    """A model with the users of both, each just as they were."""
    theirs = _in_order_of(ours.columns, theirs)
    if ours.recipe.added != theirs.recipe.added:
        raise ValueError("the models began with different experts. Add the same ones to both.")
    if (ours.recipe, ours.tree) != (theirs.recipe, theirs.tree):
        raise ValueError("the models have different options or settings")
    if ours.tree and ours.classes != theirs.classes:
        raise ValueError("the models' trees are over different classes")
    if not _same_starts(ours, theirs):
        raise ValueError(
            "the models start users from different offline weights. Fit both to the same rows."
        )
    if both := [name for name in theirs.users if name in ours.users]:
        raise ValueError(f"both models have user {listing(both)}. Forget them in one of the two.")
    batches = ours.batches.updated(
        {batch: (*users, *ours.batches.get(batch, ())) for batch, users in theirs.batches.items()}
    )
    declared, users = ours.declared | theirs.declared, ours.users.updated(theirs.users)
    return replace(ours, declared=declared, users=users, batches=batches)


def _in_order_of(columns: Schema, population: Population) -> Population:
    own = population.columns
    order = columns.order_in(own.names) if own.names else list(range(own.count))
    if own.count != columns.count:
        raise ValueError(f"the models have {columns.count} and {own.count} experts")
    return population if order == sorted(order) else rearranged(population, columns, order)


def _same_starts(ours: Population, theirs: Population) -> bool:
    if ours.starts.keys() != theirs.starts.keys():
        return False
    pairs = [(lane, theirs.starts[contrast]) for contrast, lane in ours.starts.items()]
    # Two machines may round the same fit differently.
    return all(
        np.array_equal(pair[0].window, pair[1].window)
        and np.ptp(_lanes.weights(ours.recipe, pair), 0).max() < 1e-4
        for pair in pairs
    )
