"""The commands' arguments and help."""

import atexit
import gc
import io
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from jaxcl.cli._terminal import say

app = typer.Typer(
    help="Classifiers that keep learning after they ship.",
    epilog="Example: jaxcl learn model.jaxcl monday.csv --label kind --task-name monday",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[Path, Argument(help="The model's file.")]
Data = Annotated[
    str, Argument(help="A CSV, xlsx, JSON Lines, NPZ or Parquet table, or - for standard input.")
]
Label = Annotated[str, Option(metavar="COLUMN", help="The column of true labels.")]
Task = Annotated[str | None, Option(metavar="COLUMN", help="The column of task ids.")]
TaskName = Annotated[str | None, Option(metavar="NAME", help="One task id for all rows.")]
Ignore = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Leave a column out. Repeatable.")
]
Again = Annotated[bool, Option("--again", help="Learn a table even if it was learned before.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Set one of the estimator's options. Repeatable."),
]
Encoding = Annotated[str | None, Option(help="The text's encoding, if it is not recognised.")]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="The decimal mark, . or , if in doubt.")
]
NoHeader = Annotated[
    bool, Option("--no-header", help="The table has none. Its columns are named 1, 2 and so on.")
]
TextModel = Annotated[
    str | None,
    Option(metavar="NAME", help="What embeds text: a name on huggingface.co, or a folder."),
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained page.")]
Json = Annotated[bool, Option("--json", help="Write JSON to standard output.")]


@app.command(epilog="Example: jaxcl demo --figure demo.png")
def demo(figure: Annotated[Path, Option(help="Where to draw.")] = Path("jaxcl-demo.png")) -> None:
    """Show new classes, task weights, 2,000 users and a drifting stream."""
    if not figure.parent.is_dir():
        raise ValueError(f"the folder {figure.parent} does not exist")
    # Its experiments mostly compile, side by side. BLAS's idle threads would spin on their cores.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _start_jax()
    from jaxcl.cli import _demo

    _demo.demo(figure)


@app.command(epilog="Example: jaxcl learn model.jaxcl monday.csv --label kind --task-name monday")
def learn(
    model: Model,
    data: Data,
    label: Label,
    task: Task = None,
    task_name: TaskName = None,
    groups: Annotated[
        str | None, Option(metavar="COLUMN", help="Ids of rows that depend on each other.")
    ] = None,
    weight: Annotated[
        str | None, Option(metavar="COLUMN", help="How much each row counts.")
    ] = None,
    online: Annotated[
        bool, Option("--online", help="The rows are in time order, and their rule may drift.")
    ] = False,
    map_of: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Use the kernel rule with this model's features, to merge."),
    ] = None,
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Embed a column of free text. Repeatable.")
    ] = None,
    text_model: TextModel = None,
    categorical: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Take a column as categories, even if numbers. Repeatable."),
    ] = None,
    ignore: Ignore = None,
    again: Again = False,
    settings: Settings = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    no_header: NoHeader = False,
) -> None:
    """Create or update a classifier from a table of features and labels."""
    _at_most_one(task=task, task_name=task_name)
    _start_jax()
    from jaxcl.cli import _teach
    from jaxcl.tables import readers as tables

    source = tables.Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    roles = _teach.Roles(label, task, task_name, groups, weight, text or [], categorical or [])
    settings = settings or []
    if text_model is not None:  # A folder must be found again from anywhere.
        name = os.path.abspath(text_model) if os.path.isdir(text_model) else text_model
        settings.append(f"text_model={json.dumps(name)}")
    _teach.learn(model, source, roles, again, settings, map_of, online)


@app.command(epilog="Example: jaxcl adapt users.jaxcl votes.csv --label truth --user person")
def adapt(
    model: Model,
    votes: Data,
    label: Label,
    user: Annotated[str, Option(metavar="COLUMN", help="The column of user ids.")],
    offline: Annotated[
        str | None,
        Option(metavar="VOTES", help="For a new model: votes that all users start from."),
    ] = None,
    ignore: Ignore = None,
    again: Again = False,
    settings: Settings = None,
    encoding: Encoding = None,
    no_header: NoHeader = False,
) -> None:
    """Create or update each user's weights from a table with a column of votes for each expert."""
    _start_jax()
    from jaxcl.cli import _teach
    from jaxcl.tables import readers as tables

    source = tables.Source(votes, tuple(ignore or ()), encoding, None, not no_header)
    _teach.adapt(model, source, label, user, offline, again, settings or [])


@app.command(
    epilog="Example: jaxcl predict model.jaxcl new.csv --keep id --probabilities > out.csv"
)
def predict(
    model: Model,
    data: Data,
    task: Task = None,
    task_name: TaskName = None,
    user: Annotated[str | None, Option(metavar="COLUMN", help="The column of user ids.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy a column to the output. Repeatable.")
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add one for each class.")
    ] = False,
    sets: Annotated[
        float | None,
        Option(metavar="COVERAGE", help="Add a set of labels that is right this often, as 0.95."),
    ] = None,
    novel: Annotated[
        bool, Option("--novel", help="Add how strange each row is, and whether it is novel.")
    ] = False,
    false_alarms: Annotated[
        float | None,
        Option(metavar="SHARE", help="--novel, marking this share of usual rows in place of 0.05."),
    ] = None,
    spreadsheet: Annotated[
        bool,
        Option("--spreadsheet", help="Escape text that a spreadsheet would take for a formula."),
    ] = False,
    ignore: Ignore = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    no_header: NoHeader = False,
    text_model: TextModel = None,
) -> None:
    """Write CSV with a column "prediction" to standard output."""
    _at_most_one(task=task, task_name=task_name, user=user)
    _start_jax()
    from jaxcl.cli import _predict
    from jaxcl.tables import readers as tables

    source = tables.Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    extras = _predict.Extras(
        probabilities, sets, 0.05 if novel and false_alarms is None else false_alarms
    )
    _predict.predict(
        model, source, task, task_name, user, keep or [], extras, spreadsheet, text_model
    )


@app.command(epilog="Example: jaxcl report model.jaxcl --html report.html")
def report(model: Model, html: Html = None, as_json: Json = False) -> None:
    """Say what a model has learned and how good it is."""
    _at_most_one(html=html, json=as_json or None)
    _start_jax()
    from jaxcl.cli import reports

    reports.report(model, html, as_json)


@app.command(epilog="Example: jaxcl evaluate model.jaxcl test.csv --label kind --html scores.html")
def evaluate(
    model: Model,
    data: Data,
    label: Label,
    task: Task = None,
    task_name: TaskName = None,
    user: Annotated[str | None, Option(metavar="COLUMN", help="The column of user ids.")] = None,
    html: Html = None,
    as_json: Json = False,
    ignore: Ignore = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    no_header: NoHeader = False,
    text_model: TextModel = None,
) -> None:
    """Score a model on a labelled table, beside its forecast. Nothing is learned."""
    _at_most_one(task=task, task_name=task_name, user=user)
    _at_most_one(html=html, json=as_json or None)
    _start_jax()
    from jaxcl.cli import scoring
    from jaxcl.tables import readers as tables

    source = tables.Source(data, tuple(ignore or ()), encoding, decimal, not no_header)
    roles = scoring.Roles(label, task, task_name, user)
    scoring.evaluate(model, source, roles, text_model, html, as_json)


@app.command(epilog="Example: jaxcl forget model.jaxcl --task-name monday")
def forget(
    model: Model,
    task_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A task. Repeatable.")
    ] = None,
    user_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A user. Repeatable.")
    ] = None,
    class_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A classifier's class. Repeatable.")
    ] = None,
) -> None:
    """Remove all that some tasks, classes or users taught."""
    if bool(task_name or class_name) == bool(user_name):
        raise ValueError(
            "give --task-name or --class-name for a classifier, or --user-name for an ensemble"
        )
    _start_jax()
    from jaxcl.cli import _models

    _models.forget(model, task_name or [], class_name or [], user_name or [])


@app.command(epilog="Example: jaxcl merge all.jaxcl north.jaxcl south.jaxcl")
def merge(
    out: Annotated[Path, Argument(help="A new file, or one of the models.")],
    models: Annotated[list[Path], Argument(help="Two or more classifiers, or ensembles.")],
) -> None:
    """Make one classifier of all these models' rows, or one ensemble of all their users."""
    _start_jax()
    from jaxcl.cli import _models

    _models.merge(out, models)


@app.command(epilog="Example: jaxcl export model.jaxcl model.onnx")
def export(
    model: Model,
    out: Annotated[Path, Argument(help="The ONNX file to write.")],
    task_name: TaskName = None,
    user_name: Annotated[
        str | None, Option(metavar="NAME", help="Whose weights to take from an ensemble.")
    ] = None,
) -> None:
    """Write one ONNX file, which predicts without Python or JAX."""
    _at_most_one(task_name=task_name, user_name=user_name)
    _start_jax()
    from jaxcl.cli import _export

    _export.export(model, out, task_name, user_name)


def _at_most_one(**options: object) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} cannot be used together")


def _start_jax() -> None:
    """Use every core, and keep compiled programs for the next command."""
    import jax

    from jaxcl import sharding

    sharding.use_all_cores()
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxcl"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.filterwarnings("ignore", ".*persistent compilation cache")  # It only saves time.


def main() -> None:
    """Run a command. A fault in its input is one plain message, and exit status 1."""
    # Imports make many objects and no garbage. Searching them took a quarter of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *_: say(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="jaxcl")
    except OSError as error:
        say(
            f"error: {error.filename}: {error.strerror}"
            if error.filename
            else f"error: {error.strerror or error}"
        )
        sys.exit(1)
    except (ValueError, MemoryError) as error:
        say(f"error: {error}")
        sys.exit(1)
