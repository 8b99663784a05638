"""The program's entry point, which lists the commands and reports their errors."""

import atexit
import gc
import importlib
import io
import sys
import warnings

import typer

from jaxcl._host.terminal import say

# Each is a function of that name, in the module of that name in `commands/`.
COMMANDS = ("demo", "learn", "adapt", "predict", "report", "evaluate", "forget", "merge", "export")

app = typer.Typer(
    help="Models that keep learning after they ship.",
    epilog="Example: jaxcl learn model.jaxcl monday.csv --label kind --task-name monday",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS:
    app.command()(getattr(importlib.import_module(f"jaxcl.cli.commands.{name}"), name))


def main() -> None:
    """Run the command on the command line. Bad input gives one plain message, and exit status 1."""
    # Imports make many objects and no garbage. Searching them took a quarter of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *_: say(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="jaxcl")
    except (OSError, ValueError, MemoryError) as error:
        file, cause = getattr(error, "filename", None), getattr(error, "strerror", None) or error
        say(f"error: {file}: {cause}" if file else f"error: {cause}")
        sys.exit(1)
