"""Where a table's features stand in a stream, and what they are counted from."""

import warnings
from typing import NamedTuple

import numpy as np

from jaxcl._core.padding import padded
from jaxcl.features.encoding import Encoding
from jaxcl.tables.rows import check_encodings
from jaxcl.tables.schema import Schema

# The stream is float32, so a column is counted from its median over this many first rows. Then
# neither a far origin nor one wild value costs it its digits.
OPENING_ROWS = 3


class Layout(NamedTuple):
    """A stream's columns are the features in their order of arrival."""

    columns: Schema
    encoding: Encoding
    places: np.ndarray  # (features,) each one's column in the stream
    origin: np.ndarray  # (features,) in the stream's order; NaN until a column has a value
    opening: np.ndarray | None  # the rows so far, until there are enough to fix the origin

    @staticmethod
    def first(columns: Schema, encoding: Encoding, centred: bool) -> "Layout":
        """Before any row."""
        count = columns.width + len(encoding.indicators)
        opening = np.zeros((0, count)) if centred else None
        return Layout(columns, encoding, np.arange(count), np.zeros(count), opening)

    @property
    def is_unused(self) -> bool:
        """Whether no row has come, as when classes were only declared."""
        return self.opening is not None and len(self.opening) == 0

    def with_room(self, columns: Schema, needs: Encoding, sparse: bool) -> "Layout":
        """For rows that may have more columns, categories or gaps.

        Unless it is `sparse`, a new column is counted from its first value.
        """
        if columns == self.columns and not needs.indicators and not self.encoding.blank:
            return self
        old, new = self.columns.count, range(self.columns.count, columns.count)
        known = Encoding(
            self.encoding.indicators,
            self.encoding.blank.union(range(columns.count) if self.is_unused else new),
        )
        check_encodings(columns, known, needs)
        encoding = known.joined(needs)
        before = np.insert(encoding.places_in(known, self.columns.width), [old] * len(new), -1)
        places, count = self.places[before], len(before)
        places[before < 0] = np.arange(len(self.places), count)
        opening = None if self.opening is None else padded(self.opening.T, count).T
        origin = padded(self.origin, count).copy()
        origin[places[[x for x in new if not sparse or x in encoding.blank]]] = np.nan
        origin[places[list(encoding.categories)]] = 0
        return Layout(columns, encoding, places, origin, opening)

    def centred(self, X: np.ndarray) -> np.ndarray:
        """Rows as the stream takes them."""
        # In float32's own rounding, a constant column does not seem to have changed.
        return self._placed(X) - self.origin.astype(X.dtype)

    def centring(self, X: np.ndarray) -> tuple["Layout", np.ndarray]:
        """The same for rows that are learned. Those from before the origin is fixed lie on it."""
        if self.opening is None and not np.isnan(self.origin.sum()):
            return self, self.centred(X)
        X, origin, opening, early = self._placed(X), self.origin, None, 0
        if self.opening is not None:
            first = np.vstack([self.opening, X[: OPENING_ROWS - len(self.opening)]])
            with warnings.catch_warnings(action="ignore"):  # A column may have only gaps.
                origin = np.nanmedian(first, 0) if len(first) else origin
            opening = first if len(first) < OPENING_ROWS else None
            early = OPENING_ROWS - 1 - len(self.opening)
        if len(X):
            first = X[np.isnan(X).argmin(0), range(len(origin))]
            first[first == 1] = 0  # A flag that is new has been zero.
            origin = np.where(np.isnan(origin), first, origin)
        centred = X - origin
        centred[:early] = 0
        return self._replace(origin=origin, opening=opening), centred

    def _placed(self, X: np.ndarray) -> np.ndarray:
        """Features in the stream's order, with NaN for a gap among numbers."""
        if count := len(self.encoding.indicators):
            X = self.encoding.features(X, np.r_[np.full(X.shape[1], np.nan), np.zeros(count)])
        return X[:, self.places.argsort()] if count or self.columns.text else X
