"""`jaxcl forget`."""

from typing import Annotated

from jaxcl._host.terminal import say
from jaxcl.cli import options
from jaxcl.cli.options import Repeated, name


def forget(
    model: options.Model,
    task_name: Annotated[Repeated, name("A classifier's task. Repeatable.")] = None,
    user_name: Annotated[Repeated, name("A user. Repeatable.")] = None,
    series_name: Annotated[Repeated, name("A series of a model of quantiles. Repeatable.")] = None,
    class_name: Annotated[Repeated, name("A classifier's class. Repeatable.")] = None,
) -> None:
    """Remove all that some tasks, classes, users or series taught.

    Example: jaxcl forget model.jaxcl --task-name monday
    """
    from jaxcl._host.ids import check_known, listing
    from jaxcl.cli import models
    from jaxcl.files.updates import locked
    from jaxcl.tables.roles import like

    names = {"task_name": task_name, "user_name": user_name, "series_name": series_name}
    if not (uses := options.given(**names, class_name=class_name)):
        choices = "--task-name, --class-name, --user-name or --series-name"
        raise ValueError(f"say what to forget, with {choices}")
    with locked(model):
        adapter = models.open_model(model, *uses)
        known_owners, classes = adapter.owners, adapter.classes
        owners = [like(each, known_owners) for each in task_name or user_name or series_name or ()]
        labels = [like(each, classes) for each in class_name or ()]
        check_known("class", labels, classes)
        adapter.model.forget(*owners)
        if left := set(labels) & set(adapter.classes):  # Some may have gone with their tasks.
            adapter.model.forget_classes(*left)
        models.save_model(adapter, model)
    say(f"Forgot {listing(owners + labels)}.")
