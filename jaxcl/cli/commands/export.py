"""`jaxcl export`. It also says what the file takes and gives."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxcl._host.terminal import say
from jaxcl.cli import options


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="The ONNX file to write.")],
    task_name: options.TaskName = None,
    user_name: Annotated[str | None, options.name("The user whose model to export.")] = None,
    learn: Annotated[bool, Option("--learn", help="Write a file that goes on learning.")] = False,
) -> None:
    """Write an ONNX file, which predicts or learns without Python.

    Example: jaxcl export model.jaxcl model.onnx
    """
    from jaxcl._core.checks import format_bytes
    from jaxcl._export import write
    from jaxcl._host.ids import listing
    from jaxcl.cli import models
    from jaxcl.tables.roles import like

    uses = options.at_most_one(task_name=task_name, user_name=user_name)
    adapter = models.open_model(model, "export", *uses, *["--learn"] * learn)
    task, user = like(task_name, adapter.owners), like(user_name, adapter.owners)
    network, size = write(adapter.model, out, learn, task=task, user=user)

    if user is not None and user not in adapter.owners:
        say(f"warning: {model} has no user {user!r}, so {out} holds the model of a new user.")
    say(f"Wrote {out} ({format_bytes(size)}).")
    for each, meaning in network.graph.inputs.items():
        kind = "strings" if each.dtype is object else each.dtype.__name__
        say(f"Input {each.name}, {kind} ({', '.join(map(str, each.shape))}): {meaning}.")
    say(f"Outputs label and probabilities, for the classes {listing(network.classes)}.")
    if spare := network.metadata.get("spare_classes"):
        say(f"After those come {listing(spare)}, which are free for new classes.")
    if learn:
        say("Output next_state: keep it, and give it back as state.")
