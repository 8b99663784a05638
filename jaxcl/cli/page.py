"""Findings as one HTML page, which loads nothing and runs nothing."""

import base64
import io
from html import escape
from pathlib import Path

from jaxcl._host.disk import replacing
from jaxcl._host.terminal import printable, say
from jaxcl.cli.findings import Findings, Section
from jaxcl.files.disk_format import is_model

MOST_ROWS = 2000
MOST_NUMBERED = 24  # A shaded table with more columns is *dense*: it shows only its colours.
DENSE_HINT = "<p>Darker is a larger share of the row. Point at a square for its figure.</p>"
PAGE = """<!doctype html><html lang="en"><head>
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head><body><h1>{title}</h1>
{body}</body></html>
"""


def check_replaceable(path: Path | None) -> None:
    """Refuse to write a page over a file that is not one."""
    if path is None or not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    is_page = path.suffix.lower() in (".html", ".htm") or start[:1] in (b"", b"<")
    if not is_page or is_model(path):
        raise ValueError(f"--html names {path}, which is no page, and would be lost")


def write_page(path: Path, title: str, findings: Findings) -> None:
    """Write the page. The path then holds the old file or the new one, whole."""
    lines = [f"<p>{escape(printable(line))}</p>" for line in findings.lines]
    body = "\n".join([*lines, *map(_section, findings.sections)])
    style = Path(__file__).with_suffix(".css").read_text("utf-8")
    page = PAGE.format(title=escape(printable(title)), style=style, body=body)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
    say(f"Wrote {path}.")


def _section(section: Section) -> str:
    title, headings, rows = section.as_text(MOST_ROWS)
    if section.picture:
        from jaxcl import plots  # Loading matplotlib is slow.

        image = io.BytesIO()
        section.picture(plots).figure.savefig(image, format="png", dpi=130)
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        body = f'<img alt="{escape(title)}" src="{source}">'
    else:
        body = _table(section, headings, rows)
    return f"<section><h2>{escape(title)}</h2>{body}</section>"


def _table(section: Section, headings: list[str], rows: list[list[str]]) -> str:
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
