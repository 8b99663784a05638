"""`jaxcl export`."""

from pathlib import Path

from jaxcl import _export
from jaxcl._export import file
from jaxcl._host.ids import listing
from jaxcl._host.limits import format_bytes
from jaxcl.cli._inputs import known, known_classes
from jaxcl.cli._models import CLASSIFIER, ENSEMBLE, ONLINE, like, load_as
from jaxcl.cli._terminal import say


def export(path: Path, out: Path, task_name: str | None, user_name: str | None) -> None:
    """Write the file, and say what it takes and gives."""
    kinds, use = CLASSIFIER + ONLINE + ENSEMBLE, "export"
    if task_name is not None:
        kinds, use = CLASSIFIER, "--task-name"
    elif user_name is not None:
        kinds, use = ENSEMBLE, "--user-name"
    model = load_as(path, kinds, use, read_only=True)
    if not known_classes(model):
        raise ValueError(f"{path} has learned nothing")
    users = known(model, "users_")
    task, user = like(task_name, known(model, "tasks_")), like(user_name, users)
    network = _export.network(model, task, user)
    size = file.write(network, out)

    if user is not None and user not in users:
        say(f"warning: {path} has no user {user!r}, so {out} holds the weights of a new user.")
    say(f"Wrote {out} ({format_bytes(size)}).")
    for each in network.inputs:
        kind = "strings" if each.kind is object else "float32"
        say(f"Input {each.name}, {kind} (rows, {each.width}): {each.meaning}.")
    say(f"Outputs label and probabilities, for the classes {listing(network.classes)}.")
