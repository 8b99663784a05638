"""How `predict` and `evaluate` put a table's rows to a model, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

from jaxcl._host.ids import ordered
from jaxcl.cli.adapters import Adapter
from jaxcl.tables.inputs import InputColumns
from jaxcl.tables.readers import Chunk
from jaxcl.tables.roles import owners, warn_of_lookalikes

MOST_IDS_COMPARED = 100_000  # for a warning. Past this, memory would grow with the rows.


def questions(
    adapter: Adapter, inputs: InputColumns, owner_at: int | None, owner_name: str | None
) -> Iterator[tuple[Chunk, Any, dict[str, Any]]]:
    """Read a table for prediction. At its end, warn of tasks or users that look like known ones.

    Args:
        adapter: The model.
        inputs: The table's input columns.
        owner_at: The position of the column that names each row's task or user, if there is one.
        owner_name: Or else the one task of all rows, if there is one.

    Yields:
        A chunk, its inputs `X`, and the keywords `whose` for `model.predict(X, **whose)`.
    """
    known, named = adapter.owners, set[Any]()
    for chunk in inputs.table.chunks():
        X, ids = adapter.read(inputs, chunk), owners(chunk, owner_at, owner_name, known[:2])
        if len(named) < MOST_IDS_COMPARED:
            named.update([ids] if owner_at is None else ids)
        yield chunk, X, {} if ids is None else {adapter.owner: ids}
    if strangers := ordered(named.difference([None], known)):
        warn_of_lookalikes(f"{adapter.owner}s", known, [*known, *strangers])
