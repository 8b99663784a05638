"""A report as one HTML page, which loads nothing and runs nothing."""

import base64
import html
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcl.cli._terminal import printable

MOST_ROWS = 2000
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem } p { margin: .3rem 0 }
section { overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4 }
th:first-child { text-align: left }
.shaded thead th { writing-mode: sideways-lr; text-align: left; vertical-align: bottom }
"""


@dataclass(frozen=True)
class Section:
    """A table whose first column names its rows. Other cells may be shaded from 0 to 1."""

    title: str
    columns: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    shades: np.ndarray | None = None
    picture: Callable[[Any], Any] | None = None  # from `plots` to axes, which a page shows instead

    def heading(self, most: int) -> str:
        """The title, which says so if only the `most` first rows are shown."""
        cut = f" (the first {most:,} of {len(self.rows):,}; --json has all)"
        return self.title + cut * (len(self.rows) > most)


def id_text(value: Any) -> str:
    """How a table names a task or a user."""
    return "(unnamed)" if value is None else str(value)


def _text(value: Any) -> str:
    return html.escape(printable(value))


def _picture(title: str, draw: Callable[[Any], Any]) -> str:
    from jaxcl import plots

    image = io.BytesIO()
    draw(plots).figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return (
        f'<img alt="{_text(title)}" '
        f'src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
    )


def _table(section: Section) -> str:
    def cell(row: int, column: int, value: Any) -> str:
        shade = 0 if section.shades is None else section.shades[row, column]
        style = f' style="background: rgb(66 146 230 / {0.8 * shade**0.5:.2f})"' if shade else ""
        return f"<td{style}>{_text(value)}</td>"

    head = "".join(f'<th scope="col">{_text(column)}</th>' for column in section.columns)
    lines = []
    for row, (name, *values) in enumerate(section.rows[:MOST_ROWS]):
        cells = "".join(cell(row, *each) for each in enumerate(values))
        lines.append(f'<tr><th scope="row">{_text(name)}</th>{cells}</tr>\n')
    opening = "<table>" if section.shades is None else '<table class="shaded">'
    return f"{opening}<thead><tr>{head}</tr></thead><tbody>\n{''.join(lines)}</tbody></table>"


def page(title: str, lines: Sequence[str], sections: Sequence[Section]) -> str:
    """The whole document."""
    parts = [f"<h1>{_text(title)}</h1>", *(f"<p>{_text(line)}</p>" for line in lines)]
    for section in sections:
        body = _picture(section.title, section.picture) if section.picture else _table(section)
        parts.append(f"<section><h2>{_text(section.heading(MOST_ROWS))}</h2>{body}</section>")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(title)}</title><style>{STYLE}</style>"
    )
    return "\n".join(
        [
            '<!doctype html><html lang="en">',
            f"<head>{head}</head><body>",
            *parts,
            "</body></html>\n",
        ]
    )
