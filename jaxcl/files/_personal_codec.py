"""An ensemble's state as JSON and tensors, and back."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxcl._host.ids import ordered
from jaxcl.estimators import _ensemble_lanes as _lanes
from jaxcl.estimators._batches import batch_tensors, decode_batches, encode_batches
from jaxcl.estimators._ensemble_contrasts import Contrasts
from jaxcl.estimators._ensemble_lanes import Lane
from jaxcl.estimators._ensemble_ledger import Ledger
from jaxcl.estimators._ensemble_recipe import Recipe
from jaxcl.estimators.ensemble_state import Population, User
from jaxcl.tables.schema import Schema

OFFLINE = -1  # the owner of the lanes that users start from


def encode(population: Population, model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Users, classes and contrasts are numbered by their positions."""
    recipe, users, classes = population.recipe, population.users, population.classes
    contrast_number = {contrast: number for number, contrast in enumerate(population.contrasts.all)}
    owned = [(OFFLINE, population.starts), *enumerate(user.lanes for user in users.values())]
    lanes = [lane for _, each in owned for lane in each.values()]
    owners = [
        (owner, contrast_number[contrast], lane.window.dtype != np.int8)
        for owner, each in owned
        for contrast, lane in each.items()
    ]
    records = _lanes.table(recipe, lanes)

    def windows(dtype: type) -> np.ndarray:
        chosen = [lane.window for lane in lanes if lane.window.dtype == dtype]
        return np.array(chosen, dtype).reshape(-1, recipe.window, recipe.experts)

    state = {
        "recipe": dataclasses.asdict(recipe),
        "tree": population.tree,
        "classes": classes,
        "declared": ordered(population.declared),
        "users": list(users),
        "batches": list(population.batches),
    }
    return state, {
        **encode_batches(population.batches, list(users)),
        "tallies": np.array([user[2:5] for user in users.values()], np.int64).reshape(-1, 3),
        "met": np.array(
            [[label in user.met for label in classes] for user in users.values()], bool
        ).reshape(-1, len(classes)),
        "lanes": np.array(owners, np.int64).reshape(-1, 3),
        "hard_windows": windows(np.int8),
        "soft_windows": windows(np.float32),
        **{f"record.{name}": records[name] for name in recipe.fields.names or ()},
    }


def from_version_1(
    state: dict[str, Any], tensors: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its state listed each batch's users."""
    batches = dict(state["batches"])
    return state | {"batches": list(batches)}, tensors | batch_tensors(list(batches.values()))


def decode(
    state: dict[str, Any], tensors: dict[str, np.ndarray], columns: Schema, options: dict[str, Any]
) -> Population:
    """Every window is copied out, so that forgetting or replacing it frees its memory."""
    recipe = Recipe.from_fields(state["recipe"])
    names, classes = state["users"], state["classes"]
    contrasts = Contrasts(classes, state["tree"]).all
    records = np.zeros(len(tensors["lanes"]), recipe.fields)
    for name in recipe.fields.names or ():
        records[name] = tensors[f"record.{name}"]

    windows = iter(tensors["hard_windows"]), iter(tensors["soft_windows"])
    lanes: list[dict[Any, Lane]] = [{} for _ in range(len(names) + 1)]
    for record, (owner, contrast, soft) in zip(records, tensors["lanes"].tolist(), strict=True):
        lanes[owner][contrasts[contrast]] = Lane(record.tobytes(), next(windows[soft]).copy())
    users = {
        name: User(
            own, frozenset(itertools.compress(classes, met)), rows, wrong, offline_wrong, name
        )
        for name, own, met, (rows, wrong, offline_wrong) in zip(
            names, lanes[:OFFLINE], tensors["met"], tensors["tallies"].tolist(), strict=True
        )
    }
    batches = decode_batches(state["batches"], tensors, names)
    fields = recipe, state["tree"], columns, frozenset(state["declared"]), lanes[OFFLINE]
    return Population(*fields, Ledger(users), Ledger(batches))
