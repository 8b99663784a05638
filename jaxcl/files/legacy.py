"""Read files of formats 1 to 3, which docs/file-format.md describes.

Each function here returns today's containers. They are then checked as any other file's are.
"""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from jaxcl._core.checks import require, whole
from jaxcl._core.codes import positions
from jaxcl.ensemble import Settings, records
from jaxcl.estimators import ensemble_state, online_state
from jaxcl.estimators.continual_options import ContinualOptions
from jaxcl.estimators.continual_state import ContinualState
from jaxcl.estimators.learned import BatchLog, Learned
from jaxcl.estimators.options import checked_options
from jaxcl.estimators.predictor import Fitted, request_of
from jaxcl.features.encoding import Encoding
from jaxcl.features.fill_codes import EXTREMES, ColumnSums
from jaxcl.files.disk_format import Contents
from jaxcl.files.legacy_simplex import simplex_state
from jaxcl.files.walker import Tensors, container_named, take_tensor
from jaxcl.online.error_log import ErrorLog
from jaxcl.online.packed import StoredStream
from jaxcl.selection.choice import Extent, Selection
from jaxcl.stats.kernel import NO_ROWS, NO_STORE, KernelStats
from jaxcl.stats.sample import CellRows, Sample
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import Part, Store, key_of
from jaxcl.tables.schema import Schema, TextColumns

Json = dict[str, Any]

# Containers that have another name today.
RENAMED = {
    "ensemble.Standing": "ensemble.CommitteeState",
    "ensemble.Average": "ensemble.AveragedState",
    "ensemble.Gradients": "ensemble.LogisticState",
    "ensemble.Coefficients": "ensemble.RegressionState",
    "oscl.Layout": "oscl.ContrastScheme",
    "online.Columns": "online.ColumnModels",
    "online.Members": "online.StreamMembers",
    "online.Mixture": "online.MixtureWeights",
    "online.Watch": "online.DriftWatch",
    "online.Late": "online.LateLabels",
}
# An ensemble that recorded no settings was learned with these, whatever the defaults become.
FIRST_SETTINGS = Settings(
    (0.5, 0.3), (0.5, 0.0), 0.01, (0.04, 0.01), slope=4.0, trust=0.3, memory=0.998, sharpness=8.0
)


def read(contents: Contents) -> Any:
    """Return the container in an old file, or its estimator's options and what that had learned."""
    description, tensors = contents.description, dict(contents.tensors)
    if "value" in description:
        return _tree(description["value"], tensors)
    options = dict(description["options"])
    for name, value in options.items():
        if isinstance(value, dict):
            options[name] = _tree(value, tensors)
        elif name in ("task_weights", "class_weight", "settings") and isinstance(value, list):
            options[name] = dict(value)
    if (state := description["state"]) is None:
        return options, None
    count, names, *later = description["columns"]
    odd_names, text = [*later, None, None][:2]
    text = text and TextColumns(tuple(text[0]), text[1], text[2], text[3], plain=True)
    columns = Schema(count, names and tuple(names), odd_names and tuple(odd_names), text)
    if description["kind"] == "OnlineClassifier":
        return options, _online(state, tensors, columns, options)
    reader = _classifier if description["kind"] == "ContinualClassifier" else _ensemble
    return options, reader(state, tensors, columns, options, contents.version)


def _tree(node: Any, tensors: Tensors) -> Any:
    """Return the containers, tuples and arrays that an old file's JSON describes."""
    if isinstance(node, list):
        return tuple(_tree(each, tensors) for each in node)
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return take_tensor(node, tensors)
    fields = {name: _tree(each, tensors) for name, each in node["fields"].items()}
    if node["container"] == "ist.State":
        return simplex_state(fields)
    if node["container"] in ("ist.Tableau", "ist.Rows", "ist.Queue"):
        return fields
    kind = container_named(RENAMED.get(node["container"]) or node["container"])
    for field in dataclasses.fields(kind):  # A size that was a NumPy integer was saved as a tensor.
        if field.metadata.get("static") and isinstance(fields.get(field.name), np.ndarray):
            fields[field.name] = fields[field.name].item()
    return kind(**fields)


def _split(values: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Cut lists that were saved end to end."""
    fits = lengths.ndim == 1 and (lengths >= 0).all() and lengths.sum() == len(values)
    require(fits, "a list is cut short")
    return np.split(values, lengths.cumsum())[:-1]


def _batches(state: Json, tensors: Tensors, owners: list[Any]) -> BatchLog:
    """Read the batches of format 2 or 3, which give each task or user by its position."""
    owner = dict(enumerate(owners))
    members = _split(tensors["batches.members"], tensors["batches.sizes"])
    taught = (tuple(owner[position] for position in each.tolist()) for each in members)
    return BatchLog(zip(state["batches"], taught, strict=True))


def _encoding(state: Json) -> Encoding:
    own = state.get("encoding", {"indicators": [], "blank": [], "fill": []})
    indicators = tuple(map(tuple, own["indicators"]))
    return Encoding(indicators, frozenset(own["blank"]), dict(own["fill"]))


# ContinualClassifier


def _classifier(
    state: Json, tensors: Tensors, columns: Schema, options: Json, version: int
) -> Learned:
    parts = len(tensors["counts"])
    state = {"rearranged": []} | state  # The first files of format 3 lack it too.
    if version < 3:  # There were no kept rows, no kernel rule and no spreads.
        state = state | {"grouped": [], "keep_rows": 0, "kernel": None}
        tensors = {**tensors, "shaped": np.zeros(parts, bool), "shapes": np.zeros(0)}
    if version == 1:  # Rows had no weights, and nothing that was chosen was saved.
        state = state | {"selection": None, "rules": {}}
        tensors = {**tensors, "weights": np.ones((parts, 2))}
        batches = BatchLog((batch, tuple(tasks)) for batch, tasks in state["batches"])
    else:
        batches = _batches(state, tensors, state["tasks"])

    (count, seed), kernel = state["projection"], None
    if old := state["kernel"]:
        waiting = _sample(0 if old["map"] else NO_ROWS.most, _under("waiting.", tensors))
        store = _store(old["store"], _under("kernel.", tensors)) if old["store"] else NO_STORE
        feature_map = _tree(old["map"], tensors)
        kernel = KernelStats(old["count"], seed, columns.names, waiting, feature_map, store)
    store = _store(state["store"], tensors)
    kept = _sample(state["keep_rows"], _under("kept.", tensors))
    summary = columns.width, count, seed, _encoding(state), store, kept, kernel
    marked: Any = (frozenset(state[name]) for name in ("declared", "grouped", "rearranged"))
    learned = ContinualState(*summary, columns, state["tasks"], state["classes"], *marked)
    learned = learned.without_stale_limits()

    chosen, fitted = _tree(state["selection"], tensors), None
    selection = chosen and Selection(Extent(*chosen[0]), *chosen[1:])
    rules = {name: _tree(rule, tensors) for name, rule in state["rules"].items()}
    # A wild row once moved the fill of gaps. Rules that were fitted with such a fill must go.
    saved, now = (list(each.encoding.fill.values()) for each in (learned, learned.resolved))
    if (selection or rules) and np.allclose(saved, now):
        with contextlib.suppress(ValueError):  # Once an option is mended, the model chooses again.
            given = checked_options(ContinualOptions(**options), learned)
            fitted = Fitted(request_of(given, learned), given.retune, selection, rules)
    return Learned(learned, batches, fitted)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _keys(numbers: np.ndarray) -> list[int]:
    """Pack rows of (fold, task, class). A group's row may stop after its fold or its task."""
    fold, task, label = np.pad(numbers, ((0, 0), (0, 3 - numbers.shape[1]))).T
    keys = key_of(task, label, fold).tolist()
    require(len(set(keys)) == len(keys), "its parts repeat")
    return keys


def _where_present(values: np.ndarray, present: np.ndarray) -> list[Any]:
    """Return the next of the values for each entry that is present, and None for the others."""
    return [each[0] if len(each) else None for each in _split(values, present)]


def _store(sizes: tuple[int, int, str, int], own: Tensors) -> Store:
    (mean_weights, typical), (lengths, has_full, has_diagonal) = own["weights"].T, own["layouts"].T
    numbers = own["counts"].tolist(), (own["counts"] * mean_weights).tolist(), typical.tolist()
    parts = zip(*numbers, own["means"], _where_present(own["shapes"], own["shaped"]), strict=True)
    scatters = map(
        Scatter,
        _split(own["factors"], lengths),
        _where_present(own["fulls"], has_full),
        _where_present(own["diagonals"], has_diagonal),
    )
    return Store(
        *sizes,
        {key: Part(*part) for key, part in zip(_keys(own["parts"]), parts, strict=True)},
        dict(zip(_keys(own["groups"]), scatters, strict=True)),
        dict(enumerate(own["limits"])),
    )


def _sample(most: int, own: Tensors) -> Sample:
    if not own:
        return Sample(most, {})
    names = "hashes", "X", "fold", "copies", "weights"
    cells = map(CellRows, *(_split(own[name], own["sizes"]) for name in names))
    keys = _keys(np.pad(own["cells"], ((0, 0), (1, 0))))  # A cell's key has the fold 0.
    return Sample(most, dict(zip(keys, cells, strict=True)))


# OnlineClassifier, which only format 3 could hold


def _online(state: Json, tensors: Tensors, columns: Schema, options: Json) -> Learned:
    (rows, mistakes, span), origin = state["record"], tensors["origin"]
    totals, drifts = (tuple(tensors[name].tolist()) for name in ("totals", "drifts"))
    log = ErrorLog(rows, mistakes, bytes(tensors["recent"].tolist()), span, totals, drifts)
    stream: Any = StoredStream(_tree(state["stream"], tensors), log)
    places, opening = tensors.get("places", np.arange(len(origin))), tensors.get("opening")
    layout = columns, _encoding(state), places, origin, opening
    try:  # The stream has the settings too, but rounded, so they would not equal the option.
        settings = online_state.SETTINGS.check("settings", options["settings"] or {})
    except ValueError:
        settings = online_state.SETTINGS.check("settings", stream.state.design.settings)
    scales, own = stream.state.scales, places[: columns.count]
    mean, variance = np.nan_to_num(origin[own] + scales.mean[own]), scales.deviation[own] ** 2
    powers = [mean**0, mean, mean**2 + variance, mean**3 + 3 * mean * variance]
    sums = ColumnSums(rows * np.stack(powers, 1), np.zeros((columns.count, EXTREMES)))
    learned = online_state.OnlineState(*layout, settings, positions(state["classes"]), stream, sums)
    return Learned(learned, BatchLog(dict.fromkeys(state["batches"], (None,))))


# PersonalizedEnsemble


def _ensemble(
    state: Json, tensors: Tensors, columns: Schema, options: Json, version: int
) -> Learned:
    recipe, users = state["recipe"], state["users"]
    margin, prior_share = recipe["single"] or ("auto", 0.0)
    unused_batch = options["gate_batch"] if whole(1).allows(options["gate_batch"]) else 10
    batch, threshold = recipe["gate"] or (unused_batch, None)
    fixed = {name: recipe[name] for name in ("window", "method", "max_pivots")}
    fixed |= {"margin": margin, "prior_share": prior_share, "signed": recipe.get("signed", False)}
    fixed |= {"gate_batch": batch, "gate_threshold": None if threshold is None else int(threshold)}
    fixed |= {"contrasts": "tree" if state["tree"] else "pairs"}
    settings = _ensemble_settings(recipe, options)

    tables, (owners, contrasts, is_soft) = [], tensors["lanes"].T
    require(np.isin(is_soft, (0, 1)).all(), "a window is of no kind")
    for rows, windows in [(is_soft == 0, "hard_windows"), (is_soft == 1, "soft_windows")]:
        record = {name: values[rows] for name, values in _under("record.", tensors).items()}
        record["window"] = tensors[windows]
        if fixed["signed"]:  # Rehearsal begins now, with the slowest member's weights as its prior.
            record |= records.before_rehearsal(record["coefficients"][:, 0, :-1])
        if rows.any():
            tables.append(ensemble_state.LaneTable(owners[rows] + 1, contrasts[rows], record))
    population = ensemble_state.StoredPopulation(
        options=fixed,
        columns=columns,
        settings=settings,
        added=tuple(recipe.get("added", ())),
        classes=state["classes"],
        declared=frozenset(state["declared"]),
        users=users,
        tallies=tensors["tallies"],
        met=tensors["met"],
        tables=tuple(tables),
    )
    if version > 1:
        return Learned(population, _batches(state, tensors, users))
    batches = {name: tuple(users[at] for at in taught) for name, taught in state["batches"]}
    return Learned(population, BatchLog(batches))


def _ensemble_settings(recipe: Json, options: Json) -> Settings:
    """Return an old ensemble's settings, and make its option agree with them."""
    numbers, given = dict(recipe.get("settings", vars(FIRST_SETTINGS))), options.get("settings")
    if recipe.get("signed"):  # It keeps its prior shares, which are no longer the defaults.
        options["settings"] = None if given is None else numbers
    elif not isinstance(given, Settings):  # Numbers that it never used take today's defaults.
        asked = given if isinstance(given, dict) else {}
        numbers = {x: numbers[x] for x in numbers if x in asked or not x.startswith("signed_")}
    return ensemble_state.SETTINGS.check("settings", numbers)
