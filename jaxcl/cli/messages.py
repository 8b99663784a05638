"""Errors and warnings that arise while a table goes through a model."""

import contextlib
import warnings
from collections.abc import Iterator

from jaxcl._host.terminal import say
from jaxcl.tables.readers import Table, TableError


@contextlib.contextmanager
def about_table(table: Table) -> Iterator[list[warnings.WarningMessage]]:
    """Name the table in an estimator's error, and hold the warnings back until the end.

    Each chunk may raise the same warning with other details, so only the first of each class is
    shown. A plain `UserWarning` has no class of its own, and only its exact repeats are dropped.

    Yields:
        The list of warnings so far. Afterwards it holds just those that were shown.
    """
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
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
