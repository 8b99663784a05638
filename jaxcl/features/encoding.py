"""Features from rows: the columns, and after them an indicator for each category and each gap.

A new indicator was zero in all earlier rows, so statistics can take it on exactly. A column of
categories is itself always zero, which keeps every column's position whatever it turns out to hold.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from jaxcl._core.codes import positions
from jaxcl._core.containers import container


def category_code(category: str) -> float:
    """Return the number that stands for a category in rows: 48 bits of a hash of its name."""
    digest = hashlib.blake2b(category.encode(errors="surrogatepass"), digest_size=6).digest()
    return float(int.from_bytes(digest))


# A column and a category. It is one in the rows that hold that category; or with None, a gap.
Indicator = tuple[int, str | None]


def _sorted(indicators: Iterable[Indicator]) -> tuple[Indicator, ...]:
    return tuple(sorted(set(indicators), key=lambda each: (each[0], each[1] or "")))


@container
class Encoding:
    """With no indicators, rows are their own features."""

    indicators: tuple[Indicator, ...] = ()
    blank: frozenset[int] = frozenset()  # columns that have had only gaps, and may hold anything
    fill: Mapping[int, float] = field(default_factory=dict)  # what stands in the gaps of numbers

    @staticmethod
    def of(X: np.ndarray, categories: Mapping[int, Mapping[float, str]]) -> "Encoding":
        """Just what some rows need. `categories` names the codes in some of their columns."""
        gaps = np.isnan(X)
        found = [(column, None) for column in np.flatnonzero(gaps.any(0)).tolist()]
        for column, names in categories.items():
            codes = np.unique(X[~gaps[:, column], column]).tolist()
            found += [(column, names[each]) for each in codes]
        return Encoding(
            _sorted(found), frozenset(np.flatnonzero(gaps.any(0) & gaps.all(0)).tolist())
        )

    @functools.cached_property
    def categories(self) -> dict[int, dict[str, int]]:
        """For each column of categories, each one's position among the indicators."""
        found: dict[int, dict[str, int]] = defaultdict(dict)
        for at, (column, category) in enumerate(self.indicators):
            if category is not None:
                found[column][category] = at
        return dict(found)

    @functools.cached_property
    def flags(self) -> dict[int, int]:
        """For each column that has had gaps, their indicator's position."""
        return {column: at for at, (column, name) in enumerate(self.indicators) if name is None}

    @property
    def filled(self) -> list[int]:
        """The columns of numbers that have had gaps."""
        return [column for column in self.flags if column not in self.categories]

    def joined(self, other: "Encoding") -> "Encoding":
        """For the rows of both, with this one's fill."""
        both = _sorted(self.indicators + other.indicators)
        return Encoding(both, self.blank & other.blank, self.fill)

    def renumbered(self, order: Sequence[int]) -> "Encoding":
        """For rows whose columns are taken in this order. The indicators keep theirs."""
        new = positions(order)
        return Encoding(
            tuple((new[column], category) for column, category in self.indicators),
            frozenset(new[column] for column in self.blank),
            {new[column]: value for column, value in self.fill.items()},
        )

    def places_in(self, old: "Encoding", width: int) -> np.ndarray:
        """Where each feature stands among those of another, or -1, for rows of this width."""
        known = {each: at for at, each in enumerate(old.indicators, width)}
        return np.array([*range(width), *(known.get(each, -1) for each in self.indicators)])

    def describe(self, feature: int, columns: Any) -> str:
        """How a message names a feature."""
        at = feature - columns.width
        return columns.describe(
            self.indicators[at][0] if 0 <= at < len(self.indicators) else feature
        )

    def features(self, X: np.ndarray, usual: np.ndarray | None = None) -> np.ndarray:
        """(rows, features). A gap is given the `usual` features, unless it has its own fill.

        A category that has no indicator is a gap.
        """
        if not self.indicators and usual is None:
            return X
        width = X.shape[1]
        usual = np.zeros(width + len(self.indicators)) if usual is None else usual.copy()
        usual[list(self.fill)] = list(self.fill.values())
        result, gaps = np.zeros((len(X), width + len(self.indicators))), np.isnan(X)
        result[:, :width] = np.where(gaps, usual[:width], X)
        for column, (codes, places) in self._codes.items():
            matches = X[:, column, None] == codes
            gaps[:, column], result[:, column] = ~matches.any(1), 0
            unflagged = gaps[:, column, None] & (column not in self.flags)
            result[:, width + places] = np.where(unflagged, usual[width + places], matches)
        for column, at in self.flags.items():
            result[:, width + at] = gaps[:, column]
        return result

    @functools.cached_property
    def _codes(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        return {
            column: (np.array([*map(category_code, own)]), np.array([*own.values()]))
            for column, own in self.categories.items()
        }

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Encoding, (self.indicators, self.blank, self.fill)

    def saved(self) -> dict[str, Any]:
        """What it adds to a model's saved state."""
        blank, fill = sorted(self.blank), sorted(self.fill.items())
        own = {"indicators": self.indicators, "blank": blank, "fill": fill}
        return {"encoding": own} if self.indicators else {}

    @staticmethod
    def loaded(state: Mapping[str, Any]) -> "Encoding":
        """That in a model's saved state."""
        if (own := state.get("encoding")) is None:
            return Encoding()
        indicators = tuple(tuple(each) for each in own["indicators"])
        return Encoding(indicators, frozenset(own["blank"]), dict(own["fill"]))
