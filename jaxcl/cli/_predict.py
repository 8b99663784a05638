"""`jaxcl predict`. Nothing is written until the whole table has been read."""

import csv
import io
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcl._host.ids import listing, ordered
from jaxcl.cli import _inputs, _models
from jaxcl.cli._features import Features
from jaxcl.cli._inputs import Inputs, blaming, known, known_classes
from jaxcl.cli._models import CLASSIFIER, ENSEMBLE, ONLINE
from jaxcl.cli._terminal import printable, say
from jaxcl.tables import readers as tables
from jaxcl.tables.readers import Source, Table

MOST_IDS_COMPARED = 100_000  # for warnings, so that memory does not grow with the rows
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Extras(NamedTuple):
    """What to add to each prediction."""

    probabilities: bool
    coverage: float | None  # of a set
    false_alarms: float | None  # of novelty

    def names(self, classes: list[Any]) -> list[str]:
        """Of the answers' columns."""
        return [
            "prediction",
            *(f"p({each})" for each in classes if self.probabilities),
            *["set"] * (self.coverage is not None),
            *["novelty", "novel"] * (self.false_alarms is not None),
        ]

    def answers(self, model: Any, X: Any, *whose: Any) -> list[list[Any]]:
        """Those columns. A set is a JSON list, since a label may hold any separator."""
        X = model.read(X) if _models.kind_of(model) in CLASSIFIER else X
        if self.probabilities:
            shares = model.predict_proba(X, *whose)
            columns = [model.classes_[shares.argmax(1)], *shares.T.round(6)]
        else:
            columns = [model.predict(X, *whose)]
        if self.coverage is not None:
            sets = (
                model.classes_[row].tolist() for row in model.predict_set(X, self.coverage, *whose)
            )
            columns.append(
                np.array([json.dumps(each, ensure_ascii=False) for each in sets], object)
            )
        if self.false_alarms is not None:
            novelty = model.novelty(X)
            columns += [novelty.round(4), novelty > model.usual_novelty(self.false_alarms)]
        return [column.tolist() for column in columns]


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
    extras: Extras,
) -> Iterator[Iterable[Any]]:
    """The header, then a row for each of the table's."""
    is_classifier, classes = _models.kind_of(model) not in ENSEMBLE, known_classes(model)
    owners = known(model, "tasks_" if is_classifier else "users_")
    ids_at, kept = None if column is None else table.find(column), table.find_all(keep)
    inputs = (Features if is_classifier else Inputs)(
        table, model, (ids_at, *kept), extra_allowed=True
    )
    header = [
        *(table.columns[each] for each in kept),
        *extras.names(classes),
    ]
    if len(set(header)) < len(header):
        raise ValueError(
            f"--keep would give the output two columns of one name: {', '.join(header)}"
        )
    yield header

    voted: set[Any] = set()
    named: set[Any] = set()
    for chunk in table.chunks():
        X = inputs.read(chunk) if isinstance(inputs, Features) else inputs.votes(chunk, classes)
        whose = _inputs.owners(chunk, ids_at, task_name, owners[:2])
        if not is_classifier and len(voted) < MOST_IDS_COMPARED:
            voted.update(np.ravel(X))
        if len(named) < MOST_IDS_COMPARED:
            named.update([whose] if ids_at is None else whose)
        with blaming(table):
            answers = extras.answers(model, X, *[] if whose is None else [whose])
        yield from zip(*map(chunk.text, kept), *answers, strict=True)

    if strays := ordered(voted - {None, *classes}):
        say(f"warning: votes that name no class of the model are abstentions: {listing(strays)}")
        _inputs.warn_of_lookalikes("classes", classes, [*classes, *strays])
    if strangers := ordered(named.difference([None], owners)):
        kind = "tasks" if is_classifier else "users"
        _inputs.warn_of_lookalikes(kind, owners, [*owners, *strangers])


def _line(cells: Iterable[Any]) -> str:
    """A row of CSV. The writer quotes only the line breaks that it would itself write."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(cells)
    return text.getvalue()[:-2] + "\n"


def predict(
    path: Path,
    source: Source,
    task: str | None,
    task_name: str | None,
    user: str | None,
    keep: list[str],
    extras: Extras,
    spreadsheet: bool,
    text_model: str | None,
) -> None:
    """`jaxcl predict`."""
    kinds, use = CLASSIFIER + ONLINE + ENSEMBLE, "predict"
    if user is not None:
        kinds, use = ENSEMBLE, "--user"
    elif task is not None or task_name is not None:
        kinds, use = CLASSIFIER, "a task"
    if extras.coverage is not None or extras.false_alarms is not None:
        if user is not None:
            raise ValueError("--sets and --novel are for a classifier, and --user for an ensemble")
        kinds, use = CLASSIFIER, "--novel" if extras.coverage is None else "--sets"
    model = _models.load_as(path, kinds, use, read_only=True, text_model=text_model)
    if not known_classes(model):
        raise ValueError(f"{path} has learned nothing")

    formula, on_terminal = None, sys.stdout.isatty()
    with (
        tables.read(source, known(model, "feature_names_in_")) as table,
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as output,
        _inputs.each_warning_once(),
    ):
        for row in _rows(model, table, task or user, task_name, keep, extras):
            formula = formula or next(filter(_is_formula, row), None)
            if spreadsheet:
                row = [f"'{cell}" if _is_formula(cell) else cell for cell in row]
            output.write(_line(printable(x) if on_terminal and x else x for x in row))
        output.seek(0)
        sys.stdout.buffer.writelines(line.encode() for line in output)
        sys.stdout.flush()
    if formula and not spreadsheet:
        say(
            f"warning: a spreadsheet would take {formula!r} for a formula. "
            "--spreadsheet escapes it."
        )
