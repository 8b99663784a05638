"""Messages, progress and tables. Users' text is never taken for markup or control codes."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text


def printable(value: Any) -> str:
    """Text with its control characters spelled out."""
    return "".join(
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value)
    )


def counted(number: int, noun: str) -> str:
    """Text such as "1 task" or "2,000 classes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def say(message: Any) -> None:
    """Tell the user something, on one line."""
    print(printable(" ".join(str(message).splitlines())), file=sys.stderr)


def progress() -> Progress:
    """Progress bars, which show only on a terminal and vanish when done."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # An older rich ends even a hidden bar with a new line.
    return Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )


def show_table(title: str, columns: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table on standard output."""
    table = Table(
        title=Text(printable(title)),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        min_width=len(title),
    )
    for number, column in enumerate(columns):
        table.add_column(
            Text(printable(column)), justify="right" if number else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)
