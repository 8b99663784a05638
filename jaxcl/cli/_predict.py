"""`jaxcl predict`. Nothing is written until the whole table has been read."""

import csv
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxcl.cli import _inputs, _models, tables
from jaxcl.cli._inputs import Inputs, blaming, known, known_classes
from jaxcl.cli._models import CLASSIFIER, ENSEMBLE
from jaxcl.cli._terminal import printable, say
from jaxcl.cli.tables import Source, Table

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _is_formula(cell: Any) -> bool:
    if not isinstance(cell, str) or not cell.startswith(FORMULA_STARTS):
        return False
    return not cell[1:].replace(".", "", 1).isdecimal() or cell[0] not in "+-"


def _rows(
    model: Any,
    table: Table,
    column: str | None,
    task_name: str | None,
    keep: list[str],
    probabilities: bool,
) -> Iterator[Iterable[Any]]:
    """The header, then a row for each of the table's."""
    is_classifier, classes = _models.kind_of(model) in CLASSIFIER, known_classes(model)
    known_ids = model.tasks_ if is_classifier else model.users_[:2]
    ids_at, kept = None if column is None else table.find(column), table.find_all(keep)
    inputs = Inputs(table, model, (ids_at, *kept), extra_allowed=True)
    header = [
        *(table.columns[each] for each in kept),
        "prediction",
        *(f"p({each})" for each in classes if probabilities),
    ]
    if len(set(header)) < len(header):
        raise ValueError(
            f"--keep would give the output two columns of one name: {', '.join(header)}"
        )
    yield header

    for chunk in table.chunks():
        X = inputs.features(chunk) if is_classifier else inputs.votes(chunk, classes)
        whose = _inputs.owners(chunk, ids_at, task_name, known_ids)
        with blaming(table):
            if probabilities:
                shares = model.predict_proba(X, whose)
                answers = [model.classes_[shares.argmax(1)], *shares.T.round(6)]
            else:
                answers = [model.predict(X, whose)]
        yield from zip(*map(chunk.text, kept), *(each.tolist() for each in answers), strict=True)


def predict(
    path: Path,
    source: Source,
    task: str | None,
    task_name: str | None,
    user: str | None,
    keep: list[str],
    probabilities: bool,
    spreadsheet: bool,
) -> None:
    """`jaxcl predict`."""
    kinds, use = CLASSIFIER + ENSEMBLE, "predict"
    if user is not None:
        kinds, use = ENSEMBLE, "--user"
    elif task is not None or task_name is not None:
        kinds, use = CLASSIFIER, "a task"
    model = _models.load_as(path, kinds, use, read_only=True)
    if not known_classes(model):
        raise ValueError(f"{path} has learned nothing")

    formula, on_terminal = None, sys.stdout.isatty()
    with (
        tables.read(source, known(model, "feature_names_in_")) as table,
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as output,
    ):
        writer = csv.writer(output, lineterminator="\n")
        for row in _rows(model, table, task or user, task_name, keep, probabilities):
            formula = formula or next(filter(_is_formula, row), None)
            if spreadsheet:
                row = [f"'{cell}" if _is_formula(cell) else cell for cell in row]
            writer.writerow([printable(cell) if on_terminal and cell else cell for cell in row])
        output.seek(0)
        sys.stdout.buffer.writelines(line.encode() for line in output)
        sys.stdout.flush()
    if formula and not spreadsheet:
        say(
            f"warning: a spreadsheet would take {formula!r} for a formula. "
            "--spreadsheet escapes it."
        )
