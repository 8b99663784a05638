"""`jaxcl report`: the facts about a model, and the same facts as tables."""

from pathlib import Path
from typing import Any

from jaxcl.cli import _output
from jaxcl.cli._models import kind_of, load_as
from jaxcl.cli.reports import _classifier, _ensemble, _online

KINDS: dict[str, Any] = {
    "ContinualClassifier": _classifier,
    "OnlineClassifier": _online,
    "PersonalizedEnsemble": _ensemble,
}


def report(path: Path, html: Path | None, as_json: bool) -> None:
    """`jaxcl report`."""
    model = load_as(path, KINDS, "report")
    if not model.__sklearn_is_fitted__():
        raise ValueError(f"{path} has learned nothing")
    _output.check_replaceable(html)
    kind = KINDS[kind_of(model)]
    facts = kind.facts_of(model)
    if as_json:
        _output.write_json(facts)
    else:
        lines, sections = kind.arranged(facts)
        _output.show(path.name, lines, sections, html)
