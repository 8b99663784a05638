"""The one store of states by id, and the state of an estimator that is built on it.

This file does not import scikit-learn, so that reading a saved model need not.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from rpds import HashTrieMap, List

from jaxcl._core.checks import NONE, instance
from jaxcl._core.containers import checked, container
from jaxcl._host.ids import Id, check_kinds
from jaxcl.tables.schema import Schema

T = TypeVar("T")


class ById(Mapping[Id, T]):
    """A dict that never changes, and lists its ids in their order of arrival.

    A changed copy shares all that was not touched. So updating one user of a million is quick, and
    other threads can go on reading the old store meanwhile.

    >>> users = ById({"bo": 1})
    >>> dict(users.updated({"ann": 5, "bo": 2})), dict(users)
    ({'bo': 2, 'ann': 5}, {'bo': 1})
    """

    def __init__(self, entries: Mapping[Id, T] | Iterable[tuple[Id, T]] = ()) -> None:
        given = dict(entries)
        self._entries = HashTrieMap({key: (key, value) for key, value in given.items()})
        self._newest_first: List[Id] = List(list(given)[::-1])  # The map has no order.

    def updated(self, changes: Mapping[Id, T]) -> Self:
        """Return a copy with these entries added or replaced."""
        entries, order = self._entries, self._newest_first
        for key, value in changes.items():
            if (old := entries.get(key)) is None:
                order = order.push_front(key)
            entries = entries.insert(key, (old[0] if old else key, value))
        return self._with(entries, order)

    def without(self, gone: Iterable[Id]) -> Self:
        """Return a copy that lacks these ids."""
        gone = set(gone)
        entries = functools.reduce(HashTrieMap.discard, gone, self._entries)
        return self._with(entries, List([key for key in self._newest_first if key not in gone]))

    def examples(self) -> list[Id]:
        """Return enough ids to show whether they are text or numbers: two, as one may be None."""
        return list(itertools.islice(self._newest_first, 2))

    def own(self, keys: Iterable[Id]) -> Iterator[Id]:
        """Yield the store's own objects for these ids, so that keeping them takes no new memory."""
        return (self._entries[key][0] for key in keys)

    def get_each(self, keys: Iterable[Id], default: T) -> list[T]:
        """Return the state of each id, or `default` for an id that has none."""
        return [entry[1] if entry else default for entry in map(self._entries.get, keys)]

    def __getitem__(self, key: Id) -> T:
        return self._entries[key][1]

    def __iter__(self) -> Iterator[Id]:
        return reversed(list(self._newest_first))

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _with(self, entries: Any, newest_first: Any) -> Self:
        new = object.__new__(type(self))
        new._entries, new._newest_first = entries, newest_first
        return new


@container
class Roster:
    """The state of a `PerIdEstimator`. Subclass it to add what all users or series share.

    Attributes:
        options: The checked options that learning began with, and that only `fit` can change.
        columns: The `Schema` of the input, or None if the input has no columns.
        members: The state of each user or series.
    """

    options: dict[str, Any]
    columns: Any = checked(instance(Schema, "a schema") | NONE)
    members: ById[Any]

    def check(self) -> None:
        """Refuse a file whose ids are of several kinds."""
        check_kinds("its ids", self.members)
