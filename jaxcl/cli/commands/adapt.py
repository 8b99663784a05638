"""`jaxcl adapt`. The model is saved once, after the whole table has been learned."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from jaxcl._host.terminal import say
from jaxcl.cli import options

OFFLINE = Option(metavar="VOTES", help="For a new model: a table that every user starts from.")


def adapt(
    model: options.Model,
    votes: options.Data,
    label: options.Label,
    user: Annotated[str, options.column("The column that names each row's user.")],
    offline: Annotated[str | None, OFFLINE] = None,
    ignore: options.Ignore = None,
    again: options.Again = False,
    settings: options.Settings = None,
    encoding: options.Encoding = None,
    no_header: options.NoHeader = False,
) -> None:
    """Create or update each user's weights over some experts.

    Every column that no option names holds one expert's votes: the labels that it predicted.

    Example: jaxcl adapt users.jaxcl votes.csv --label truth --user person
    """
    from jaxcl._host.ids import listing
    from jaxcl.cli import feeding, models
    from jaxcl.files.updates import locked
    from jaxcl.tables import readers, roles

    source = readers.Source(votes, tuple(ignore or ()), encoding, None, not no_header)
    with locked(model), readers.read(source, [label]) as table:
        adapter: Any = models.open_to_learn(model, settings or [], "adapt")
        if offline is not None and adapter.state:
            say(f"{model} exists, so --offline is not used: it starts a new model.")
        elif offline is not None:
            # The offline table need not have the user's column, or those that are ignored.
            start = replace(source, name=offline, ignore=())
            with readers.read(start, [label]) as first, feeding.about_table(first):
                adapter.fit_offline(first, label, [user, *source.ignore])
        label_at, user_at = table.find(label), table.find(user)
        inputs = adapter.inputs(table, adapter.model, [label_at, user_at])
        labels = set(adapter.classes)

        def arguments(chunk: Any) -> dict[str, Any]:
            votes, y = adapter.read_labelled(inputs, chunk, label_at)
            labels.update(y)
            return {"votes": votes, "y": y, "user": roles.ids(chunk, user_at, adapter.owners[:2])}

        rows = feeding.learn_table(adapter, inputs, arguments, (label_at, user_at), again)
        if strays := [each for each in adapter.classes if each not in labels]:
            advice = "If a column holds no votes, it needs --ignore"
            say(f"warning: votes named new classes that no label did: {listing(strays)}. {advice}.")
        models.save_learned(adapter, model, rows, settings or [])
