"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def column(meaning: str) -> Any:
    """Declare an option whose value is a column's name."""
    return Option(metavar="COLUMN", help=meaning)


def name(meaning: str) -> Any:
    """Declare an option whose value is the name of a task, a user, a class or a text model."""
    return Option(metavar="NAME", help=meaning)


def flag(spelling: str, meaning: str) -> Any:
    """Declare an option that takes no value."""
    return Option(spelling, help=meaning)


Repeated = list[str] | None
TABLES = "A CSV, xlsx, JSON Lines, NPZ or Parquet table, or - for standard input."

Model = Annotated[Path, Argument(help="The model's file.")]
Data = Annotated[str, Argument(help=TABLES)]
Label = Annotated[str, column("The column of true labels.")]
Task = Annotated[str | None, column("The column that names each row's task.")]
TaskName = Annotated[str | None, name("The one task that all rows belong to.")]
User = Annotated[str | None, column("The column that names each row's user.")]
Series = Annotated[str | None, column("The column that names each row's series.")]
Time = Annotated[str | None, column("What orders a series' rows. By default, the column of dates.")]
TIME_FORMAT = Option(metavar="FORMAT", help="How its dates are written, such as %d/%m/%Y.")
TimeFormat = Annotated[str | None, TIME_FORMAT]
Again = Annotated[bool, flag("--again", "Learn a table even if it was learned before.")]
SET = Option("--set", metavar="NAME=VALUE", help="Set one of the estimator's options. Repeatable.")
Settings = Annotated[Repeated, SET]
Ignore = Annotated[Repeated, column("Leave a column out. Repeatable.")]
Encoding = Annotated[str | None, Option(help="The file's encoding, if it is not recognised.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help="The decimal mark: a point or comma.")]
NoHeader = Annotated[bool, flag("--no-header", "The first row is data. Name the columns 1, 2, ...")]
TextModel = Annotated[str | None, name("The sentence model: a huggingface.co name, or a folder.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained web page.")]
Json = Annotated[bool, flag("--json", "Write JSON to standard output.")]


def given(**options: object) -> list[str]:
    """Return those of these options that the user gave, spelled as on the command line."""
    used = [key for key, value in options.items() if value is not None and value is not False]
    return [f"--{key.replace('_', '-')}" for key in used]


def at_most_one(**options: object) -> list[str]:
    """Return what `given` does, but refuse more than one of these options."""
    if len(used := given(**options)) > 1:
        raise ValueError(f"{' and '.join(used)} cannot be used together")
    return used
