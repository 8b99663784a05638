"""`jaxcl learn`. The model is saved once, after the whole table has been learned."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxcl.cli import options
from jaxcl.cli.options import Repeated, column, flag

MAP_OF = Option(metavar="MODEL", help="Share this model's kernel features, so the two can merge.")
QUANTILES = Option(metavar="LEVELS", help="Predict these quantiles of a number, as 0.1,0.5,0.9.")


def learn(
    model: options.Model,
    data: options.Data,
    label: options.Label,
    task: options.Task = None,
    task_name: options.TaskName = None,
    groups: Annotated[str | None, column("Ids shared by rows that depend on each other.")] = None,
    weight: Annotated[str | None, column("How much each row counts.")] = None,
    online: Annotated[bool, flag("--online", "The rows are in time order, and may drift.")] = False,
    keep_order: Annotated[
        bool, flag("--keep-order", "For --online: accept sorted labels.")
    ] = False,
    map_of: Annotated[Path | None, MAP_OF] = None,
    quantiles: Annotated[str | None, QUANTILES] = None,
    series: options.Series = None,
    time: options.Time = None,
    time_format: options.TimeFormat = None,
    text: Annotated[Repeated, column("Embed a column of free text. Repeatable.")] = None,
    text_model: options.TextModel = None,
    categorical: Annotated[Repeated, column("Read a column as categories. Repeatable.")] = None,
    ignore: options.Ignore = None,
    again: options.Again = False,
    settings: options.Settings = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    no_header: options.NoHeader = False,
) -> None:
    """Create or update a classifier, or a model of quantiles, from a labelled table.

    Every column that no option names is an input. With --quantiles, each input is a forecast of
    the label. A table that was learned before is skipped.

    Example: jaxcl learn model.jaxcl monday.csv --label kind --task-name monday
    """
    from jaxcl.cli import feeding, models
    from jaxcl.files.updates import locked
    from jaxcl.tables import amounts, inputs, readers, roles, schema
    from jaxcl.tables.series import History

    uses = options.given(online=online, groups=groups, weight=weight, map_of=map_of)
    uses += options.at_most_one(task=task, task_name=task_name)
    uses += options.given(text=text, categorical=categorical, keep_order=keep_order)
    of_series = options.given(series=series, time=time, time_format=time_format)
    if of_series and quantiles is None and not model.exists():
        raise ValueError(f"{of_series[0]} needs --quantiles, since {model} is new")
    uses += options.given(quantiles=quantiles) + of_series
    settings = settings or []
    if text_model is not None:  # A folder must be found again from any working directory.
        name = os.path.abspath(text_model) if os.path.isdir(text_model) else text_model
        settings.append(f"text_model={json.dumps(name)}")

    source = readers.Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    with locked(model), readers.read(source, [label]) as table:
        inputs.check_label_is_a_name(table, label)
        adapter: Any = models.open_to_learn(model, settings + _levels(quantiles), "learn", *uses)
        if "--quantiles" in adapter.uses:
            history = History(table, adapter.model, (label, series, time), time_format)
            before, no_times = adapter.rows(), {"time": None} if again else {}
            recipe = (*history.roles[:2], None)
            feeding.learn_table(
                adapter, history, lambda chunk: history.arguments(chunk) | no_times, recipe, again
            )
            history.tell()
            return models.save_learned(adapter, model, adapter.rows() - before, settings)
        if map_of is not None:
            other = models.open_model(map_of, "--map-of").model
            if not hasattr(other, "feature_map_"):
                raise ValueError(f"{map_of} has not learned with --set rule=kernel")
            adapter.model.set_params(rule="kernel", feature_map=other.feature_map_)
        label_at = table.find(label)
        as_categories = [name for name in categorical or () if table.find(name) != label_at]
        are_classes = len(as_categories) < len(categorical or ())  # The label is named among them.
        for option, names in {"text": text, "categorical": as_categories}.items():
            new = [table.columns[table.find(name)] for name in names or ()]
            if every := [*dict.fromkeys([*schema.listed(getattr(adapter.model, option)), *new])]:
                adapter.model.set_params(**{option: every})

        others = [None if name is None else table.find(name) for name in (task, groups, weight)]
        task_at, groups_at, weight_at = others
        if weight_at is not None and weight_at in (label_at, task_at, groups_at):
            fault = f"column {weight!r} cannot be --weight and have another role"
            raise ValueError(f"{table.name}: {fault}")
        features = adapter.inputs(table, adapter.model, [label_at, *others])

        def arguments(chunk: Any) -> dict[str, Any]:
            y = roles.ids(chunk, label_at, adapter.classes)
            adapter.note_labels(y)
            if not are_classes:
                amounts.check_are_classes(y, adapter.classes, table.columns[label_at])
            found = {
                "X": features.read(chunk),
                "y": y,
                "task": roles.owners(chunk, task_at, task_name, adapter.owners),
                "groups": roles.owners(chunk, groups_at, None, ()),
                "sample_weight": None if weight_at is None else roles.weights(chunk, weight_at),
            }
            return {key: value for key, value in found.items() if value is not None}

        recipe = (label_at, task_at, task_name)  # what the batch ids are made from
        rows = feeding.learn_table(adapter, features, arguments, recipe, again)
        if not keep_order:
            adapter.check_labels()
        models.save_learned(adapter, model, rows, settings)


def _levels(text: str | None) -> list[str]:
    """Return `--quantiles` as the setting that it stands for, if it was given."""
    try:
        return [] if text is None else [f"quantiles={[*map(float, text.split(','))]}"]
    except ValueError:
        raise ValueError(f"--quantiles takes numbers such as 0.1,0.5,0.9, not {text!r}") from None
