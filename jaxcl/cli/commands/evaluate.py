"""`jaxcl evaluate`. The model's adapter does the scoring, and this module feeds it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
    html: options.Html = None,
    as_json: options.Json = False,
    ignore: options.Ignore = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    no_header: options.NoHeader = False,
    text_model: options.TextModel = None,
) -> None:
    """Score a model on a labelled table, and learn nothing.

    The error is set beside the one that the model expected.

    Example: jaxcl evaluate model.jaxcl test.csv --label kind --html scores.html
    """
    from jaxcl.cli import asking, findings, learning, messages, models, page
    from jaxcl.tables.inputs import check_label_is_a_name
    from jaxcl.tables.readers import Source, TableError, read
    from jaxcl.tables.roles import ids

    uses = options.at_most_one(task=task, task_name=task_name, user=user)
    options.at_most_one(html=html, json=as_json)
    page.check_replaceable(html)
    adapter = models.open_to_predict(model, text_model, "evaluate", *uses)

    source = Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    with read(source, [label]) as table:
        check_label_is_a_name(table, label)
        label_at = table.find(label)
        owner_at = table.find(owner) if (owner := task or user) else None
        inputs = adapter.inputs(table, adapter.model, [label_at, owner_at], extra_allowed=True)
        classes = adapter.classes
        table.chunk_rows = min(table.chunk_rows, PROBABILITIES_PER_CHUNK // max(len(classes), 1))

        def batches() -> Iterator[Any]:
            chunk = None
            for chunk, X, whose in asking.questions(adapter, inputs, owner_at, task_name):
                yield X, ids(chunk, label_at, classes), whose
            if chunk is None:
                raise TableError(f"{table.name} has no rows")

        with messages.about_table(table) as caught:
            found = adapter.evaluate(batches())
            if learning.was_learned(adapter, inputs, label_at):
                warn(f"the model has learned {table.name}, so new rows will likely fare worse")

    found.facts.update(kind=adapter.kind, warnings=[str(each.message) for each in caught])
    if html:  # Whoever reads a page may not have seen the terminal.
        found.lines.extend(f"Warning: {each.message}" for each in caught)
        page.write_page(html, f"{model.name} on {Path(table.name).name}", found)
    else:
        findings.print_findings(found, as_json)
