"""How `learn` and `adapt` teach a table to a model: a chunk at a time, and only once.

Each chunk is one batch. Its batch id is made from the table's bytes, the *roles* that the user gave
to its columns, and the chunk's number. Saved models hold these ids, so their recipe is part of the
file format.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._host.notices import WildRowWarning
from jaxcl._host.terminal import say
from jaxcl.cli.adapters import Adapter
from jaxcl.cli.findings import counted
from jaxcl.cli.messages import about_table
from jaxcl.cli.models import save_model
from jaxcl.tables.inputs import InputColumns
from jaxcl.tables.readers import Chunk
from jaxcl.tables.roles import warn_of_lookalikes


def _batch_id(digest: str, roles: tuple[Any, ...], chunk_number: int) -> str:
    return f"{hashlib.sha256(f'{digest}{roles}'.encode()).hexdigest()[:24]}-{chunk_number}"


def learn_table(
    adapter: Adapter,
    inputs: InputColumns,
    arguments: Callable[[Chunk], dict[str, Any]],
    roles: tuple[Any, ...],
    again: bool,
) -> int:
    """Learn each chunk of a table that was not learned before.

    Args:
        adapter: The model.
        inputs: The table's input columns.
        arguments: Gives a chunk's keyword arguments for `partial_fit`.
        roles: For `learn`: the label's column, the task's column and the task's name. For `adapt`:
            the label's column and the user's. A column is given by its position.
        again: Whether to learn every chunk, and remember none.

    Returns:
        The number of rows learned.
    """
    table, digest, names_before = inputs.table, inputs.table.digest, adapter.names()
    learned = skipped = offered = 0
    with about_table(table) as caught:
        for number, chunk in enumerate(table.chunks()):
            given, batch_id = arguments(chunk), None if again else _batch_id(digest, roles, number)
            if batch_id in adapter.batches:
                skipped += len(chunk)
                continue
            adapter.model.partial_fit(**given, batch_id=batch_id)
            offered += len(chunk)
            learned += int(np.count_nonzero(given.get("sample_weight", np.ones(len(chunk)))))
            for each in caught:  # The estimator names a place in the batch, not in the file.
                if isinstance(wild := each.message, WildRowWarning) and wild.what:
                    place = chunk.where(wild.row, inputs.columns[wild.column])
                    each.message = WildRowWarning(f"{table.name}, {place}: {wild.what}.")
    if skipped:
        rows = f"{counted(skipped, 'row')} of {table.name}"
        say(f"Skipped {rows}: they were already learned. --again learns them again.")
    elif not learned:
        raise ValueError(f"{table.name} has no rows" + " with a weight above zero" * bool(offered))
    for kind, names in adapter.names().items():
        warn_of_lookalikes(kind, names_before.get(kind, ()), names)
    return learned


def was_learned(adapter: Adapter, inputs: InputColumns, label_at: int) -> bool:
    """Return whether `learn` or `adapt` took this very table, with any roles beside the label."""
    if not adapter.batches:
        return False
    spare = {None, *range(len(inputs.table.columns))}.difference(inputs.columns)
    roles = [each for at in spare for each in [(label_at, at), (label_at, at, None)]]
    roles += [(label_at, None, str(task)) for task in getattr(adapter.model, "tasks_", ())]
    digest = inputs.table.digest
    return any(_batch_id(digest, each, 0) in adapter.batches for each in roles)


def finish(adapter: Adapter, path: Path, rows: int, settings: list[str]) -> None:
    """Save the model if it has learned rows or was given settings, and say so."""
    if rows or settings:
        save_model(adapter, path)
        learned = f"Learned {counted(rows, 'row')}. {path} has {adapter.summary()}."
        say(learned if rows else f"Set {', '.join(settings)}.")
