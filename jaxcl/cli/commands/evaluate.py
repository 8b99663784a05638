"""`jaxcl evaluate`. The model's adapter does the scoring, and this module feeds it."""

import itertools
from pathlib import Path

from jaxcl._host.notices import warn
from jaxcl.cli import options

PROBABILITIES_PER_CHUNK = 2**22  # This bounds the memory when there are many classes.


def evaluate(
    model: options.Model,
    data: options.Data,
    label: options.Label,
    task: options.Task = None,
    task_name: options.TaskName = None,
    user: options.User = None,
    series: options.Series = None,
    time: options.Time = None,
    time_format: options.TimeFormat = None,
    html: options.Html = None,
    as_json: options.Json = False,
    ignore: options.Ignore = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    no_header: options.NoHeader = False,
    text_model: options.TextModel = None,
) -> None:
    """Score a model on a labelled table, and learn nothing.

    The error is set beside the one that the model expected. A model of quantiles is backtested:
    each row is scored just before a copy of the model learns it.

    Example: jaxcl evaluate model.jaxcl test.csv --label kind --html scores.html
    """
    from jaxcl.cli import feeding, findings, models
    from jaxcl.tables import inputs, readers, roles
    from jaxcl.tables.series import History

    uses = options.at_most_one(task=task, task_name=task_name, user=user, series=series)
    uses += options.given(time=time, time_format=time_format)
    options.at_most_one(html=html, json=as_json)
    findings.check_replaceable(html)
    adapter = models.open_model(model, "evaluate", *uses, text_model=text_model)

    source = readers.Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    with readers.read(source, [label]) as table, feeding.about_table(table) as caught:
        inputs.check_label_is_a_name(table, label)
        label_at, classes = table.find(label), adapter.classes
        was_learned = feeding.was_learned(adapter, table, label_at)
        if "--quantiles" in adapter.uses:
            from jaxcl.cli.backtest import backtest  # It loads the learner.

            names = label, series, time
            history = History(table, adapter.model, names, time_format, extra_allowed=True)
            [chunk] = table.chunks()
            with feeding.about_chunk(caught, chunk, history):
                found = backtest(adapter.model, was_learned, **history.arguments(chunk))
            history.tell()
        else:
            most_rows = PROBABILITIES_PER_CHUNK // max(len(classes), 1)
            table.chunk_rows = min(table.chunk_rows, most_rows)
            asked = feeding.questions(adapter, table, [label_at], task or user, task_name, caught)
            batches = ((X, roles.ids(chunk, label_at, classes), whose) for chunk, X, whose in asked)
            if not (first := next(batches, None)):
                raise readers.TableError(f"{table.name} has no rows")
            found = adapter.evaluate(itertools.chain([first], batches))
            if was_learned:
                warn(f"the model has learned {table.name}, so new rows will likely fare worse")

    found.facts.update(kind=adapter.kind, warnings=[str(each.message) for each in caught])
    if html:  # Whoever reads a page may not have seen the terminal.
        found.lines.extend(f"Warning: {each.message}" for each in caught)
    findings.show(found, f"{model.name} on {Path(table.name).name}", html, as_json)
