"""How a table goes through a model, a chunk at a time: to be learned, or to be predicted.

In learning, each chunk is one batch, which is learned only once. Its batch id is made from the
table's bytes, the *roles* that the user gave to its columns, and the chunk's number. Saved models
hold these ids, so their recipe is part of the file format.
"""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxcl._host.ids import ordered
from jaxcl._host.notices import WildRowWarning
from jaxcl._host.terminal import say
from jaxcl.cli.adapters.base import MOST_IDS_COMPARED, Adapter
from jaxcl.cli.findings import counted, plural
from jaxcl.tables.faults import RowError
from jaxcl.tables.inputs import InputColumns
from jaxcl.tables.readers import Chunk, Table, TableError
from jaxcl.tables.roles import owners, warn_of_lookalikes


@contextlib.contextmanager
def about_table(table: Table) -> Iterator[list[warnings.WarningMessage]]:
    """Name the table in an estimator's error, and hold the warnings back until the end.

    Each chunk may raise the same warning with other details, so only the first of each class is
    shown. A plain `UserWarning` has no class of its own, and only its exact repeats are dropped.

    Yields:
        The list of warnings so far. Afterwards it holds just those that were shown.
    """
    try:
        with warnings.catch_warnings(record=True, action="default") as caught:
            yield caught
    except TableError:
        raise
    except (ValueError, MemoryError) as error:
        advice = " Options are set with --set NAME=VALUE." if "=" in str(error) else ""
        raise ValueError(f"{table.name}: {error}{advice}") from None
    first: dict[object, warnings.WarningMessage] = {}
    for each in caught:
        first.setdefault(str(each.message) if each.category is UserWarning else each.category, each)
    caught[:] = first.values()
    for each in caught:
        say(f"warning: {each.message}")


@contextlib.contextmanager
def about_chunk(
    caught: list[warnings.WarningMessage], chunk: Chunk, inputs: InputColumns
) -> Iterator[None]:
    """Make errors and new warnings name a place in the file. The estimator named one in a chunk."""
    try:
        yield
    except RowError as error:
        place = f"{chunk.table.name}, row {chunk.rows[error.row]}"
        raise TableError(f"{place}: {error.complaint}") from None
    for each in caught:
        if isinstance(wild := each.message, WildRowWarning) and wild.what:
            place = chunk.where(wild.row, inputs.columns[wild.column])
            each.message = WildRowWarning(f"{chunk.table.name}, {place}: {wild.what}.")


def questions(
    adapter: Adapter,
    table: Table,
    others: list[int],
    owner: str | None,
    owner_name: str | None,
    caught: list[warnings.WarningMessage],
) -> Iterator[tuple[Chunk, Any, dict[str, Any]]]:
    """Read a table for prediction. At its end, warn of tasks or users that look like known ones.

    Args:
        adapter: The model.
        table: The table.
        others: The positions of the columns that have another role, such as the label.
        owner: The column that names each row's task or user, if there is one.
        owner_name: Or else the one task of all rows, if there is one.
        caught: The warnings that `about_table` holds back.

    Yields:
        A chunk, its inputs `X`, and the keywords `whose` for `model.predict(X, **whose)`.
    """
    owner_at, known, named = table.find(owner) if owner else None, adapter.owners, set[Any]()
    inputs = adapter.inputs(table, adapter.model, [owner_at, *others], extra_allowed=True)
    for chunk, X in adapter.read(inputs):
        ids = owners(chunk, owner_at, owner_name, known[:2])
        if len(named) < MOST_IDS_COMPARED:
            named.update([ids] if owner_at is None else ids)
        with about_chunk(caught, chunk, inputs):
            yield chunk, X, {} if ids is None else {adapter.owner: ids}
    if strangers := ordered(named.difference([None], known)):
        warn_of_lookalikes(plural(adapter.owner), known, [*known, *strangers])


def _batch_id(digest: str, roles: tuple[Any, ...], chunk_number: int) -> str:
    return f"{hashlib.sha256(f'{digest}{roles}'.encode()).hexdigest()[:24]}-{chunk_number}"


def learn_table(
    adapter: Adapter,
    inputs: InputColumns,
    arguments: Callable[[Chunk], dict[str, Any]],
    roles: tuple[Any, ...],
    again: bool,
) -> int:
    """Learn each chunk of a table that was not learned before, and say how new columns were read.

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
    table, digest = inputs.table, inputs.table.digest
    names_before, kinds_before = adapter.names(), adapter.kinds()
    learned = skipped = offered = 0
    with about_table(table) as caught:
        for number, chunk in enumerate(table.chunks()):
            given = arguments(chunk)
            batch_id = None if again else _batch_id(digest, roles, number)
            if batch_id in adapter.batches:
                skipped += len(chunk)
                continue
            with about_chunk(caught, chunk, inputs):
                adapter.model.partial_fit(**given, batch_id=batch_id)
            offered += len(chunk)
            learned += int(np.count_nonzero(given.get("sample_weight", np.ones(len(chunk)))))
    if skipped:
        rows = f"{counted(skipped, 'row')} of {table.name}"
        say(f"Skipped {rows}: they were already learned. --again learns them again.")
    elif not learned:
        raise ValueError(f"{table.name} has no rows" + " with a weight above zero" * bool(offered))
    for kind, names in adapter.names().items():
        warn_of_lookalikes(kind, names_before.get(kind, ()), names)
    if adapter.kinds() != kinds_before:
        say(adapter.kinds())
    return learned


def was_learned(adapter: Adapter, table: Table, label_at: int) -> bool:
    """Return whether `learn` or `adapt` took this very table, with any roles beside the label."""
    if not adapter.batches:
        return False
    digest, columns = table.digest, [None, *range(len(table.columns))]
    roles = [each for at in columns for each in [(label_at, at), (label_at, at, None)]]
    roles += [(label_at, None, str(task)) for task in getattr(adapter.model, "tasks_", ())]
    return any(_batch_id(digest, each, 0) in adapter.batches for each in roles)
