"""What the kernel rule learns beside the columns' statistics: those of the rows' Fourier features.

The feature map needs the columns' scales. So the first rows *wait*, as they are, until enough have
come to fix the map. From then on no row is kept. The map outlives any rows that are forgotten, so
it holds only rough numbers.
"""

import sys
from dataclasses import replace

import numpy as np

from jaxcl._core.arrays import rounded
from jaxcl._core.checks import require, whole
from jaxcl._core.containers import checked, container
from jaxcl.features import FourierMap, fourier_map
from jaxcl.features.encoding import Encoding, category_code
from jaxcl.features.fill_codes import is_far
from jaxcl.stats.batch import Expansion, RowsByPart
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import Budget, Store, label_of
from jaxcl.stats.view import View

FIRST_ROWS = 4000  # The map is fixed once this many rows have come.
FEATURES = 3072  # unless `random_features` says otherwise
FEATURES_FOR_A_ROW, FEWEST_FEATURES = 8, 256  # While rows wait, more would only be slower.
STEPS = 16  # A fixed map knows a centre, a span or a variance only to about one part in this many.
FEW_ROWS = 4.5  # In units of its span, a column with k rare values has a variance of k / rows.
NO_ROWS = Sample(sys.maxsize, {})  # a sample that will keep every row
NO_STORE = Store(1, 1, "cell", 1, {}, {}, {})  # It takes its number of features from the map.


@container
class KernelStats:
    """Either rows are `waiting`, or there is a `map`, and a `store` of its features in one fold.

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
    store: Store = NO_STORE

    def check(self) -> None:
        """Refuse a file that holds only half of a fixed map, or rows that still wait beside one."""
        is_sound = (
            self.waiting.most == 0 if self.map else self.waiting.most and not self.store.parts
        )
        require(is_sound, "its kernel rule is incomplete")

    def map_for(self, plain: Store, encoding: Encoding, *, for_now: bool = False) -> FourierMap:
        """Return the map, or make one from the `plain` store, which must mark no fill codes.

        A map that is only `for_now` is not rounded, and may be smaller.
        """
        if self.map is not None:
            return self.map
        view = View.of(plain, int(label_of(plain.keys).max()) + 1)
        centre, variances, varies = view.centre.copy(), view.moments.variances, view.gain > 0
        centre[list(encoding.fill)] = list(encoding.fill.values())
        if not for_now:
            # If only a few rows differ from a column's one value, its span would give theirs away.
            means = view.store.means()
            usual = np.median(means, axis=0)
            is_rare = ((means == usual).mean(0) > 0.5) & (variances * plain.rows.sum() < FEW_ROWS)
            varies, centre = varies & ~is_rare, np.where(is_rare, usual, centre)
        # A column that has not varied yet may be in any unit. Pixels at least share one.
        scale = view.scale.astype(float)
        scale = np.where(varies, scale, np.median(scale[varies]) if varies.any() else 1)
        width, count = plain.features - len(encoding.indicators), self.count or FEATURES
        column = [*range(width), *(column for column, _ in encoding.indicators)]
        variances = np.bincount(column, variances * varies).astype(np.float32)
        if for_now:
            count = min(count, max(FEATURES_FOR_A_ROW * self.waiting.rows, FEWEST_FEATURES))
        else:
            scale, variances = (rounded(each, each / STEPS) for each in (scale, variances))
            centre = rounded(centre, scale / STEPS)
        return fourier_map(centre[:width], scale[:width], variances, count, self.seed, self.names)

    def fixed(self, feature_map: FourierMap, encoding: Encoding, budget: Budget) -> "KernelStats":
        """Return the statistics with this map for good. Any waiting rows go into its store."""
        if self.map is None:
            store = replace(NO_STORE, features=feature_map.width + len(encoding.indicators))
            new = replace(self, waiting=Sample(0, {}), map=feature_map, store=store)
            return (
                new.learn(self.waiting.as_batch(), encoding, budget) if self.waiting.cells else new
            )
        if self.map is not feature_map and not self.map.equals(feature_map):
            raise ValueError(
                "the kernel rule's feature maps differ. To share one, give every model, the "
                "first one too, feature_map=first.feature_map_ or jaxcl learn --map-of FIRST."
            )
        return self

    def is_due(self, plain: Store) -> bool:
        """Tell whether the map should now be fixed, given the store of the columns themselves."""
        return self.map is None and plain.rows.sum() >= FIRST_ROWS

    def learn(self, batch: RowsByPart, encoding: Encoding, budget: Budget) -> "KernelStats":
        """Add some rows."""
        if self.map is None:
            return replace(self, waiting=self.waiting.learn(batch))
        batch, store = batch.in_one_fold(), self.store
        form = replace(budget, for_kernel=True).form(store, store.counts() + batch.counts())
        pieces = batch.pieces(expansion(self.map, encoding), store.features)
        return replace(self, store=store.in_form(form).plus(pieces))

    def merge(self, other: "KernelStats", encoding: Encoding, budget: Budget) -> "KernelStats":
        """Add another model's rows. If either has fixed its map, both take that one."""
        feature_map = self.map or other.map
        if feature_map is None:
            return replace(self, waiting=self.waiting.plus(other.waiting.cells.items()))
        ours, theirs = (each.fixed(feature_map, encoding, budget) for each in (self, other))
        store = replace(budget, for_kernel=True).merged(ours.store, theirs.store)
        return replace(ours, store=store)


def expansion(feature_map: FourierMap, encoding: Encoding) -> Expansion:
    """Return the function from rows to Fourier features. It fills a gap with the map's centre.

    These features cannot be corrected later, so the map alone says whether a fill code is a gap.
    """
    centre, gain, indicators = feature_map.centre, feature_map.gain, list(encoding.indicators)
    for (column, code), at in encoding.fill_codes.items():
        if not is_far(code, centre[column], 1 / gain[column]):
            indicators[at] = column, np.inf  # No cell matches this, so the code stays a number.
    encoding = Encoding(tuple(indicators), fill={at: centre[at] for at in encoding.filled})
    extended = with_indicators(feature_map, encoding)
    return lambda X: extended(encoding.features(X))


def with_indicators(feature_map: FourierMap, encoding: Encoding) -> FourierMap:
    """Extend a map of the columns to their indicators.

    An indicator's frequencies are its column's, times noise that its name seeds. So a map holds no
    category, and models that share a map agree on any category that they meet later. A fill code's
    indicator counts for nothing.
    """
    if not encoding.indicators:
        return feature_map
    frequencies, zeros = [feature_map.frequencies], np.zeros(len(encoding.indicators))
    for column, category in encoding.indicators:
        random = np.random.RandomState([column, int(category_code(str(category or ""))) % 2**32])
        frequencies.append(frequencies[0][column] * random.standard_normal(frequencies[0].shape[1]))
    counts = [not isinstance(category, float) for _, category in encoding.indicators]
    centre, gain = np.r_[feature_map.centre, zeros], np.r_[feature_map.gain, counts]
    centre[list(encoding.categories)] = 0
    return FourierMap(centre, gain, np.vstack(frequencies, dtype=np.float32), feature_map.sizes)
