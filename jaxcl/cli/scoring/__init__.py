"""`jaxcl evaluate`: how a model fares on a labelled table, from which it learns nothing."""

from pathlib import Path

from jaxcl.cli import _inputs, _models, _output
from jaxcl.cli._models import CLASSIFIER, ENSEMBLE, ONLINE
from jaxcl.cli._terminal import say
from jaxcl.cli.scoring._facts import facts_of
from jaxcl.cli.scoring._layout import arranged
from jaxcl.cli.scoring._reading import Roles, tallied
from jaxcl.tables import readers as tables

__all__ = ["Roles", "evaluate"]


def evaluate(
    path: Path,
    source: tables.Source,
    roles: Roles,
    text_model: str | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """`jaxcl evaluate`."""
    kinds, use = CLASSIFIER + ONLINE + ENSEMBLE, "evaluate"
    if roles.has_owners:
        kinds, use = (CLASSIFIER, "a task") if roles.user is None else (ENSEMBLE, "--user")
    model = _models.load_as(path, kinds, use, read_only=True, text_model=text_model)
    if not _inputs.known_classes(model):
        raise ValueError(f"{path} has learned nothing")
    _output.check_replaceable(html)

    with tables.read(source, [roles.label]) as table, _inputs.each_warning_once():
        tally, warnings = tallied(model, table, roles)
        facts = facts_of(model, tally, roles.has_owners) | {"warnings": warnings}
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        _output.write_json(facts)
        return
    lines, sections = arranged(facts)
    if html:  # Whoever reads a page may not have seen the terminal.
        lines += [f"Warning: {warning}" for warning in warnings]
    _output.show(f"{path.name} on {Path(str(source)).name}", lines, sections, html)
