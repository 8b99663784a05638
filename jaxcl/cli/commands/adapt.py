"""`jaxcl adapt`. The model is saved once, after the whole table has been learned."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from jaxcl._host.terminal import say
from jaxcl.cli import options

OFFLINE = Option(metavar="VOTES", help="For a new model: a table that every user starts from.")
MOST_OFFLINE_ROWS = 100_000  # They are held in memory, and more would not change the weights.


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
    from jaxcl.cli import learning, models
    from jaxcl.tables.readers import Source, read
    from jaxcl.tables.roles import ids

    source = Source(votes, tuple(ignore or ()), encoding, None, not no_header)
    with models.locked(model), read(source, [label]) as table:
        adapter: Any = models.open_to_learn(model, settings or [], "adapt")
        if offline is not None and adapter.state:
            say(f"{model} exists, so --offline is not used: it starts a new model.")
        elif offline is not None:
            # The offline table need not have the user's column, or those that are ignored.
            with read(replace(source, name=offline, ignore=()), [label]) as first:
                _fit_offline(adapter, first, label, [user, *source.ignore])
        label_at, user_at = table.find(label), table.find(user)
        inputs = adapter.inputs(table, adapter.model, [label_at, user_at])
        labels, some_users = set(adapter.classes), adapter.owners[:2]

        def arguments(chunk: Any) -> dict[str, Any]:
            votes, y = adapter.read_labelled(inputs, chunk, label_at)
            users = ids(chunk, user_at, some_users)
            labels.update(y)
            some_users.extend(users[:1])  # Later chunks must read their ids as the same kind.
            return {"votes": votes, "y": y, "user": users}

        rows = learning.learn_table(adapter, inputs, arguments, (label_at, user_at), again)
        if strays := [each for each in adapter.classes if each not in labels]:
            advice = "If a column holds no votes, it needs --ignore"
            say(f"warning: votes named new classes that no label did: {listing(strays)}. {advice}.")
        learning.finish(adapter, model, rows, settings or [])


def _fit_offline(adapter: Any, table: Any, label: str, unused: list[str]) -> None:
    import numpy as np
    import pandas as pd

    from jaxcl.cli.messages import about_table

    label_at, parts = table.find(label), []
    inputs = adapter.inputs(table, adapter.model, [label_at, *map(table.position, unused)])
    for chunk in table.chunks():
        parts.append(adapter.read_labelled(inputs, chunk, label_at))
        if sum(len(y) for _, y in parts) > MOST_OFFLINE_ROWS:
            most = f"{MOST_OFFLINE_ROWS:,} rows"
            raise ValueError(f"{table.name} has more than {most}. Give --offline a sample.")
    if not parts:
        raise ValueError(f"{table.name} has no rows")
    votes, y = zip(*parts, strict=True)
    with about_table(table):
        adapter.model.fit(pd.concat(votes), np.concatenate(y))
