"""A dict that never changes, and is cheap to copy with a few changes."""

import itertools
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

from jaxcl._host.ids import Id

T = TypeVar("T")


class Ledger(Mapping[Id, T]):
    """Copies share the settled entries, so a change costs about the square root of their number."""

    def __init__(self, settled: Mapping[Id, T] = {}) -> None:
        self._settled, self._size = dict(settled.items()), len(settled)
        self._recent: dict[Id, T] = {}

    def updated(self, changes: Mapping[Id, T]) -> "Ledger[T]":
        """A copy with these entries."""
        new: Ledger[T] = Ledger()
        new._settled, new._recent = self._settled, {**self._recent, **changes}
        new._size = self._size + sum(key not in self for key in changes)
        if len(new._recent) ** 2 > 4 * len(new._settled):
            new._settled, new._recent = new._whole(), {}
        return new

    def get(self, key: Id, default: Any = None) -> Any:
        """As a dict's."""
        return self._recent[key] if key in self._recent else self._settled.get(key, default)

    def items(self) -> ItemsView[Id, T]:
        """In order of arrival."""
        return self._whole().items()

    def values(self) -> ValuesView[T]:
        """In order of arrival."""
        return self._whole().values()

    def __getitem__(self, key: Id) -> T:
        return self._recent[key] if key in self._recent else self._settled[key]

    def __contains__(self, key: object) -> bool:
        return key in self._recent or key in self._settled

    def __iter__(self) -> Iterator[Id]:
        newcomers = itertools.filterfalse(self._settled.__contains__, self._recent)
        return itertools.chain(self._settled, newcomers)

    def __len__(self) -> int:
        return self._size

    def _whole(self) -> dict[Id, T]:
        return self._settled | self._recent
