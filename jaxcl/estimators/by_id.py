"""The one store of states by id."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from rpds import HashTrieMap

from jaxcl._host.ids import Id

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
        numbered = {key: (i, value) for i, (key, value) in enumerate(dict(entries).items())}
        self._entries: HashTrieMap[Id, tuple[int, T]] = HashTrieMap(numbered)
        self._arrivals = len(numbered)

    def updated(self, changes: Mapping[Id, T]) -> Self:
        """Return a copy with these entries added or replaced."""
        numbered = {
            key: (self._entries.get(key, (arrival, None))[0], value)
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

    def items(self) -> Any:
        """Return the ids with their states, in order of arrival."""
        entries = sorted(self._entries.items(), key=lambda entry: entry[1][0])
        return {key: value for key, (_, value) in entries}.items()

    def values(self) -> Any:
        """Return the states, in order of arrival."""
        return [value for _, value in self.items()]

    def __getitem__(self, key: Id) -> T:
        return self._entries[key][1]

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
