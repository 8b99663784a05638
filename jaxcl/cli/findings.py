"""What `report` and `evaluate` find, and how it is shown as JSON or in the terminal."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxcl._core.containers import container
from jaxcl._host.terminal import printable

Facts = dict[str, Any]  # what `--json` gives. A figure that cannot be told is None.
TERMINAL_ROWS, TERMINAL_COLUMNS = 30, 13
MOST_SHADED = 80  # classes in a confusion table


@container
class Section:
    """One table.

    Attributes:
        title: What the table shows.
        columns: The headings.
        rows: The cells. Integers are shown as counts, floats as percentages, and None as nothing.
        names: How many of the first columns hold names, which are shown as they are.
        shades: From 0 to 1, for each cell that holds no name. A page colours the cells by them.
        picture: A function that is given the module `jaxcl.plots`, and returns axes. A page shows
            those in place of the table.
    """

    title: str
    columns: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    names: int = 1
    shades: np.ndarray | None = None
    picture: Callable[[Any], Any] | None = None

    def as_text(self, most_rows: int) -> tuple[str, list[str], list[list[str]]]:
        """Return the title, the headings and the first rows' cells, as printable text."""
        title = self.title
        if len(self.rows) > most_rows:
            title += f" (the first {most_rows:,} of {len(self.rows):,}; --json has all)"
        cells = []
        for row in self.rows[:most_rows]:
            texts = [*map(name_text, row[: self.names]), *map(_figure_text, row[self.names :])]
            cells.append([*map(printable, texts)])
        return printable(title), [*map(printable, self.columns)], cells


@container
class Findings:
    """The same findings twice: as `facts` for a program, and as `lines` and tables for a reader."""

    facts: Facts
    lines: list[str]
    sections: list[Section]


def counted(number: int, noun: str) -> str:
    """Return text such as "1 task" or "2,000 classes"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def name_text(name: Any) -> str:
    """Return how a table names a class, a task or a user."""
    return "(unnamed)" if name is None else str(name)


def _figure_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int | np.integer) else value or ""


def print_findings(findings: Findings, as_json: bool) -> None:
    """Print the facts as JSON, or else as much of the lines and tables as suits a terminal."""
    if as_json:
        # A matrix is converted a row at a time, since lists of all its numbers would be large.
        json.dump(findings.facts, sys.stdout, default=lambda x: [*x] if x.ndim > 1 else x.tolist())
        print()
        return
    print(*map(printable, findings.lines), "", sep="\n")
    for section in findings.sections:
        if len(section.columns) <= TERMINAL_COLUMNS:
            print_section(section)


def print_section(section: Section) -> None:
    """Print one table. Its text is wrapped in `Text`, so that rich takes none of it for markup."""
    title, headings, rows = section.as_text(TERMINAL_ROWS)
    table = Table(title=Text(title), title_justify="left", box=SIMPLE_HEAD, min_width=len(title))
    for at, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if at else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
