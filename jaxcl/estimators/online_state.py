"""All that an `OnlineClassifier` has learned: a stream, and what its columns and classes mean."""

import functools
import warnings
from dataclasses import replace
from typing import Self

import jax
import numpy as np

from jaxcl import online
from jaxcl._core.arrays import Tensor
from jaxcl._core.checks import require, settings_of
from jaxcl._core.codes import positions
from jaxcl._core.containers import array, checked, container, quick_replace
from jaxcl._core.padding import bucket, padded
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl.features.encoding import Encoding
from jaxcl.features.fill_codes import NO_SUMS, ColumnSums, find_gaps
from jaxcl.online.columns import LONGEST_WINDOW
from jaxcl.online.packed import PackedStream
from jaxcl.tables.rows import Rows, check_encodings, with_codes_as_gaps
from jaxcl.tables.schema import Schema

# The stream is float32, so each column is measured from its median over this many first rows. Then
# neither a far origin nor one wild value costs the column its digits.
OPENING_ROWS = 3
# A column may later lie far from there, as after a wild start. So at this row, and whenever the
# scales end a window after it, a column gets a new origin if its recent range is less than so many
# steps of float32.
FIRST_CHECK, FEWEST_STEPS = 32, 1000
# Each size of stream is compiled anew, so room is made in a few large steps.
FEWEST_CLASSES, CLASS_RATIO, FEWEST_COLUMNS = 4, 4, 16

SETTINGS = settings_of(online.Settings)


@container
class FeatureLayout:
    """Turns a table's rows into the stream's. The stream has the features in order of arrival.

    Attributes:
        columns: The table's columns.
        encoding: Its categories and gaps, each of which adds a feature.
        places: For each feature, its column in the stream.
        origin: What is subtracted from each column of the stream. NaN until it has had a value.
        opening: The first rows, until there are enough of them to fix the origin. Then None.
    """

    columns: Schema
    encoding: Encoding
    places: np.ndarray = array(None, kind="i", low=0)
    origin: np.ndarray = array("places", gaps=True)
    opening: np.ndarray | None = array(None, "places", gaps=True)

    @property
    def known_encoding(self) -> Encoding | None:
        """The encoding, or None if no row has come, as when classes were only declared."""
        return None if self.opening is not None and len(self.opening) == 0 else self.encoding

    @property
    def usual(self) -> np.ndarray:
        """Each feature's value in a gap. A number stays NaN, for the stream to fill."""
        return np.r_[np.full(self.columns.width, np.nan), np.zeros(len(self.encoding.indicators))]

    @functools.cached_property
    def has_origin(self) -> bool:
        """Whether every column's origin is fixed."""
        return self.opening is None and not np.isnan(self.origin).any()

    def with_features(self, rows: Rows, sparse: bool) -> Self:
        """Return a layout that has any new columns, categories and gaps of these rows.

        Unless the rows are `sparse`, a new column will be measured from its first value.
        """
        columns, old = rows.schema, self.columns.count
        is_plain = not (rows.categories or rows.has_gaps or self.encoding.blank)
        if len(rows.X) == 0 or (is_plain and columns is self.columns):
            return self
        needed, new = rows.encoding(self.encoding), range(old, columns.count)
        undecided = new if self.known_encoding else range(columns.count)
        known = replace(self.encoding, blank=self.encoding.blank.union(undecided))
        check_encodings(columns, known, needed)
        encoding = known.joined(needed)
        before = np.insert(encoding.places_in(known, self.columns.width), [old] * len(new), -1)
        places, count = np.append(self.places, -1)[before], len(before)
        places[before < 0] = np.arange(len(self.places), count)
        opening = None if self.opening is None else padded(self.opening.T, count).T
        origin = padded(self.origin, count).copy()
        origin[places[[x for x in new if not sparse or x in encoding.blank]]] = np.nan
        origin[places[list(encoding.categories)]] = 0
        wider = replace(self, columns=columns, encoding=encoding, places=places)
        return replace(wider, origin=origin, opening=opening)

    def in_stream_order(self, features: Tensor) -> Tensor:
        """Put the columns of NumPy or JAX features (rows, features) in the stream's order."""
        may_differ = self.encoding.indicators or self.columns.text
        return features[:, self.places.argsort()] if may_differ else features

    def centred(self, X: np.ndarray) -> np.ndarray:
        """Return rows as the stream takes them."""
        # The origin is rounded as X is, so that a constant column does not seem to have changed.
        return self._placed(X) - self.origin.astype(X.dtype, copy=False)

    def centred_to_learn(self, X: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the layout after these rows have helped to set the origin, and the centred rows.

        A row that comes before the origin is fixed is taken to lie on it.
        """
        if self.has_origin:
            return self, self.centred(X)
        X, origin, opening, early = self._placed(X), self.origin, None, 0
        if self.opening is not None:
            first = np.vstack([self.opening, X[: OPENING_ROWS - len(self.opening)]])
            with warnings.catch_warnings(action="ignore"):  # A column may have only gaps.
                origin = np.nanmedian(first, 0) if len(first) else origin
            opening = first if len(first) < OPENING_ROWS else None
            early = OPENING_ROWS - 1 - len(self.opening)
        if len(X):
            first_values = X[np.isnan(X).argmin(0), range(len(origin))]
            first_values[first_values == 1] = 0  # A flag that is new has been zero until now.
            origin = np.where(np.isnan(origin), first_values, origin)
        centred = X - origin
        centred[:early] = 0
        return replace(self, origin=origin, opening=opening), centred

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        self.encoding.check_columns(self.columns.count)
        check_encodings(self.columns, self.encoding)
        features = range(self.columns.width + len(self.encoding.indicators))
        require(sorted(self.places) == list(features), "its places are not its features'")
        opening = () if self.opening is None else self.opening
        gaps = np.flatnonzero(np.isnan([self.origin, *opening])[:, self.places].any(0))
        require(set(gaps) <= set(self.encoding.flags), "its origin holds NaN")
        require(len(opening) < OPENING_ROWS, "it has too many opening rows")

    def _placed(self, X: np.ndarray) -> np.ndarray:
        """Return the features in the stream's order, with NaN for a gap among numbers."""
        X = self.encoding.features(X, self.usual) if self.encoding.indicators else X
        return self.in_stream_order(X)


@container
class OnlineState(FeatureLayout):
    """All that an `OnlineClassifier` has learned: a layout, and the stream that it feeds.

    Attributes:
        settings: The settings that learning began with.
        numbers: Each label's class number in the stream, which counts them in order of arrival.
        stream: The learner's state, with room for more classes and columns.
        sums: What the fill codes are judged by.
        spellings: The unusual spellings of categories, which an exported file must be told.
    """

    settings: online.Settings = checked(SETTINGS)
    numbers: dict[Id, int]
    stream: PackedStream
    sums: ColumnSums
    spellings: frozenset[str] = frozenset()

    @staticmethod
    def first(settings: online.Settings, rows: Rows, labels: list[Id], delay: int) -> "OnlineState":
        """Return a state that has learned nothing, and is ready for these rows and labels."""
        encoding, numbers = rows.encoding(None), positions(dict.fromkeys(labels))
        count = rows.schema.width + len(encoding.indicators)
        _check_limits(settings, count, len(numbers), delay)
        opening = None if settings.fixed_scales else np.zeros((0, count))
        layout = rows.schema, encoding, np.arange(count), np.zeros(count), opening
        classes = bucket(len(numbers), FEWEST_CLASSES, CLASS_RATIO)
        start = online.init(max(count, 1), classes, settings, delay=delay, dtype=np.float32)
        spellings = frozenset[str]().union(*rows.spellings)
        return OnlineState(*layout, settings, numbers, PackedStream(start), NO_SUMS, spellings)

    @property
    def classes(self) -> list[Id]:
        """The labels, sorted."""
        return ids.ordered(self.numbers)

    def numbers_of(self, labels: list[Id]) -> list[int]:
        """Return each label's class number."""
        return [self.numbers[label] for label in labels]

    def detached(self, classes: int) -> online.State:
        """Return the stream's state, with room for this many classes, to go on without this layout.

        The stream has had the opening rows only as zeros, so it is now told their range.
        """
        state = online.grow(self.stream.state, self.stream.columns, classes)
        if self.opening is not None:
            scales, first = state.scales, np.nan_to_num(self.opening - self.origin)
            scales.low[: len(self.origin)] = first.min(0, initial=0)
            scales.high[: len(self.origin)] = first.max(0, initial=0)
        return state

    def with_room(self, rows: Rows, labels: list[Id], delay: int, sparse: bool) -> "OnlineState":
        """Return a state that is ready for these rows and labels, and has this delay."""
        state, stream = self.with_features(rows, sparse), self.stream
        if rows.spellings:
            state = replace(state, spellings=self.spellings.union(*rows.spellings))
        if state is self and delay == stream.delay and self.numbers.keys() >= set(labels):
            return self
        numbers, used = positions(self.numbers | dict.fromkeys(labels)), len(state.places)
        _check_limits(self.settings, used, len(numbers), delay)
        is_wider = used > len(self.places)
        if is_wider or len(numbers) > stream.classes or delay != stream.delay:
            columns = stream.columns if used <= stream.columns else bucket(used, FEWEST_COLUMNS)
            classes = bucket(len(numbers), stream.classes, CLASS_RATIO)
            old = jax.device_get(stream.state.delayed(delay))
            stream = PackedStream(online.grow(old, columns, classes, used * is_wider), stream.log)
        return replace(state, numbers=numbers, stream=stream)

    def with_row(self, X: np.ndarray, label: Id, weight: float, sums: ColumnSums) -> "OnlineState":
        """Return the state after one more row (1, width). It must have room, and be in `sums`."""
        state, X = self._with_near_origin(X).centred_to_learn(X)
        stream = state.stream.with_row(X[0], self.numbers[label], weight)
        return quick_replace(state, stream=stream, sums=sums)

    def with_rows(self, X: np.ndarray, y: np.ndarray) -> tuple["OnlineState", np.ndarray]:
        """Return the state after some rows, and the class that was predicted for each, or -1."""
        state, predictions, start, before = self, np.empty(len(y), int), 0, self.stream.log.rows
        while start < len(y):  # The rows are cut wherever the origins are due to be checked.
            own = slice(start, start := _next_check(before + start + 1) - before)
            state, rows = state._with_near_origin(X[own][:1]).centred_to_learn(X[own])
            stream, predictions[own] = state.stream.with_rows(rows, y[own])
            state = quick_replace(state, stream=stream)
        return state, predictions

    def _with_near_origin(self, X: np.ndarray) -> "OnlineState":
        """If a check is due, make the row X the origin of each column that is losing digits."""
        rows = self.stream.log.rows
        if rows % FIRST_CHECK or rows != _next_check(rows) or self.settings.fixed_scales:
            return self
        stream, row, used = self.stream.state, self._placed(X)[0], len(self.origin)
        scales, offsets = stream.scales, (row - self.origin).astype(np.float32)
        width = np.maximum(scales.high[:used], offsets) - np.minimum(scales.low[:used], offsets)
        is_coarse = (offsets != 0) & (width < FEWEST_STEPS * np.spacing(abs(offsets)))
        if not is_coarse.any():
            return self
        stream = stream.shifted(padded(np.where(is_coarse, offsets, 0), stream.columns))
        origin = np.where(is_coarse, row, self.origin)
        return replace(self, origin=origin, stream=PackedStream(stream, self.stream.log))

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        super().check()
        stream, numbers = self.stream.state, list(self.numbers.values())
        settings = SETTINGS.check("its settings", stream.design.settings)
        _check_limits(settings, stream.columns, stream.classes, stream.delay)
        is_numbered = numbers == list(range(len(numbers))) and None not in self.numbers
        require(is_numbered and 0 < len(numbers) <= stream.classes, "its classes do not fit")
        require(len(self.places) <= stream.columns, "its columns do not fit")
        require(len(self.sums.sums) == self.columns.count, "its sums do not fit")


def without_fill_codes(rows: Rows, sums: ColumnSums, learn: bool) -> tuple[Rows, ColumnSums]:
    """Turn the fill codes that stand for gaps into gaps, and warn of them.

    If the rows are to be learned, their other values first join the sums, which are also returned.
    """
    X = rows.X[:, : rows.schema.count] if rows.schema.text else rows.X  # without embeddings
    cells, [sums] = find_gaps(X, [sums], learned=[slice(None)] * learn)
    return with_codes_as_gaps(rows, cells), sums


def _next_check(rows: int) -> int:
    """Return the least number of rows, from `rows` on, after which the origins are checked."""
    if rows > LONGEST_WINDOW:
        return rows + -rows % LONGEST_WINDOW
    return max(1 << (rows - 1).bit_length(), FIRST_CHECK)


def _check_limits(settings: online.Settings, columns: int, classes: int, delay: int) -> None:
    every_feature = settings.features * len(settings.noises)
    check_limit("all filters' features", every_feature, "Take fewer noises or features.")
    check_limit("features", columns, "Reduce them first, as with a random projection.")
    check_limit("online classes", classes, "ContinualClassifier takes more.")
    check_limit("delay", delay, "The model keeps that many rows.")
