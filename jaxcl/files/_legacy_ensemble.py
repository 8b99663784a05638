"""Read a `PersonalizedEnsemble` from a file of formats 1 to 3."""

from typing import Any

from jaxcl.ensemble import Settings
from jaxcl.estimators.ensemble_state import SETTINGS, LaneTable, StoredPopulation, lane_kind
from jaxcl.estimators.learned import BatchLog, Learned
from jaxcl.files import legacy
from jaxcl.tables.schema import Schema

# A model that recorded no settings was learned with these, whatever the defaults become.
FIRST_SETTINGS = Settings(
    (0.5, 0.3), (0.5, 0.0), 0.01, (0.04, 0.01), slope=4.0, trust=0.3, memory=0.998, sharpness=8.0
)


def read(
    state: dict[str, Any], tensors: Any, columns: Schema, options: dict[str, Any], version: int
) -> Learned:
    """Return what the model had learned, in the form in which it is saved today."""
    recipe, users = state["recipe"], state["users"]
    margin, prior_share = recipe["single"] or ("auto", 0.0)
    batch, threshold = recipe["gate"] or (options["gate_batch"], None)
    fixed = {name: recipe[name] for name in ("window", "method", "max_pivots")}
    fixed |= {"margin": margin, "prior_share": prior_share, "signed": recipe.get("signed", False)}
    fixed |= {"gate_batch": batch, "gate_threshold": None if threshold is None else int(threshold)}
    fixed |= {"contrasts": "tree" if state["tree"] else "pairs"}
    settings = SETTINGS.check("settings", recipe.get("settings", FIRST_SETTINGS))
    kind = lane_kind(fixed, settings, columns.count)
    blank = kind.blank(tuple(recipe.get("added", ())))

    tables, (owners, contrasts, is_soft) = [], tensors["lanes"].T
    for rows, windows in [(is_soft == 0, "hard_windows"), (is_soft == 1, "soft_windows")]:
        record = {x: tensors[f"record.{x}"][rows] for x in kind.shapes if x != "window"}
        if rows.any():
            record["window"] = tensors[windows]
            tables.append(LaneTable(owners[rows] + 1, contrasts[rows], record))
    population = StoredPopulation(
        *(fixed, columns, settings, state["classes"], frozenset(state["declared"]), users),
        *(tensors["tallies"], tensors["met"], tuple(tables), kind.unpack([blank])),
    )
    if version > 1:
        return Learned(population, legacy.batches(state, tensors, users))
    batches = {name: tuple(users[at] for at in taught) for name, taught in state["batches"]}
    return Learned(population, BatchLog(batches))
