"""Where the findings of `report` and `evaluate` go: JSON, a page or the terminal."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxcl._host.disk import replacing
from jaxcl.cli._page import Section, page
from jaxcl.cli._terminal import printable, say, show_table
from jaxcl.files.disk_format import is_model

TERMINAL_ROWS, TERMINAL_COLUMNS = 30, 13


def check_replaceable(html: Path | None) -> None:
    """A page may take the place only of another."""
    if html is None or not html.is_file():
        return
    with html.open("rb") as file:
        start = file.read(64).lstrip()
    is_page = html.suffix.lower() in (".html", ".htm") or start[:1] in (b"", b"<")
    if not is_page or is_model(html):
        raise ValueError(f"--html names {html}, which is no page, and would be lost")


def write_json(facts: dict[str, Any]) -> None:
    """An array is taken a row at a time, as lists of all its numbers would be large."""
    json.dump(facts, sys.stdout, default=lambda x: list(x) if x.ndim > 1 else x.tolist())
    print()


def show(title: str, lines: Sequence[str], sections: Sequence[Section], html: Path | None) -> None:
    """Write a page or, without one, print as much as suits a terminal."""
    if html:
        with replacing(html) as temporary:
            temporary.write_text(page(title, lines, sections), encoding="utf-8")
        say(f"Wrote {html}.")
        return
    print(*map(printable, lines), "", sep="\n")
    for section in sections:
        if len(section.columns) <= TERMINAL_COLUMNS:
            show_table(
                section.heading(TERMINAL_ROWS), section.columns, section.rows[:TERMINAL_ROWS]
            )
