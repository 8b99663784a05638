"""`jaxcl merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from jaxcl._host.terminal import say


def merge(
    out: Annotated[Path, Argument(help="The file to write: a new one, or one of the models.")],
    models: Annotated[list[Path], Argument(help="Two or more models of one kind.")],
) -> None:
    """Combine several models into one.

    Classifiers become the classifier of all their rows. Ensembles must have different users or
    series, and become the ensemble of them all.

    Example: jaxcl merge all.jaxcl north.jaxcl south.jaxcl
    """
    from jaxcl.cli.models import open_model, save_model
    from jaxcl.files.updates import locked

    distinct = {path.resolve() for path in models}
    if len(distinct) < max(len(models), 2):
        raise ValueError("merge needs two or more different models after the output's name")
    with locked(out):
        if out.exists() and out.resolve() not in distinct:
            advice = "Remove it, or list it among the models"
            raise ValueError(f"{out} exists, and would be lost. {advice}.")
        merged = open_model(models[0], "merge", may_be_empty=True)
        for path in models[1:]:
            other = open_model(path, "merge")
            try:
                merged.model.merge(other.model)
            except (ValueError, TypeError) as error:  # A model of another kind gives a TypeError.
                raise ValueError(f"{path}: {error}") from None
        save_model(merged, out)
    say(f"Merged {len(models)} models into {out}.")
