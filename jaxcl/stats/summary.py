"""All the numbers that a `ContinualClassifier` has learned, and every way to update them.

A `Summary` keeps a store, a sample of rows and the kernel rule's statistics in step. It also keeps
them in step with the `Encoding`, as new categories and gaps add features and as fills move. The
estimator's state is a subclass, which adds the names of the columns, the tasks and the classes.

A summary keeps fill codes such as -9999 apart, since later rows may show them to be gaps or to be
numbers. Rules are fitted to the `resolved` summary, in which each is one or the other.

`Statistics` is what the search for a rule may ask of a summary.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from jaxcl._core.arrays import Tensor, namespace, rounded
from jaxcl._core.checks import require, whole
from jaxcl._core.containers import checked, container
from jaxcl.features import FourierMap, relu_weights
from jaxcl.features.encoding import Encoding, with_random_features
from jaxcl.features.fill_codes import are_gaps, is_far, with_gaps_for
from jaxcl.stats import editing, wild
from jaxcl.stats.batch import RowsByPart
from jaxcl.stats.gaps import NOTHING, Gaps, Given, mean_of
from jaxcl.stats.kernel import KernelStats, expansion, with_indicators
from jaxcl.stats.repeats import Repeats, possible_rows
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import CELL, Budget, Store, label_of, task_of
from jaxcl.stats.view import View

Weights = np.ndarray | None  # one for each task, or for each class

FILL_STEPS = 1024  # A stored fill is rounded to this share of its column's range.
TIER_SHARE = 0.01  # A fill code in fewer of the rows may be chance, and no tier of prices.

_relu_weights = functools.lru_cache(1)(relu_weights)


@container
class Summary:
    """What is kept of some rows. Like a store, it never changes.

    Attributes:
        width: The length of a row before it is encoded.
        relu_features: The number of random ReLU features that are appended to a row.
        seed: Picks those features.
        encoding: The indicators of categories and gaps, and the gaps' fills.
        store: The statistics of the features.
        kept: The real rows that the option `keep_rows` keeps.
        kernel: The kernel rule's statistics, if the model began with that rule.
    """

    width: int = checked(whole(1))
    relu_features: int = checked(whole(0))
    seed: int = checked(whole(0))
    encoding: Encoding
    store: Store
    kept: Sample
    kernel: KernelStats | None

    def check(self) -> None:
        """Refuse a file whose pieces are not about the same features and cells."""
        features, cells = self.width + len(self.encoding.indicators), {*self.store.keys & CELL}
        require(self.store.features == features + self.relu_features, "its features do not add up")
        for sample in (self.kept, self.kernel.waiting) if self.kernel else (self.kept,):
            require({*sample.cells} == (cells if sample.most else set()), "it keeps the wrong rows")
            for rows in sample.cells.values():
                gaps = np.flatnonzero(np.isnan(rows.X).any(0))
                require({*gaps} <= {*self.encoding.flags}, "a kept row holds NaN")
                require(rows.fold.max() < self.store.folds, "a kept row is in no fold")
        if self.kernel and self.kernel.map:
            store, pairs = self.kernel.store, sum(self.kernel.map.sizes)
            fits = self.kernel.map.frequencies.shape == (self.width, pairs)
            require(fits and store.features == features + 2 * pairs, "its map does not fit")
            require({*store.keys} == cells, "its kernel rule has the wrong cells")

    @property
    def stores(self) -> list[Store]:
        """The store of the features, and the kernel rule's once its map is fixed."""
        return [self.store, self.kernel.store] if self.kernel and self.kernel.map else [self.store]

    @property
    def real_rows(self) -> Sample:
        """All rows, if they are still waiting for the kernel rule's map; or else those kept."""
        return self.kernel.waiting if self.kernel and self.kernel.waiting.cells else self.kept

    @property
    def relu_weights(self) -> np.ndarray | None:
        """The projection behind the random ReLU features, if there are any."""
        count = self.relu_features
        return _relu_weights(self.width, count, self.seed) if count else None

    def expand(self, X: np.ndarray) -> np.ndarray:
        """Turn rows into the features that `store` holds."""
        X = self.encoding.features(X) if self.encoding.indicators else X
        return with_random_features(X, self.relu_weights) if self.relu_features else X

    def learn(self, batch: RowsByPart, encoding: Encoding, budget: Budget) -> Self:
        """Add some rows. `encoding` must serve both them and the earlier rows."""
        kept, counts = self.kept, self.store.counts()
        counts.update(batch.counts())
        if kept.most:
            kept = kept.learn(batch)
            budget = replace(budget, taken=kept.size)
        # The form is settled first, so that a batch which cannot fit allocates nothing large.
        features = self.width + len(encoding.indicators) + self.relu_features
        form = budget.form(replace(self.store, features=features), counts)
        ready, flags = replace(self, store=self.store.in_form(form)), {}
        if encoding.indicators:
            ready = ready._recoded(encoding)
            flags = {column: self.width + encoding.flags[column] for column in encoding.filled}
        if flags:
            given = replace(batch, X=with_gaps_for(encoding.fill_codes, batch.X))
            ready = ready._with_mean_fill(ready._gaps.given_in_batch(given))

        store = ready.store.plus(batch.pieces(ready.expand, features, flags))
        result = replace(ready, store=store, kept=kept)
        if result.kernel is None:
            return result
        budget = replace(budget, taken=budget.taken + store.size(counts))
        result, kernel = result._with_map_if_due(result.kernel, budget)
        return replace(result, kernel=kernel.learn(batch, result.encoding, budget))

    def merge(self, other: "Summary", encoding: Encoding, budget: Budget) -> Self:
        """Add the rows of a summary that numbers tasks and classes as this one does."""
        ours, theirs = self._recoded(encoding), other._recoded(encoding)
        if encoding.filled:
            given = theirs._gaps.given_in_store(theirs.store)
            ours = ours._with_mean_fill(
                given, their_map=theirs.kernel.map if theirs.kernel else None
            )
            theirs = theirs._with_fill(ours._gaps.fill)
        kept, kernel = ours.kept.plus(theirs.kept.cells.items()), ours.kernel
        store = replace(budget, taken=kept.size).merged(ours.store, theirs.store)
        ours = replace(ours, store=store, kept=kept)
        if kernel and theirs.kernel:
            budget = replace(budget, taken=kept.size + store.size(store.counts()))
            if theirs.kernel.map is None:
                ours, kernel = ours._with_map_if_due(kernel, budget)
            kernel = kernel.merge(theirs.kernel, ours.encoding, budget)
        return replace(ours, kernel=kernel)

    def unlearn(self, batch: RowsByPart) -> Self:
        """Take some rows back, or raise `NeverLearnedError`. The limit of `kept` may fall."""
        store, kernel = editing.without_rows(self.store, batch, self.expand), self.kernel
        if kernel and kernel.map:
            expand = expansion(kernel.map, self.encoding)
            rest = editing.without_rows(kernel.store, batch.in_one_fold(), expand)
            kernel = replace(kernel, store=rest)
        elif kernel:
            kernel = replace(kernel, waiting=kernel.waiting.unlearn(batch, store))
        return replace(self, store=store, kept=self.kept.unlearn(batch, store), kernel=kernel)

    def keeping(self, keep_rows: int) -> Self:
        """Return the summary with at most this many kept rows in each cell."""
        if keep_rows >= self.kept.most:
            return self
        return replace(self, kept=Sample(keep_rows, {}).plus(self.kept.cells.items()))

    def edited(self, change: Callable[[Any], Any], *, samples: bool = True) -> Self:
        """Make the same change to each of its stores, and unless told not to, of its samples."""
        of_sample = change if samples else (lambda sample: sample)
        if kernel := self.kernel:
            kernel = replace(kernel, waiting=of_sample(kernel.waiting), store=change(kernel.store))
        return replace(self, store=change(self.store), kept=of_sample(self.kept), kernel=kernel)

    def with_columns(self, order: list[int]) -> Self:
        """Put the first columns in another order. A fixed kernel map cannot follow, so it goes."""
        index = np.r_[order, len(order) : self.store.features]
        kernel = None if self.kernel and self.kernel.map else self.kernel
        summary = replace(self, encoding=self.encoding.renumbered(order), kernel=kernel)
        return summary.edited(lambda each: each.with_columns(index))

    def encoded_like(self, other: "Summary") -> Self:
        """Return the summary with just the indicators and the fills of another."""
        return self._recoded(other.encoding)._with_fill(other._gaps.fill)

    def pruned(self) -> Self:
        """Drop the indicators that no row has any longer, and move the fills to the new means."""
        old = self.encoding
        if not old.indicators:
            return self
        shares = self.store.means(slice(self.width, None))
        used = tuple(old.indicators[at] for at in np.flatnonzero(shares.max(0) > NOTHING))
        blank = (column for column, at in old.flags.items() if shares[:, at].min() >= 1 - NOTHING)
        coded = {column for column, code in used if isinstance(code, float)}
        rest = self._recoded(Encoding(used, frozenset(blank) - coded))
        return rest.without_stale_limits()._with_mean_fill()

    def without_stale_limits(self) -> Self:
        """Drop a column's limits in each task that has only gaps there."""
        return replace(self, store=self._gaps.without_stale_limits(self.store))

    def are_gaps(self, codes: Tensor, columns: Any) -> Tensor:
        """Tell whether fill codes stand for gaps, if they are in these columns."""
        mean, span, with_tiers, count = (each[columns] for each in self._given_values)
        return are_gaps(codes, mean, namespace(codes).where(codes > 0, with_tiers, span), count)

    @property
    def resolved(self) -> Self:
        """The summary to fit rules to. It marks no fill codes, and no wild row moves its fills."""
        plain = self._without_fill_codes() if self.encoding.fill_codes else self
        if not plain.encoding.filled or (self.kernel and self.kernel.map):
            return plain
        return plain._with_fill(plain._gaps.without_wild_folds(plain.store)[0])

    def _without_fill_codes(self) -> Self:
        """Return the summary of the same rows, had each code come as a gap or as a plain number."""
        encoding, store = self.encoding, self.store
        columns, codes = map(np.array, zip(*encoding.fill_codes, strict=True))
        are_gaps = self.are_gaps(codes, columns)
        for code in np.unique(codes[~are_gaps]).tolist():
            # In the marked rows, the column goes from its fill to the code, and its flag to zero.
            own = columns[~are_gaps & (codes == code)].tolist()
            flags = [self.width + encoding.flags[column] for column in own]
            marks = [self.width + encoding.fill_codes[column, code] for column in own]
            old = [encoding.fill[column] for column in own] + [1] * len(own)
            marked = Gaps(np.array(own + flags), np.array(marks + marks), np.array(old))
            store = marked.as_values(store, np.repeat([code, 0], len(own)))
        gaps = list(itertools.compress(encoding.fill_codes, are_gaps))
        rest = replace(self, store=store)._recoded(encoding.with_fill_codes([])).pruned()
        kernel = rest.kernel and replace(rest.kernel, waiting=rest.kernel.waiting.with_gaps(gaps))
        return replace(rest, kept=rest.kept.with_gaps(gaps), kernel=kernel)

    @functools.cached_property
    def _given_values(self) -> tuple[np.ndarray, ...]:
        """Each column's mean, span, span with its tiers of prices, and number of plain values."""
        if self.kernel and (fixed := self.kernel.map):
            span = 1 / np.asarray(fixed.gain)
            return np.asarray(fixed.centre), span, span, np.full(self.width, np.inf)
        mean, span, count = self._gaps.mean_and_span(self.store)
        with_tiers, marks = span.copy(), self.encoding.fill_codes
        tiers = [x for x, at in marks.items() if x[1] > 0 and mean[self.width + at] >= TIER_SHARE]
        # Each is judged with the cheaper ones counted, so 9999 is a price among 9.99, 99 and 999.
        # An instrument seldom has two positive codes, so several may lie twice as far out.
        for column, code in sorted(tiers):
            leeway = 2 if sum(other == column for other, _ in tiers) > 1 else 1
            if not is_far(code, mean[column], leeway * with_tiers[column]):
                with_tiers[column] = max(with_tiers[column], abs(code - mean[column]))
        return mean, span, with_tiers, count

    def _with_map_if_due(self, kernel: KernelStats, budget: Budget) -> tuple[Self, KernelStats]:
        """Fix our `kernel`'s map if enough rows have come, and move the fills to its centre."""
        if not kernel.is_due(self.store):
            return self, kernel
        plain = self.resolved
        kernel = kernel.fixed(kernel.map_for(plain.store, plain.encoding), self.encoding, budget)
        return replace(self, kernel=kernel)._with_mean_fill(), kernel

    @property
    def _gaps(self) -> Gaps:
        encoding, filled = self.encoding, self.encoding.filled
        flags = np.array([self.width + encoding.flags[column] for column in filled], int)
        fill = np.array([encoding.fill.get(column, 0) for column in filled], float)
        return Gaps(np.array(filled, int), flags, fill)

    def _recoded(self, encoding: Encoding) -> Self:
        """Take on an encoding's indicators, but keep our fills. A new indicator was zero so far."""
        old, kernel = self.encoding, self.kernel
        fill = {column: old.fill[column] for column in encoding.filled if column in old.fill}
        encoding = replace(encoding, fill=fill)
        if encoding.indicators == old.indicators:
            return replace(self, encoding=encoding)
        if self.relu_features:
            raise ValueError(
                "random_features needs numbers without gaps. For categories or gaps use "
                "rule='kernel'."
            )
        # A column that had only gaps, and turns out to hold categories, must become zero.
        turned = [column in encoding.categories for column in old.filled]
        store = self._with_fill(np.where(turned, 0, self._gaps.fill)).store
        places = encoding.places_in(old, self.width)
        if kernel and kernel.map:
            and_waves = np.r_[places, store.features : kernel.store.features]
            kernel = replace(kernel, store=kernel.store.with_columns(and_waves))
        return replace(self, encoding=encoding, store=store.with_columns(places), kernel=kernel)

    def _with_fill(self, fill: np.ndarray) -> Self:
        fills = dict(zip(self.encoding.filled, fill.tolist(), strict=True))
        store = self._gaps.refilled(self.store, fill) if fills else self.store
        return replace(self, encoding=replace(self.encoding, fill=fills), store=store)

    def _with_mean_fill(self, *more: Given, their_map: FourierMap | None = None) -> Self:
        """Fill gaps near the mean of our values and `more`; but with a fixed map, at its centre."""
        if self.kernel and (feature_map := self.kernel.map or their_map):
            return self._with_fill(np.asarray(feature_map.centre, float)[self._gaps.columns])
        mean = mean_of(self._gaps.given_in_store(self.store), *more)
        # Moving a fill copies statistics, so it stays put until the mean has moved some way.
        ranges = np.ptp(self.store.extremes()[:, self._gaps.columns], axis=0)
        return self._with_fill(rounded(mean, np.nan_to_num(ranges) / FILL_STEPS))


class Statistics:
    """A summary, to be read under some options. Its tasks and classes are numbers.

    Attributes:
        tasks: The number of tasks.
        classes: The number of classes, including any that have no rows.
        task: Each part's task. Like the next three, it covers wild parts too.
        label: Each part's class.
        rows: Each part's number of rows.
        weight: Each part's weight.
        form: The form of the store.
        indicators: How many of the last features are indicators.
        grouped: Whether any rows came in groups, and so depend on each other.
    """

    def __init__(
        self, summary: Summary, classes: int, grouped: bool, keep_rows: int, budget: Budget
    ) -> None:
        self._summary, self._keep_rows, self._budget = summary, keep_rows, budget
        store, self.indicators = summary.store, len(summary.encoding.indicators)
        self.tasks, self.classes, self.grouped = len(store.limits), classes, grouped
        self.task, self.label = task_of(store.keys), label_of(store.keys)
        self.rows, self.weight, self.form = store.rows, store.weights, store.form

    def view(
        self, by_task: Weights = None, by_class: Weights = None, *, kernel: bool = False
    ) -> View:
        """Return the view under these weights. The `kernel` rule is judged on any waiting rows."""
        summary = self._summary.keeping(self._keep_rows)
        store, expand, copies = summary.store, summary.expand, 1.0
        sample = summary.real_rows if kernel else summary.kept
        repeats = None if self.grouped else Repeats.of(store)
        if repeats or (not self.grouped and any(part.prints is None for part in store.ordered)):
            tried = possible_rows(store.extremes()[:, : summary.width], summary.encoding, sample)
            if not all(part.knows_its_rows for part in store.ordered):
                repeats = Repeats.solved(store, expand, tried) or repeats
        if repeats and (features := repeats.recurring(store, expand, tried)) is not None:
            (store, sample), expand = repeats.dealt(store, features), lambda X: X
        elif repeats:
            store, sample, copies = repeats.as_duplicates(store, sample)
        view = replace(View.of(store, self.classes, by_task, by_class), copies=copies)
        removable = view.store is store and not self.grouped and copies == 1
        return view.with_rows(sample, expand, removable=removable)

    def fourier(self, view: View, by_task: Weights, by_class: Weights) -> tuple[FourierMap, View]:
        """Return the Fourier map of a view's standardised rows, and a view of its features."""
        kernel, encoding = self._summary.kernel, self._summary.encoding
        assert kernel is not None
        feature_map = kernel.map_for(self._summary.store, encoding, for_now=True)
        store = kernel.fixed(feature_map, encoding, self._budget).store
        parts = {key: replace(x, typical=x.typical * view.copies) for key, x in store.parts.items()}
        store, extended = replace(store, parts=parts), with_indicators(feature_map, encoding)
        features = View.of(store, self.classes, by_task, by_class, scaled=extended.blocks == 0)
        return extended.of_standardised(view.centre, view.scale), features

    def beside(self, view: View) -> View:
        """Return these statistics and their real rows, in the units of another model's view."""
        view = replace(view, store=wild.without_wild_folds(self._summary.store)[0], few=False)
        return view.with_rows(self._summary.real_rows, self._summary.expand, removable=False)
