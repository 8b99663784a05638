"""What the kernel rule learns beside the columns' statistics: those of the rows' Fourier features.

The feature map needs the columns' scales. So the first rows *wait*, as they are, until enough have
come to fix the map. From then on no row is kept.
"""

import sys
from dataclasses import replace

import numpy as np

from jaxcl._core.checks import require, whole
from jaxcl._core.containers import checked, container
from jaxcl.features import FourierMap, fourier_map
from jaxcl.features.encoding import Encoding, category_code
from jaxcl.stats.batch import Expansion, RowsByPart
from jaxcl.stats.budget import Budget
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import Store, label_of
from jaxcl.stats.view import View

FIRST_ROWS = 4000  # The map is fixed once this many rows have come.
FEATURES = 3072  # unless `random_features` says otherwise
FEATURES_FOR_A_ROW, FEWEST_FEATURES = 8, 256  # While rows wait, more would only be slower.
NO_ROWS = Sample(sys.maxsize, {})  # a sample that will keep every row


@container
class KernelStats:
    """Either rows are `waiting`, or there is a `map`, and a `store` of its features in one fold.

    Where a method takes `plain`, that is the store of the columns themselves, with all rows in it.

    Attributes:
        count: The option `random_features`.
        seed: The option `seed`.
        names: The columns' names, which the map will carry.
    """

    count: int = checked(whole(0))
    seed: int = checked(whole(0))
    names: tuple[str, ...] | None
    waiting: Sample = NO_ROWS
    map: FourierMap | None = None
    store: Store | None = None

    def check(self) -> None:
        """Refuse a file that holds only half of a fixed map, or rows that still wait beside one."""
        is_fixed = {self.map is not None, self.store is not None, self.waiting.most == 0}
        require(len(is_fixed) == 1, "its kernel rule is incomplete")

    def map_for(self, plain: Store, encoding: Encoding, most: int = sys.maxsize) -> FourierMap:
        """Return the map. If none is fixed, make one for the rows so far, of at `most` features."""
        if self.map is not None:
            return self.map
        view = View.of(plain, int(label_of(plain.keys).max()) + 1)
        varies, scale = view.gain > 0, view.scale.astype(float)
        # A column that has not varied yet may be in any unit. Pixels at least share one.
        scale = np.where(varies, scale, np.median(scale[varies]) if varies.any() else 1)
        width = plain.features - len(encoding.indicators)
        centre, count = view.centre[:width].copy(), min(self.count or FEATURES, most)
        centre[list(encoding.fill)] = list(encoding.fill.values())
        column = [*range(width), *(column for column, _ in encoding.indicators)]
        variances = np.bincount(column, view.moments.variances).astype(np.float32)
        return fourier_map(centre, scale[:width], variances, count, self.seed, self.names)

    def fixed(
        self, feature_map: FourierMap, encoding: Encoding, budget: Budget
    ) -> tuple[FourierMap, Store]:
        """Return a map with the store of its features. Any waiting rows go into that store."""
        if self.map is not None and self.store is not None:
            if self.map is not feature_map and not self.map.equals(feature_map):
                raise ValueError(
                    "the kernel rule's feature maps differ. To share one, give every model, the "
                    "first one too, feature_map=first.feature_map_ or jaxcl learn --map-of FIRST."
                )
            return self.map, self.store
        store = Store(feature_map.width + len(encoding.indicators), 1, "cell", 1, {}, {}, {})
        if self.waiting.cells:
            store = _plus(store, self.waiting.as_batch(), expansion(feature_map, encoding), budget)
        return feature_map, store

    def for_now(self, plain: Store, encoding: Encoding, budget: Budget) -> tuple[FourierMap, Store]:
        """Return a map and its store to fit a rule to, even if rows still wait."""
        enough = max(FEATURES_FOR_A_ROW * self.waiting.rows, FEWEST_FEATURES)
        return self.fixed(self.map_for(plain, encoding, enough), encoding, budget)

    def holding(self, feature_map: FourierMap, store: Store) -> "KernelStats":
        """Return the statistics with this map for good, its store, and no waiting rows."""
        return replace(self, waiting=Sample(0, {}), map=feature_map, store=store)

    def learn(
        self, batch: RowsByPart, plain: Store, encoding: Encoding, budget: Budget
    ) -> "KernelStats":
        """Add some rows."""
        if self.map is None and plain.rows.sum() < FIRST_ROWS:
            return replace(self, waiting=self.waiting.learn(batch))
        feature_map, store = self.fixed(self.map_for(plain, encoding), encoding, budget)
        store = _plus(store, batch, expansion(feature_map, encoding), budget)
        return self.holding(feature_map, store)

    def merge(
        self, other: "KernelStats", plain: Store, encoding: Encoding, budget: Budget
    ) -> "KernelStats":
        """Add another model's rows."""
        if self.map is None and other.map is None and plain.rows.sum() < FIRST_ROWS:
            return replace(self, waiting=self.waiting.plus(other.waiting.cells.items()))
        feature_map = self.map or other.map or self.map_for(plain, encoding)
        ours, theirs = (each.fixed(feature_map, encoding, budget)[1] for each in (self, other))
        return self.holding(feature_map, budget.merged(ours, theirs))


def _plus(store: Store, batch: RowsByPart, expand: Expansion, budget: Budget) -> Store:
    batch = batch.in_one_fold()
    form = budget.form(store, store.counts() + batch.counts())
    return store.in_form(form).plus(*batch.pieces(expand, store.features))


def expansion(feature_map: FourierMap, encoding: Encoding) -> Expansion:
    """Return the function from rows to Fourier features. It fills a gap with the map's centre."""
    encoding = replace(encoding, fill={at: feature_map.centre[at] for at in encoding.filled})
    extended = with_indicators(feature_map, encoding)
    return lambda X: extended(encoding.features(X))


def with_indicators(feature_map: FourierMap, encoding: Encoding) -> FourierMap:
    """Extend a map of the columns to their indicators.

    An indicator's frequencies are its column's, times noise that its name seeds. So a map holds no
    category, and models that share a map agree on any category that they meet later.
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
