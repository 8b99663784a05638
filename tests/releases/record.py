"""Record a release's names, predictions and files in tests/data, by running the release's own code.

From the top of the repository, with RELEASE as its commit:

    mkdir -p build/release && git archive RELEASE jaxcl | tar -x -C build/release
    PYTHONPATH=build/release:. python -P -m tests.releases.record RELEASE

A record that exists is never written again.
"""

import dataclasses
import enum
import json
import pkgutil
import re
import sys
from pathlib import Path

import numpy as np
import typer

import jaxcl
from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble, ensemble
from jaxcl.cli._app import app
from tests.answers import answers, plain
from tests.releases import programs
from tests.releases.programs import GATED, KERNEL, QUERIES, SMALL_STREAM
from tests.test_interface import inputs_of, parameters_of

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
# Users get these classes from functions and never call them, so only their named fields are public.
RESULTS = {
    *("Cells", "Rule", "Problem", "Fit", "Classifier", "Weighting", "Run", "State"),
    *("UserResults", "Accuracies", "OnlineErrors", "Dataset", "Learner"),
}


def write(path, record):
    """Write a line of JSON for each entry, with floats to eight digits."""

    def rounded(value):
        return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.8g}"))

    lines = [f"{json.dumps(key)}: {json.dumps(rounded(plain(record[key])))}" for key in record]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def table_rows(heading):
    """The cells of each row in the table of docs/interface.md that has this first heading."""
    table = (ROOT / "docs" / "interface.md").read_text().split(f"| {heading} |")[1].split("\n\n")[0]
    return [line.split("|")[1:-1] for line in table.splitlines()[2:]]


def quoted(text):
    return re.findall("`([^`]+)`", re.sub(r"\(.*?\)", "", text))


def documented_names():
    """Each public name, with the attributes that docs/interface.md promises for it."""
    names, module = {}, None
    for first, listed in table_rows("Module"):
        module = quoted(first)[0] if first.strip() else module
        for clause in listed.split(";"):
            owners, _, attributes = clause.partition(" with ")
            names |= {f"{module}:{name}": [] for name in quoted(owners)}
            names[f"{module}:{quoted(owners)[-1]}"] = quoted(attributes)
    common, *estimators = table_rows("Estimator")
    for estimator, *members in estimators:
        names[f"jaxcl:{quoted(estimator)[0]}"] = quoted(" ".join(common[1:] + members))
    return names


def record_interface(path):
    signatures, attributes, statuses = {}, {}, {}
    for name, members in documented_names().items():
        value = pkgutil.resolve_name(name)
        if isinstance(value, enum.EnumType):
            statuses[name] = {flag.name: flag.value for flag in value}
            members = ["message"]
        elif value.__name__ not in RESULTS:
            signatures[name] = parameters_of(value)
        if isinstance(value, type):
            is_made_by_users = name in signatures and dataclasses.is_dataclass(value)
            attributes[name] = members + list(signatures[name] if is_made_by_users else [])
        for member in members:
            if name.startswith("jaxcl:") and callable(getattr(value, member)):
                signatures[f"{name}.{member}"] = parameters_of(getattr(value, member))
    commands = typer.main.get_command(app).commands
    record = {
        "signatures": signatures,
        "attributes": attributes,
        "statuses": statuses,
        "commands": {name: inputs_of(command) for name, command in commands.items()},
    }
    write(path, record)


def record_predictions(path):
    write(path, {name: run(**given) for name, (run, given) in programs.PREDICTIONS.items()})


def record_containers(folder):
    folder.mkdir()
    containers = programs.saved_containers()
    for name, value in containers.items():
        jaxcl.save(value, folder / f"{name}.jaxcl")
    uses = {name: programs.use_container(name, containers.get) for name in containers}
    write(folder / "expected.json", uses)


def as_lists(X):
    """Rows that JSON can hold, with None for a gap."""
    X = np.asarray(X, object)
    return plain(np.where(X != X, None, X))


def record_estimator(path, model, data, role=None, ids=None, predict=True, **extras):
    """Teach two batches and save. Then record the answers now, after a third, and after forgetting.

    Args:
        path: The file to write. Its record goes beside it.
        model: The estimator, with its options.
        data: Makes rows, labels and, with a `role`, each row's task or user as a number.
        role: `"task"`, `"user"` or None.
        ids: The id of each task or user.
        predict: Whether to predict before saving, so that the file holds fitted rules.
        extras: More arguments for the first batch.
    """

    def batch(rows, seed):
        X, y, *owner = data(rows, seed)
        return {"X": X, "y": y} | ({role: np.array(ids)[owner[0]]} if role else {})

    def teach(rows, **more):
        return model.partial_fit(rows.pop("X"), **rows, **more)

    teach(batch(90, 0), batch_id="first", **extras)
    teach(batch(61, 1), batch_id="second")
    further, queries = batch(20, 2), batch(QUERIES, 5)
    arguments = [as_lists(queries["X"])] + ([ids[0]] if role else [])
    if predict:
        answers(model, *arguments)
    jaxcl.save(model, path)

    further["votes" if role == "user" else "X"] = as_lists(further.pop("X"))
    # JSON's keys are only text, and a feature map has a file of its own.
    unrecorded = ("class_weight", "feature_map")
    record = {
        "options": {
            key: value for key, value in model.get_params().items() if key not in unrecorded
        },
        "batch_ids": ["first", "second"],
        "further_rows": further,
        "arguments": arguments,
        "answers": answers(model, *arguments),
    }
    model.partial_fit(**plain(record["further_rows"]))
    record["after_learning"] = {"answers": answers(model, *arguments)}
    if role:
        record["forgotten"] = ids[1]
        record["after_forgetting"] = {"answers": answers(model.forget(ids[1]), *arguments)}
    write(path.with_suffix(".json"), record)


def record_estimators(folder):
    folder.mkdir()
    days, people = ["monday", "tuesday"], ["ann", "bo", "cy"]
    gaps = {"missing": "impute", "categorical": ["zone"]}
    weights = {"sample_weight": 1.0 + np.arange(90) % 4, "groups": np.arange(90) // 3}
    shared_map = ContinualClassifier(**KERNEL, **gaps).fit(*programs.table(90, 7)).feature_map_

    def continual(name, options, data=programs.blobs, ids=days, **extras):
        model = ContinualClassifier(**options)
        record_estimator(folder / f"{name}.jaxcl", model, data, "task", ids, **extras)

    def online(name, options, data):
        model = OnlineClassifier(settings=SMALL_STREAM, **options)
        record_estimator(folder / f"{name}.jaxcl", model, data)

    def personal(name, model, soft):
        def data(rows, seed):
            return programs.ballots(rows, seed, soft)

        record_estimator(folder / f"{name}.jaxcl", model, data, "user", people)

    continual("fitted-rules", {}, ids=[7, 3], classes=[9])
    continual("no-rules-yet", {"covariance": "task"}, predict=False)
    continual("kept-settings", {"rule": "ridge", "random_features": 8, "retune": 0.5})
    continual("weights", {"task_weights": {"monday": 2.0}, "class_weight": {1: 0.5}}, **weights)
    continual("low-rank", {"rule": "mixture", "covariance": "low_rank", "rank": 2, "folds": 3})
    continual("diagonal", {"rule": "transfer", "covariance": "diagonal"})
    continual("oscl", {"rule": "oscl"})
    continual("table-and-kept-rows", gaps | {"keep_rows": 20}, programs.table, **weights)
    continual("kernel-waiting", KERNEL | gaps, programs.table)
    continual("kernel-with-a-map", KERNEL | gaps | {"feature_map": shared_map}, programs.table)
    online("stream-of-a-table", gaps | {"delay": 3}, programs.table)

    soft = {"vote_classes": [0, 1, 2]}
    offline = programs.ballots(60, 7, soft=True)[:2]
    personal("committee", PersonalizedEnsemble().fit(*programs.ballots(60, 7)[:2]), soft=False)
    personal("signed-tree", PersonalizedEnsemble(signed=True, contrasts="tree", **soft), soft=True)
    personal("gated", PersonalizedEnsemble(**GATED, **soft).fit(*offline), soft=True)
    grown = PersonalizedEnsemble(settings={"trust": 1.0}, **soft).fit(offline[0][:, :4], offline[1])
    personal("added-expert", grown.add_experts(4), soft=True)


def record_young_estimators(folder):
    """Models that have learned nothing, or too little to have left their first stage."""
    folder.mkdir()
    X, y = programs.stream(2, 0)
    votes = np.empty((0, programs.EXPERTS))
    models = {
        "continual": ContinualClassifier("discriminant", task_weights={7: 2.0}, keep_rows=5),
        "online": OnlineClassifier(settings={"memory": 0.99}, sparse=True),
        "online-two-rows": OnlineClassifier(settings=SMALL_STREAM).partial_fit(X, y, [0, 1, 2]),
        "ensemble": PersonalizedEnsemble(settings=ensemble.Settings(trust=1.0)),
        "ensemble-classes-only": PersonalizedEnsemble().partial_fit(votes, [], [0, 1, 2]),
    }
    for name, model in models.items():
        jaxcl.save(model, folder / f"{name}.jaxcl")
    write(folder / "expected.json", {name: programs.grow_up(models[name]) for name in models})


if __name__ == "__main__":
    release = sys.argv[1]
    if Path(jaxcl.__file__).parents[1] == ROOT:
        sys.exit("This is today's jaxcl. Put the release's first on PYTHONPATH.")
    for record, path in [
        (record_interface, DATA / f"interface-{release}.json"),
        (record_predictions, DATA / f"predictions-{release}.json"),
        (record_estimators, DATA / f"estimators-{release}"),
        (record_young_estimators, DATA / f"young-estimators-{release}"),
        (record_containers, DATA / f"containers-{release}"),
    ]:
        if not path.exists():
            record(path)
