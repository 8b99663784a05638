"""Messages, progress and tables. Users' text is never taken for markup or control codes."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxcl._host.terminal import printable, progress, say  # noqa: F401


def counted(number: int, noun: str) -> str:
    """Text such as "1 task" or "2,000 classes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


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
