"""Turn rows into features: the columns, followed by an *indicator* for each category and each gap.

A new indicator was zero in all earlier rows, so statistics can take it on exactly. A column of
categories is itself always zero, which keeps every column's position whatever it turns out to hold.

A fill code, such as -9999, may have an indicator too. It is then encoded as a gap that has this
further mark, so that the statistics can later be read with the code as a gap or as a number.
"""

import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from jaxcl._core.arrays import Tensor, matmul, namespace
from jaxcl._core.checks import require
from jaxcl._core.codes import positions
from jaxcl._core.containers import LARGEST, container
from jaxcl.features.fill_codes import Code, holds

# A column, and what it holds where the feature is 1: a category, a fill code, or for None a gap.
Indicator = tuple[int, str | float | None]


def category_code(category: str) -> float:
    """Return the number that stands for a category in rows: 48 bits of a hash of its name."""
    digest = hashlib.blake2b(category.encode(errors="surrogatepass"), digest_size=6).digest()
    return float(int.from_bytes(digest))


def with_random_features(X: Tensor, projection: Tensor | None) -> Tensor:
    """Append the ReLU features of a random projection to rows, if there is a projection."""
    if projection is None:
        return X
    xp = namespace(X, projection)
    return xp.hstack([X, xp.maximum(matmul(X.astype(projection.dtype), projection), 0)])


def _sorted(indicators: Iterable[Indicator]) -> tuple[Indicator, ...]:
    return tuple(sorted(set(indicators), key=lambda x: (x[0], type(x[1]) is float, x[1] or "")))


@container
class Encoding:
    """The categories and gaps that a model knows. Without any, rows are their own features.

    Attributes:
        indicators: The features that follow the columns.
        blank: The columns that have had only gaps, and so may yet hold numbers or categories.
        fill: For columns of numbers, the value that is put in their gaps.
    """

    indicators: tuple[Indicator, ...] = ()
    blank: frozenset[int] = frozenset()
    fill: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def of(X: np.ndarray, categories: Mapping[int, Mapping[float, str]]) -> "Encoding":
        """Return just what some rows need. `categories` names the codes in some columns."""
        gaps = np.isnan(X)
        found: list[Indicator] = [(column, None) for column in np.flatnonzero(gaps.any(0)).tolist()]
        for column, names in categories.items():
            found += [(column, names[code]) for code in np.unique(X[~gaps[:, column], column])]
        blank = np.flatnonzero(gaps.any(0) & gaps.all(0))
        return Encoding(_sorted(found), frozenset(blank.tolist()))

    def check_columns(self, count: int) -> None:
        """Refuse a file's encoding unless it makes sense for this many columns."""
        require(len({*self.indicators}) == len(self.indicators), "its indicators repeat")
        for column, category in self.indicators:
            is_sound = type(column) is int and 0 <= column < count
            is_sound &= isinstance(category, str | float | None)
            require(is_sound, "an indicator is of no column")
        coded = (column for column, _ in self.fill_codes)
        require({*self.fill, *self.blank, *coded} <= {*self.filled}, "its gaps have no flags")
        require(all(abs(x) <= LARGEST for x in self.fill.values()), "its gaps' fill is not finite")

    @functools.cached_property
    def categories(self) -> dict[int, dict[str, int]]:
        """For each column of categories, each category's position among the indicators."""
        found: dict[int, dict[str, int]] = {}
        for at, (column, category) in enumerate(self.indicators):
            if isinstance(category, str):
                found.setdefault(column, {})[category] = at
        return found

    @functools.cached_property
    def flags(self) -> dict[int, int]:
        """For each column that has had gaps, the position of the indicator that marks them."""
        return {column: at for at, (column, name) in enumerate(self.indicators) if name is None}

    @functools.cached_property
    def fill_codes(self) -> dict[Code, int]:
        """For each column and fill code, the position of the indicator that marks it."""
        pairs = enumerate(self.indicators)
        return {(column, code): at for at, (column, code) in pairs if isinstance(code, float)}

    @property
    def filled(self) -> list[int]:
        """The columns of numbers that have had gaps."""
        return [column for column in self.flags if column not in self.categories]

    def joined(self, other: "Encoding") -> "Encoding":
        """Return the encoding for the rows of both, with this one's fill."""
        both = _sorted(self.indicators + other.indicators)
        return Encoding(both, self.blank & other.blank, self.fill)

    def with_fill_codes(self, codes: Collection[Code]) -> "Encoding":
        """Return the encoding that marks these columns' codes, and no others."""
        others = [each for each in self.indicators if each not in self.fill_codes]
        flags = [(column, None) for column, _ in codes]
        return replace(self, indicators=_sorted([*others, *flags, *codes]))

    def renumbered(self, order: Sequence[int]) -> "Encoding":
        """Return the encoding for rows whose columns are taken in this order."""
        new = positions(order)
        return Encoding(
            tuple((new[column], category) for column, category in self.indicators),
            frozenset(new[column] for column in self.blank),
            {new[column]: value for column, value in self.fill.items()},
        )

    def places_in(self, old: "Encoding", width: int) -> np.ndarray:
        """Return where each feature stands in another encoding of `width` columns, or -1."""
        known = {each: at for at, each in enumerate(old.indicators, width)}
        return np.array([*range(width), *(known.get(each, -1) for each in self.indicators)], int)

    def features(self, X: np.ndarray, usual: np.ndarray | None = None) -> np.ndarray:
        """Encode rows. A category that has no indicator counts as a gap.

        Args:
            X: (rows, columns), with NaN for a gap and `category_code` for a category.
            usual: (features,) what stands in for a gap of a kind that was never learned.
        """
        if not self.indicators and usual is None:
            return X
        width, X = X.shape[1], X.astype(float)
        for column, (codes, places) in self._lookups.items():
            nearest = np.minimum(codes.searchsorted(X[:, column]), len(codes) - 1)
            X[:, column] = np.where(codes[nearest] == X[:, column], places[nearest], np.nan)
        marks = {at: holds(X[:, column], code) for (column, code), at in self.fill_codes.items()}
        for (column, _), at in self.fill_codes.items():
            X[marks[at], column] = np.nan
        result = self.encoded(X, self.in_gaps(width, usual))
        for at, is_marked in marks.items():
            result[:, width + at] = is_marked
        return result

    def encoded(self, X: Tensor, in_gaps: np.ndarray) -> Tensor:
        """Do as `features`, in NumPy or JAX.

        In X, every kind of gap is already NaN, and a category is its position among the indicators.
        """
        xp, width = namespace(X), X.shape[1]
        gaps, matches = xp.isnan(X), X[:, self._sources] == self._matched
        if self.categories:
            X = X * (np.bincount([*self.categories], minlength=width) == 0)
        columns = xp.where(gaps, in_gaps[:width], X)
        return xp.hstack([columns, xp.where(gaps[:, self._sources], in_gaps[width:], matches)])

    def in_gaps(self, width: int, usual: np.ndarray | None) -> np.ndarray:
        """Return each feature's value where its column has a gap."""
        values = np.zeros(width + len(self.indicators)) if usual is None else usual.astype(float)
        values[list(self.fill)], values[list(self.categories)] = list(self.fill.values()), 0
        for column, at in self.flags.items():  # Of such a column's indicators, only the flag is 1.
            values[width:][self._sources == column] = 0
            values[width + at] = 1
        return values

    @functools.cached_property
    def _sources(self) -> np.ndarray:
        return np.array([column for column, _ in self.indicators], int)

    @functools.cached_property
    def _matched(self) -> np.ndarray:
        """The number that sets each indicator: a category's position, or else NaN, for none."""
        is_category = [isinstance(name, str) for _, name in self.indicators]
        return np.where(is_category, np.arange(len(is_category)), np.nan)

    @functools.cached_property
    def _lookups(self) -> dict[int, np.ndarray]:
        """For each column of categories, their codes in rising order, and their positions."""
        return {
            column: np.array(sorted((category_code(name), at) for name, at in own.items())).T
            for column, own in self.categories.items()
        }
