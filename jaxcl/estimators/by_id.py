"""The one store of states by id, and the state of an estimator that is built on it.

This file does not import scikit-learn, so that reading a saved model need not.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from rpds import HashTrieMap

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
        numbered = {key: (i, key, value) for i, (key, value) in enumerate(dict(entries).items())}
        self._entries: HashTrieMap[Id, tuple[int, Id, T]] = HashTrieMap(numbered)
        self._arrivals = len(numbered)

    def updated(self, changes: Mapping[Id, T]) -> Self:
        """Return a copy with these entries added or replaced."""
        numbered = {
            key: (*self._entries.get(key, (arrival, key))[:2], value)
            for arrival, (key, value) in enumerate(changes.items(), self._arrivals)
        }
        return self._with(self._entries.update(numbered), self._arrivals + len(changes))

    def without(self, gone: Iterable[Id]) -> Self:
        """Return a copy that lacks these ids."""
        entries = self._entries
        for key in gone:
            entries = entries.discard(key)
        return self._with(entries, self._arrivals)

    def examples(self) -> list[Id]:
        """Return enough ids to show whether they are text or numbers: two, as one may be None."""
        return list(itertools.islice(self._entries, 2))

    def own(self, keys: Iterable[Id]) -> Iterator[Id]:
        """Yield the store's own objects for these ids, so that keeping them takes no new memory."""
        return (self._entries[key][1] for key in keys)

    def in_any_order(self) -> Iterator[T]:
        """Yield the states one by one, for a search that may stop early."""
        return (value for _, _, value in self._entries.values())

    def get_each(self, keys: Iterable[Id], default: T) -> list[T]:
        """Return the state of each id, or `default` for an id that has none."""
        return [entry[2] if entry else default for entry in map(self._entries.get, keys)]

    def items(self) -> Any:
        """Return the ids with their states, in order of arrival."""
        pairs: Any = self._entries.__reduce__()[1][0]  # Its iterators are seven times as slow.
        entries = sorted((entry for _, entry in pairs), key=operator.itemgetter(0))
        return {key: value for _, key, value in entries}.items()

    def values(self) -> Any:
        """Return the states, in order of arrival."""
        return [value for _, value in self.items()]

    def __getitem__(self, key: Id) -> T:
        return self._entries[key][2]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Id]:
        return (key for key, _ in self.items())

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self.items()),)

    def _with(self, entries: Any, arrivals: int) -> Self:
        new = object.__new__(type(self))
        new._entries, new._arrivals = entries, arrivals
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
