"""What `report` and `evaluate` find, and how it is shown: as JSON, in the terminal, or as a page.

A page is one HTML file, which loads nothing and runs nothing. Its style is in `page.css`.
"""

import base64
import io
import json
import sys
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxcl._core.containers import container
from jaxcl._host.disk import write_whole
from jaxcl._host.terminal import printable, say
from jaxcl.files.disk_format import is_model

Facts = dict[str, Any]  # what `--json` gives. A figure that cannot be told is None.
TERMINAL_ROWS, TERMINAL_COLUMNS, PAGE_ROWS = 30, 13, 2000  # the most that a table shows
MOST_SHADED = 80  # classes in a confusion table
MOST_NUMBERED = 24  # A shaded table with more columns is *dense*: it shows only its colours.
DENSE_HINT = "<p>Darker is a larger share of the row. Point at a square for its figure.</p>"
PAGE_STARTS = (b"<!doctype html", b"<html")
PAGE = """<!doctype html><html lang="en"><head>
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head><body><h1>{title}</h1>
{body}</body></html>
"""


@container
class Section:
    """One table.

    Attributes:
        title: What the table shows.
        columns: The headings. With none, the section is only a picture.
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
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def plural(noun: str) -> str:
    """Return a noun's plural, such as "tasks", "classes" or "series"."""
    return noun + ("es" if noun.endswith("ss") else "" if noun.endswith("s") else "s")


def name_text(name: Any) -> str:
    """Return how a table names a class, a task or a user."""
    return "(unnamed)" if name is None else str(name)


def _figure_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int | np.integer) else value or ""


def check_replaceable(path: Path | None) -> None:
    """Refuse to write a page over a file that is not one."""
    if path is None or not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    is_page = path.suffix.lower() in (".html", ".htm") or not start or start.startswith(PAGE_STARTS)
    if not is_page or is_model(path):
        raise ValueError(f"--html names {path}, which is no page, and would be lost")


def show(found: Findings, title: str, page: Path | None, as_json: bool) -> None:
    """Write a `page` with this title, or print JSON, or else print as much as suits a terminal."""
    if page:
        lines = [f"<p>{escape(printable(line))}</p>" for line in found.lines]
        body = "\n".join([*lines, *map(_html_section, found.sections)])
        style = Path(__file__).with_name("page.css").read_text("utf-8")
        html = PAGE.format(title=escape(printable(title)), style=style, body=body)
        write_whole(page, html.encode())
        say(f"Wrote {page}.")
    elif as_json:
        # A matrix is converted a row at a time, since lists of all its numbers would be large.
        json.dump(found.facts, sys.stdout, default=lambda x: [*x] if x.ndim > 1 else x.tolist())
        print()
    else:
        print(*map(printable, found.lines), "", sep="\n")
        for section in found.sections:
            if 0 < len(section.columns) <= TERMINAL_COLUMNS:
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


def _html_section(section: Section) -> str:
    title, headings, rows = section.as_text(PAGE_ROWS)
    if section.picture:
        from jaxcl import plots  # Loading matplotlib is slow.

        image = io.BytesIO()
        section.picture(plots).figure.savefig(image, format="png", dpi=130)
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        body = f'<img alt="{escape(title)}" src="{source}">'
    else:
        body = _html_table(section, headings, rows)
    return f"<section><h2>{escape(title)}</h2>{body}</section>"


def _html_table(section: Section, headings: list[str], rows: list[list[str]]) -> str:
    shades, names = section.shades, section.names
    is_dense = shades is not None and len(headings) - names > MOST_NUMBERED

    def cell(row: int, column: int) -> str:
        text = rows[row][column]
        if column < names:
            return _heading(text, "row", is_name=True)
        shade = 0 if shades is None else shades[row, column - names]
        style = f' style="background: rgb(66 146 230 / {0.9 * shade**0.5:.2f})"' if shade else ""
        if is_dense and text:
            tip = f"{rows[row][0]} \N{RIGHTWARDS ARROW} {headings[column]}: {text}"
            return f'<td{style} title="{escape(tip)}"></td>'
        return f"<td{style}>{escape(text)}</td>"

    head = "".join(_heading(text, "col", at < names) for at, text in enumerate(headings))
    lines = ["".join(cell(row, at) for at in range(len(headings))) for row in range(len(rows))]
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    style = "" if shades is None else f' class="shaded{" dense" * is_dense}"'
    table = f"<table{style}><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"
    return f'{DENSE_HINT * is_dense}<div class="wide">{table}</div>'


def _heading(text: str, scope: str, is_name: bool) -> str:
    """Return a heading cell. On a narrow screen it may break at its underscores."""
    style, text = ' class="name"' * is_name, escape(text).replace("_", "_<wbr>")
    return f'<th scope="{scope}"{style}><div>{text}</div></th>'


def bad_statuses(owner: str, advice: list[tuple[Any, str]]) -> list[Section]:
    """Return a table of what to do for each user or series whose status is bad, if any is."""
    return [Section("Bad statuses", [owner, "what to do"], advice)] if advice else []
