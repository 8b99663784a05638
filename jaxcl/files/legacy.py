"""Read files of formats 1 to 3, as docs/file-format.md describes them."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcl.estimators.learned import BatchLog
from jaxcl.features.encoding import Encoding
from jaxcl.files import walker
from jaxcl.files.disk_format import Contents
from jaxcl.tables.schema import Schema, TextColumns

Tensors = Mapping[str, np.ndarray]

# For each estimator, the module whose `read(state, tensors, columns, options, version)` returns its
# `Learned`.
READERS = {
    "ContinualClassifier": "_legacy_continual",
    "OnlineClassifier": "_legacy_online",
    "PersonalizedEnsemble": "_legacy_ensemble",
}
# Containers that have another name today. Their fields are the same.
RENAMED: dict[str, str] = {
    "ist.Tableau": "ist.SimplexTableau",
    "ist.Rows": "ist.HingeRows",
    "ist.Queue": "ist.GateQueue",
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


def read(contents: Contents) -> Any:
    """Return the container in an old file, or its estimator's options and what that had learned."""
    description, tensors, version = contents.description, contents.tensors, contents.version
    if "value" in description:
        return tree(description["value"], tensors)
    options = dict(description["options"])
    for name, value in options.items():
        if isinstance(value, dict):
            options[name] = tree(value, tensors)
        elif name in ("task_weights", "class_weight", "settings") and isinstance(value, list):
            options[name] = dict(value)
    if (state := description["state"]) is None:
        return options, None
    reader = importlib.import_module(f"jaxcl.files.{READERS[description['kind']]}")
    return options, reader.read(state, tensors, _columns(description), options, version)


def tree(node: Any, tensors: Tensors) -> Any:
    """Return the containers, tuples and arrays that an old file's JSON describes."""
    if isinstance(node, list):
        return tuple(tree(each, tensors) for each in node)
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return walker.tensor_of(node, tensors)
    fields = {name: tree(each, tensors) for name, each in node["fields"].items()}
    if node["container"] == "ist.Tableau":  # The first tableaus had no costs and no scale.
        scale, unscaled = fields.pop("zoom", None), np.ones_like(fields["norms"][..., 0])
        fields = {"costs": None, "scale": unscaled if scale is None else scale, **fields}
    elif node["container"] == "ist.State":
        fields.pop("rested", None)
    return walker.container_named(RENAMED.get(node["container"], node["container"]))(**fields)


def batches(state: dict[str, Any], tensors: Tensors, owners: list[Any]) -> BatchLog:
    """Return the batches of format 2 or 3, which give each task or user by its position."""
    members = np.split(tensors["batches.members"], tensors["batches.sizes"].cumsum())[:-1]
    taught = (tuple(owners[position] for position in each.tolist()) for each in members)
    return BatchLog(zip(state["batches"], taught, strict=True))


def encoding(state: dict[str, Any]) -> Encoding:
    """Return a state's categories and gaps, which only format 3 could hold."""
    own = state.get("encoding", {"indicators": [], "blank": [], "fill": []})
    return Encoding(
        tuple(map(tuple, own["indicators"])), frozenset(own["blank"]), dict(own["fill"])
    )


def _columns(description: dict[str, Any]) -> Schema:
    count, names, odd_names, text = [*description["columns"], None, None][:4]
    text = text and TextColumns(tuple(text[0]), *text[1:])
    return Schema(count, names and tuple(names), odd_names and tuple(odd_names), text)
