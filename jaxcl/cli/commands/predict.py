"""`jaxcl predict`. Nothing is written until the whole table has been read."""

import csv
import json
import re
import sys
import tempfile
from types import SimpleNamespace
from typing import Annotated, Any

from typer import Option

from jaxcl._host.terminal import printable
from jaxcl.cli import options
from jaxcl.cli.options import Repeated, column, flag

SETS = Option(metavar="COVERAGE", help="Add a set of labels that is right this often, such as 0.9.")
FALSE_ALARMS = Option(metavar="SHARE", help="Like --novel, but mark this share of usual rows.")
SPREADSHEET = Option(help="Escape formulas and control codes, so that the output is safe to open.")

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
HARMLESS = re.compile(r"[-+]+|[-+][\d.,]+([eE][-+]?\d+)?%?")  # signs alone, or a signed number
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # all but tabs and line breaks


def predict(
    model: options.Model,
    data: options.Data,
    task: options.Task = None,
    task_name: options.TaskName = None,
    user: options.User = None,
    series: options.Series = None,
    keep: Annotated[Repeated, column("Copy a column to the output. Repeatable.")] = None,
    probabilities: Annotated[bool, flag("--probabilities", "Add each class's chance.")] = False,
    sets: Annotated[float | None, SETS] = None,
    novel: Annotated[bool, flag("--novel", "Add how strange each row is, and flag it.")] = False,
    false_alarms: Annotated[float | None, FALSE_ALARMS] = None,
    spreadsheet: Annotated[bool, SPREADSHEET] = True,
    ignore: options.Ignore = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    no_header: options.NoHeader = False,
    text_model: options.TextModel = None,
) -> None:
    """Predict each row of a table.

    The result goes to standard output, as CSV with a column "prediction", or with one for each
    quantile. Columns that the model does not use are passed over.

    Example: jaxcl predict model.jaxcl new.csv --keep id > out.csv
    """
    from jaxcl.cli import feeding, models
    from jaxcl.tables.readers import Source, read

    uses = options.at_most_one(task=task, task_name=task_name, user=user, series=series)
    uses += options.given(
        probabilities=probabilities, sets=sets, novel=novel, false_alarms=false_alarms
    )
    adapter = models.open_model(model, "predict", *uses, text_model=text_model)
    false_alarms = 0.05 if novel and false_alarms is None else false_alarms
    added = ["set"] * (sets is not None) + ["novelty", "novel"] * (false_alarms is not None)

    source = Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    expected = list(getattr(adapter.model, "feature_names_in_", ()))
    with read(source, expected) as table, tempfile.TemporaryFile() as output:
        kept = table.find_all(keep or [])
        header = [table.columns[at] for at in kept] + adapter.answer_names(probabilities) + added
        if len(set(header)) < len(header):
            names = ", ".join(header)
            raise ValueError(f"--keep would give the output two columns of one name: {names}")
        _write(output, [[name] for name in header], spreadsheet)
        with feeding.about_table(table) as caught:
            owner = task or user or series
            asked = feeding.questions(adapter, table, kept, owner, task_name, caught)
            for chunk, X, whose in asked:
                columns = [*map(chunk.text, kept), *adapter.answers(X, whose, probabilities)]
                if sets is not None:
                    columns.append(_sets(adapter.model, X, sets, whose.get("task")))
                if false_alarms is not None:
                    novelty = adapter.model.novelty(X)
                    is_novel = novelty > adapter.model.usual_novelty(false_alarms)
                    columns += [novelty.round(4).tolist(), is_novel.tolist()]
                _write(output, columns, spreadsheet)
        output.seek(0)
        sys.stdout.buffer.writelines(output)
        sys.stdout.flush()


def _sets(model: Any, X: Any, coverage: float, task: Any) -> list[str]:
    """Return each row's set of labels as a JSON list, since a label may hold any separator."""
    labels, members = model.classes_, model.predict_set(X, coverage, task)
    return [json.dumps(labels[row].tolist(), ensure_ascii=False) for row in members]


def _write(output: Any, columns: list[Any], spreadsheet: bool) -> None:
    """Append rows of CSV to a binary file."""
    if spreadsheet:
        columns = [map(_escaped, each) for each in columns]
    if sys.stdout.isatty():
        columns = [[cell and printable(cell) for cell in each] for each in columns]
    # The writer quotes only those line breaks that it ends its own lines with. So it is told to end
    # them with both kinds, and each line is then given its plain ending here.
    lines = SimpleNamespace(write=lambda line: output.write(f"{line[:-2]}\n".encode()))
    csv.writer(lines, lineterminator="\r\n").writerows(zip(*columns, strict=True))


def _escaped(cell: Any) -> Any:
    """Return a cell with its control codes spelled out, and with `'` before a formula."""
    if not isinstance(cell, str):
        return cell
    if cell.startswith(FORMULA_STARTS) and not HARMLESS.fullmatch(cell):
        cell = f"'{cell}"
    return cell if cell.isprintable() else CONTROL_CODES.sub(lambda code: printable(code[0]), cell)
