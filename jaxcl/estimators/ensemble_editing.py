"""Edit every lane of an ensemble, when its experts are retrained, added or put in another order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.checks import require
from jaxcl.ensemble import records
from jaxcl.ensemble.lanes import Lane
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.ensemble_state import Contrast, Population, User, check_classes, lane_kind
from jaxcl.tables.schema import Schema

SAME_WEIGHTS = 1e-4  # Two machines may round the same fit differently.


def with_abstentions(population: Population, experts: list[int]) -> Population:
    """Return a copy in which the experts at these positions never voted."""
    kind = population.kind

    def edit(lane: Lane) -> Lane:
        return kind.pack(records.with_abstentions(kind.unpack([lane]), experts))[0]

    result = _edited(population, edit)
    everyone: list[Any] = [User(result.starts), *result.members.values()]
    work = [(user, contrast) for user in everyone for contrast in user.lanes]
    for (user, contrast), lane in zip(work, result.advanced(work, None), strict=True):
        user.lanes[contrast] = lane  # Nothing else holds these dicts yet.
    return result


def rearranged(population: Population, columns: Schema, order: list[int]) -> Population:
    """Return a copy with these experts. `order` gives each one's old position, or `records.NEW`."""
    kind = lane_kind(population.options, population.settings, columns.count)
    check_classes(kind, len(population.classes), population.options["contrasts"])

    def edit(lane: Lane) -> Lane:
        return kind.pack(records.rearranged(population.kind.unpack([lane]), order))[0]

    edited = _edited(population, edit)
    return replace(edited, columns=columns, kind=kind, blank=edit(population.blank))


def aligned(ours: Population, theirs: Population) -> tuple[Population, Population]:
    """Give `ours` the classes of both, and `theirs` our order of experts. Refuse any mismatch."""
    experts, names = theirs.columns.count, theirs.columns.names
    order = ours.columns.order_in(names) if names else list(range(experts))
    if experts != ours.columns.count:
        raise ValueError(f"the models have {ours.columns.count} and {experts} experts")
    if order != sorted(order):
        theirs = rearranged(theirs, ours.columns, order)
    require(ours.settings == theirs.settings, "the models have different options or settings")
    if ours.options["contrasts"] == "tree" and ours.classes != theirs.classes:
        raise ValueError("the models' trees are over different classes")
    if np.ptp(ours.kind.weights([ours.blank, theirs.blank]), 0).max() > SAME_WEIGHTS:
        raise ValueError("the models began with different experts. Add the same ones to both.")
    if not _start_alike(ours, theirs):
        raise ValueError(
            "the models start users from different offline weights. Fit both to the same rows."
        )
    classes = {*ours.classes, *theirs.classes}
    return ours.with_classes(classes, ours.declared | theirs.declared), theirs


def _start_alike(ours: Population, theirs: Population) -> bool:
    window = slice(ours.kind.record_bytes, None)
    return ours.starts.keys() == theirs.starts.keys() and all(
        lane[window] == theirs.starts[contrast][window]
        and np.ptp(ours.kind.weights([lane, theirs.starts[contrast]]), 0).max() < SAME_WEIGHTS
        for contrast, lane in ours.starts.items()
    )


def _edited(population: Population, edit: Callable[[Lane], Lane]) -> Population:
    """Return a copy in which the users' lanes and the offline model's have been edited."""

    def each(lanes: Mapping[Contrast, Lane]) -> dict[Contrast, Lane]:
        return {contrast: edit(lane) for contrast, lane in lanes.items()}

    users = {name: replace(x, lanes=each(x.lanes)) for name, x in population.members.items()}
    return replace(population, starts=each(population.starts), members=ById(users))
