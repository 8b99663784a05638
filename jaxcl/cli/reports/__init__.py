"""`jaxcl report`: the facts about a model, and the same facts as tables."""

import json
import sys
from pathlib import Path
from typing import Any

from jaxcl._host.disk import replacing
from jaxcl.cli._models import kind_of, load_as
from jaxcl.cli._page import page
from jaxcl.cli._terminal import printable, say, show_table
from jaxcl.cli.reports import _classifier, _ensemble, _online
from jaxcl.estimators._disk_format import is_model

TERMINAL_ROWS, TERMINAL_COLUMNS = 30, 13
KINDS: dict[str, Any] = {
    "ContinualClassifier": _classifier,
    "OnlineClassifier": _online,
    "PersonalizedEnsemble": _ensemble,
}


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    is_page = path.suffix.lower() in (".html", ".htm") or start[:1] in (b"", b"<")
    return is_page and not is_model(path)


def report(path: Path, html: Path | None, as_json: bool) -> None:
    """`jaxcl report`."""
    model = load_as(path, KINDS, "report")
    if not model.__sklearn_is_fitted__():
        raise ValueError(f"{path} has learned nothing")
    if html and html.is_file() and not _is_replaceable(html):
        raise ValueError(f"--html names {html}, which is no page, and would be lost")
    kind = KINDS[kind_of(model)]
    facts = kind.facts_of(model)
    if as_json:
        # An array is taken a row at a time, as lists of all its numbers would be large.
        json.dump(facts, sys.stdout, default=lambda x: list(x) if x.ndim > 1 else x.tolist())
        print()
        return
    lines, sections = kind.arranged(facts)
    if html:
        with replacing(html) as temporary:
            temporary.write_text(page(path.name, lines, sections), encoding="utf-8")
        say(f"Wrote {html}.")
        return
    print(*map(printable, lines), "", sep="\n")
    for section in sections:
        if len(section.columns) <= TERMINAL_COLUMNS:
            show_table(
                section.heading(TERMINAL_ROWS), section.columns, section.rows[:TERMINAL_ROWS]
            )
