"""What the kernel rule learns beside the columns' statistics: those of the rows' Fourier features.

The map needs the columns' scales, so the first rows wait as they are until enough have come.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jaxcl._host import ids
from jaxcl.features import FourierMap, fourier_map
from jaxcl.features.encoding import Encoding, category_code
from jaxcl.stats import editing
from jaxcl.stats.batch import Batch, Expansion
from jaxcl.stats.budget import Budget
from jaxcl.stats.sample import Cell, Sample
from jaxcl.stats.store import Store
from jaxcl.stats.view import View
from jaxcl.tables.schema import Schema

FIRST_ROWS = 4000
FEATURES = 3072  # unless `random_features` says otherwise
FEATURES_FOR_A_ROW, FEWEST_FEATURES = 8, 256  # while rows wait: more would only be slower
EVERY_ROW = sys.maxsize


@dataclass(frozen=True)
class Lifted:
    """Either rows are `waiting`, or there is a `map` and a `store` of one fold."""

    count: int  # `random_features`, as it was given
    seed: int
    waiting: Sample = field(default_factory=lambda: Sample(EVERY_ROW))
    map: FourierMap | None = None
    store: Store | None = None

    @property
    def size(self) -> int:
        """Its bytes."""
        return self.waiting.size + (self.store.size(self.store.counts()) if self.store else 0)

    def map_for(
        self, plain: Store, columns: Schema, encoding: Encoding, count: int | None = None
    ) -> FourierMap:
        """Its map, or the one that the rows with these statistics would give."""
        if self.map is not None:
            return self.map
        view = View(plain, ids.ordered({key[2] for key in plain.parts}))
        varies, scale = view.gain > 0, view.scale.astype(float)
        # A column that has not varied yet may be in any unit. Pixels at least share one.
        scale = np.where(varies, scale, np.median(scale[varies]) if varies.any() else 1)
        width, count = columns.width, count or self.count or FEATURES
        owners = [*range(width), *(column for column, _ in encoding.indicators)]
        centre, variances = view.centre[:width].copy(), view.moments.variances
        centre[list(encoding.fill)] = list(encoding.fill.values())
        variances = np.bincount(owners, variances).astype(variances.dtype)
        return fourier_map(centre, scale[:width], variances, count, self.seed, columns.names)

    def for_now(
        self, plain: Store, columns: Schema, encoding: Encoding, budget: Budget
    ) -> "Lifted":
        """With a map, which if rows still wait serves only until more come."""
        enough = max(FEATURES_FOR_A_ROW * self.waiting.rows, FEWEST_FEATURES)
        count = min(self.count or FEATURES, enough)
        return self.fixed(self.map_for(plain, columns, encoding, count), encoding, budget)

    def fixed(self, feature_map: FourierMap, encoding: Encoding, budget: Budget) -> "Lifted":
        """With this map for good, and no rows."""
        if self.map is not None:
            if not self.map.equals(feature_map):
                raise ValueError(
                    "the kernel rule's feature maps differ. To share one, give every model, the "
                    "first one too, feature_map=first.feature_map_ or jaxcl learn --map-of FIRST."
                )
            return self
        store = Store(feature_map.width + len(encoding.indicators), 1, "cell", 1)
        empty = Lifted(self.count, self.seed, Sample(), feature_map, store)
        return (
            empty._absorbed(self.waiting.as_batch(), encoding, budget)
            if self.waiting.cells
            else empty
        )

    def learn(
        self, batch: Batch, plain: Store, columns: Schema, encoding: Encoding, budget: Budget
    ) -> "Lifted":
        """Add some rows, which the `plain` store has learned already."""
        if self._waits(plain):
            return replace(self, waiting=self.waiting.learn(batch))
        fixed = self.fixed(self.map_for(plain, columns, encoding), encoding, budget)
        return fixed._absorbed(batch, encoding, budget)

    def merge(
        self, other: "Lifted", plain: Store, columns: Schema, encoding: Encoding, budget: Budget
    ) -> "Lifted":
        """Add another's rows, which the `plain` store has merged already."""
        if self._waits(plain) and other.map is None:
            return replace(self, waiting=self.waiting.merge(other.waiting))
        feature_map = self.map or other.map or self.map_for(plain, columns, encoding)
        both = self.fixed(feature_map, encoding, budget)
        ours, theirs = both.store, other.fixed(feature_map, encoding, budget).store
        assert ours is not None
        assert theirs is not None
        form = budget.for_features().merged_form(ours, theirs)
        return replace(both, store=ours.in_form(form).merge(theirs.in_form(form)))

    def unlearn(self, batch: Batch, left: Mapping[Cell, int], encoding: Encoding) -> "Lifted":
        """Take some rows back, which leaves so many in each of their cells."""
        if self.map is None or self.store is None:
            return replace(self, waiting=self.waiting.unlearn(batch, left))
        store = editing.without_rows(self.store, batch.in_one_fold(), self._expansion(encoding))
        return replace(self, store=store)

    def edited(
        self, of_store: Callable[[Store], Store], of_sample: Callable[[Sample], Sample]
    ) -> "Lifted":
        """With a change made to whichever it has."""
        return replace(
            self, waiting=of_sample(self.waiting), store=self.store and of_store(self.store)
        )

    def _waits(self, plain: Store) -> bool:
        return self.map is None and plain.counts().total() < FIRST_ROWS

    def _expansion(self, encoding: Encoding) -> Expansion:
        assert self.map is not None
        encoding = replace(encoding, fill={at: self.map.centre[at] for at in encoding.filled})
        encoded = over_features(self.map, encoding)
        return lambda X: encoded(encoding.features(X))

    def _absorbed(self, batch: Batch, encoding: Encoding, budget: Budget) -> "Lifted":
        assert self.store is not None
        batch = batch.in_one_fold()
        form = budget.for_features().form(self.store, self.store.counts() + batch.counts())
        return replace(self, store=self.store.in_form(form).learn(batch, self._expansion(encoding)))


def over_features(feature_map: FourierMap, encoding: Encoding) -> FourierMap:
    """A map of the columns, extended to their indicators.

    An indicator's frequencies are its column's, times noise that its name seeds. So a map holds no
    category, and models that share one agree on any that they meet later.
    """
    if not encoding.indicators:
        return feature_map
    frequencies, zeros = [feature_map.frequencies], np.zeros(len(encoding.indicators))
    for column, category in encoding.indicators:
        random = np.random.RandomState([column, int(category_code(category or "")) % 2**32])
        frequencies.append(frequencies[0][column] * random.standard_normal(frequencies[0].shape[1]))
    centre, gain = np.r_[feature_map.centre, zeros], np.r_[feature_map.gain, zeros + 1]
    centre[list(encoding.categories)] = 0
    return FourierMap(centre, gain, np.vstack(frequencies, dtype=np.float32), feature_map.sizes)
