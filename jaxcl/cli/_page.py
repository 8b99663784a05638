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
MOST_NUMBERED, MOST_SHADED = 24, 80  # columns of a shaded table: with their figures, and at all
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; print-color-adjust: exact }
h1 { font-size: 1.6rem; line-height: 1.25 } h2 { font-size: 1.1rem; margin-top: 2rem }
h1, p, .name { overflow-wrap: anywhere } p { margin: .3rem 0 } h1 + p { font-weight: 600 }
.wide { overflow-x: auto } img { width: 36rem; max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4 }
td { white-space: nowrap } tbody th { font-weight: 400 } .name { text-align: left }
.name div { width: max-content; max-width: min(28rem, 29vw) }
.shaded .name { position: sticky; left: 0; background: #fff }
.shaded thead th { font-weight: 400; vertical-align: bottom }
.shaded thead div { writing-mode: vertical-rl; rotate: 180deg; display: inline-block;
                    text-align: left; height: max-content; max-height: 12rem }
.dense { font-size: 10px; line-height: 11px } .dense th { padding: 0; border: 0 }
.dense td { padding: 0; border: 1px solid #edf0f3 } .dense tbody tr:hover th { font-weight: 700 }
.dense div { white-space: nowrap; text-overflow: ellipsis } .dense wbr { display: none }
.dense thead div { display: block; overflow-y: clip }
.dense .name div { width: min(12rem, 34vw); max-width: none; line-height: 13px; overflow-x: clip }
@media (max-width: 40rem) { table { font-size: 12px } th, td { padding: .25rem .2rem } }
"""


@dataclass(frozen=True)
class Section:
    """A table whose first columns name its rows. Other cells may be shaded from 0 to 1."""

    title: str
    columns: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    shades: np.ndarray | None = None
    picture: Callable[[Any], Any] | None = None  # from `plots` to axes, which a page shows instead
    names: int = 1  # how many columns hold names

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


def _heading(value: Any, scope: str, is_name: bool) -> str:
    """On a narrow screen, a name breaks at its underscores."""
    style, text = ' class="name"' * is_name, _text(value).replace("_", "_<wbr>")
    return f'<th scope="{scope}"{style}><div>{text}</div></th>'


def _table(section: Section) -> str:
    is_dense = section.shades is not None and len(section.columns) - 1 > MOST_NUMBERED

    def cell(row: int, column: int) -> str:
        values = section.rows[row]
        if column < section.names:
            return _heading(values[column], "row", True)
        shade = 0 if section.shades is None else section.shades[row, column - section.names]
        style = f' style="background: rgb(66 146 230 / {0.9 * shade**0.5:.2f})"' if shade else ""
        if is_dense and values[column]:
            tip = f"{values[0]} \N{RIGHTWARDS ARROW} {section.columns[column]}: {values[column]}"
            return f'<td{style} title="{_text(tip)}"></td>'
        return f"<td{style}>{_text(values[column])}</td>"

    head = "".join(
        _heading(name, "col", at < section.names) for at, name in enumerate(section.columns)
    )
    lines = "".join(
        f"<tr>{''.join(cell(row, column) for column in range(len(section.columns)))}</tr>\n"
        for row in range(min(len(section.rows), MOST_ROWS))
    )
    style = "" if section.shades is None else f' class="shaded{" dense" * is_dense}"'
    table = f"<table{style}><thead><tr>{head}</tr></thead><tbody>\n{lines}</tbody></table>"
    hint = "<p>Darker is a larger share of the row. Point at a square for its figure.</p>"
    return f'{hint * is_dense}<div class="wide">{table}</div>'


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
