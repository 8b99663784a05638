"""`jaxcl export`. It also says what the file takes and gives."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from jaxcl._host.terminal import say
from jaxcl.cli import options


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="The ONNX file to write.")],
    task_name: options.TaskName = None,
    user_name: Annotated[str | None, options.name("The user whose weights to export.")] = None,
) -> None:
    """Write an ONNX file, which predicts without Python.

    Example: jaxcl export model.jaxcl model.onnx
    """
    from jaxcl._core.checks import format_bytes
    from jaxcl._export import file, network
    from jaxcl._host.ids import listing
    from jaxcl.cli import models
    from jaxcl.tables.roles import like

    uses = options.at_most_one(task_name=task_name, user_name=user_name)
    adapter = models.open_model(model, "export", *uses)
    task, user = like(task_name, adapter.owners), like(user_name, adapter.owners)
    recorded = network(adapter.model, task=task, user=user)
    size = file.write(recorded, out)

    if user is not None and user not in adapter.owners:
        say(f"warning: {model} has no user {user!r}, so {out} holds the weights of a new user.")
    say(f"Wrote {out} ({format_bytes(size)}).")
    for each in recorded.inputs:
        kind = "strings" if each.kind is object else each.kind.__name__
        say(f"Input {each.name}, {kind} (rows, {each.width}): {each.meaning}.")
    say(f"Outputs label and probabilities, for the classes {listing(recorded.classes)}.")
