"""Make the folds fair when many rows are equal, as in a table of one column of categories.

Equal rows share a fold, so that a duplicate is never judged by a rule that has learned it. But if
rows *recur*, a new row is most likely equal to an old one, and a fold would hold out just what the
final rule knows best. So when a rule is chosen, each row's copies are dealt out among all folds.

Copies are taken to recur if the columns have so few values that rows must often be equal. A few
different rows also recur if their copies have different labels, or are very many and uneven in
number. Any other copies are duplicates, and count as one row.

All this is read from the parts' fingerprints or, where those are lacking, from their moments. The
store itself is left as it is, so order, batching, merging and unlearning still change nothing.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import scipy

from jaxcl._core.arrays import segment_sum
from jaxcl._core.codes import rows_by_code
from jaxcl._core.containers import container
from jaxcl.features.encoding import Encoding, category_code
from jaxcl.stats.batch import Expansion, hash_rows
from jaxcl.stats.sample import CellRows, Sample
from jaxcl.stats.store import CELL, FOLD, Part, Store, label_of, pooled, widths

NOTABLE_SHARE = 0.1  # Copies that are a smaller share of all rows hardly matter.
# Rows recur if this share of them has several labels, or if this share of all possible rows came.
LEAST_EVIDENCE = 0.25
FEW_DIFFERENT_ROWS = 50  # More may well be items that several people have labelled.
MOST_ROWS_TRIED = 2**14  # Among more, two would too often have the same fingerprint.
# `Repeats.solved` tries at most this many rows for a part, and compares covariances in a few random
# directions.
MOST_ROWS_SOLVED, DIRECTIONS = 256, 16
MOST_ROUNDS, MOST_TURNS = 100, 10_000  # of `_rows_from_moments`; each round turns every group
MOST_HANDS = 4000  # A *hand* is the copies that are dealt together: one, unless rows are more.


@container
class Repeats:
    """A store's equal rows. An *entry* is the copies of one row, with one weight, in one part."""

    key: np.ndarray  # (entries,) the part's key
    row: np.ndarray  # (entries,) the row's position in `hashes`
    copies: np.ndarray  # (entries,)
    weight: np.ndarray  # (entries,) of all the copies together
    hashes: np.ndarray  # (different rows,) rising

    @staticmethod
    def of(store: Store) -> "Repeats | None":
        """Read the fingerprints. Return None if copies are few, or if a part has none."""
        listed = [part.prints for part in store.ordered if part.prints is not None]
        if len(listed) < len(store.keys):
            return None
        key, (prints, copies) = store.keys.repeat([x.shape[1] for x in listed]), np.hstack(listed)
        each = prints.astype(np.uint32).view(np.float32).astype(float)
        weight = copies * each
        hashes, first, row = np.unique(prints >> 32, return_index=True, return_inverse=True)
        each_once = copies.max() == 1 and ((np.diff(key) != 0) | (np.diff(row) != 0)).all()
        if each_once and np.ptp(each) and each.max() < 2**24 and not (each % 1).any():
            copies = weight.astype(int)  # This is a table of different rows and their counts.
        has_copies = len(hashes) <= (1 - NOTABLE_SHARE) * copies.sum()
        # Rows that differ only in their last digits have one fingerprint, but several folds.
        are_equal = (key & FOLD == key[first][row] & FOLD).all()
        return Repeats(key, row, copies, weight, hashes) if has_copies and are_equal else None

    @staticmethod
    def solved(store: Store, expand: Expansion, X: np.ndarray) -> "Repeats | None":
        """Do without fingerprints: find the one mixture of rows X that has each part's moments."""
        X = X[np.unique(hash_rows(X, True)[0], return_index=True)[1]]
        (hashes, for_folds), features, entries = hash_rows(X, True), expand(X), []
        limits, scale = store.extremes(), widths(store.extremes())
        is_inside = (features == features.clip(*limits)).all(1)
        basis = np.random.default_rng(0).normal(size=(len(scale), DIRECTIONS)) / scale[:, None]
        for key, part in zip(store.keys, store.ordered, strict=True):
            own = np.flatnonzero(is_inside & (for_folds % store.folds == key & FOLD))
            if not 0 < len(own) <= MOST_ROWS_SOLVED:
                return None
            # The rows' shares must sum to one, and make each of the other terms zero on average.
            offsets = features[own] - part.mean
            terms, along = np.c_[np.ones(len(own)), offsets / scale], offsets @ basis
            if store.form == "cell":
                covariance = store.scatters[key].projected(basis) / part.weight
                excess = (along[:, :, None] * along[:, None] - covariance) / DIRECTIONS
                terms = np.c_[terms, excess.reshape(len(own), -1)]
            shares, miss = scipy.optimize.nnls(terms.T, np.eye(1, terms.shape[1])[0])
            came = shares * part.rows > 0.01
            # A mixture that needs as many rows as there are equations is only one of many.
            if miss > 1e-4 or came.sum() >= np.linalg.matrix_rank(terms, 1e-4) < len(own):
                return None
            entries += [(key, *each) for each in zip(hashes[own][came], shares[came], strict=True)]
        key, found, share = map(np.array, zip(*entries, strict=True))
        at, (hashes, row) = store.keys.searchsorted(key), np.unique(found, return_inverse=True)
        copies = (share * store.rows[at]).round().astype(int).clip(1)
        has_copies = len(hashes) <= (1 - NOTABLE_SHARE) * store.rows.sum()
        return Repeats(key, row, copies, share * store.weights[at], hashes) if has_copies else None

    def recurring(self, store: Store, expand: Expansion, X: np.ndarray) -> np.ndarray | None:
        """Return each entry's features if rows recur. The rows are first looked for among X."""
        if not np.isclose(self.weight.sum(), store.weights.sum(), rtol=1e-4, atol=0):
            return None  # Some part's rows are not all known.
        label, first = label_of(self.key), np.unique(self.row, return_index=True)[1]
        disputed = np.bincount(self.row, label != label[first][self.row])[self.row] > 0
        recur = np.average(disputed, weights=self.copies) >= LEAST_EVIDENCE
        # A table that was copied whole has each row equally often.
        are_uneven = np.ptp(np.bincount(self.row, self.copies)) > 0
        recur |= are_uneven and store.rows.sum() >= len(self.hashes) ** 2
        recur &= len(self.hashes) <= FEW_DIFFERENT_ROWS

        found, at, _ = np.intersect1d(hash_rows(X, True)[0], self.hashes, return_indices=True)
        if len(found) == len(self.hashes):
            recur |= len(at) / math.prod(map(_possible_values, X[at].T)) >= LEAST_EVIDENCE
            features = expand(X[at])[self.row].astype(float)
            shift = np.average(features, 0, self.weight) - pooled(store.ordered).mean
            # Another row may have the same fingerprint by chance, and would move the mean.
            if recur and (np.abs(shift) <= 1e-5 * widths(store.extremes())).all():
                return features
        return self._rows_from_moments(store) if recur and store.form != "diagonal" else None

    def _rows_from_moments(self, store: Store) -> np.ndarray:
        """Find rows that have just the store's means and scatters, and agree from part to part.

        A group's scatter fixes its rows but for a rotation. So each group's rows are turned toward
        the mean of all guesses, in rounds. See Gower, "Generalized Procrustes Analysis", 1975.
        """
        scale, origin = widths(store.extremes()), pooled(store.ordered).mean
        part, weight = store.keys.searchsorted(self.key), self.weight[:, None]
        groups = [
            (own, store.scatters[key].truncated(len({*self.row[own]}) - 1, scale).factor / scale)
            for key, own in rows_by_code(store.group(self.key))
        ]

        def mean_by(codes: np.ndarray, X: np.ndarray) -> np.ndarray:
            shares = weight / np.bincount(codes, self.weight)[codes, None]
            return segment_sum(shares * X, codes, codes.max() + 1)[codes]

        means = (store.means()[part] - origin) / scale
        noise = np.random.default_rng(0).normal(0, 0.01, (len(self.hashes), len(scale)))
        X = means + noise[self.row]  # The noise tells apart rows that have the same labels.
        for _ in range(min(MOST_ROUNDS, 1 + MOST_TURNS // len(groups))):
            guess = mean_by(self.row, X)
            guess = (guess - mean_by(part, guess)) * weight**0.5
            for own, root in groups:
                left, _, right = np.linalg.svd(guess[own] @ root.T, full_matrices=False)
                X[own] = left @ right @ root / weight[own] ** 0.5
            X += means - mean_by(part, X)
        return X * scale + origin

    def dealt(self, store: Store, features: np.ndarray) -> tuple[Store, Sample]:
        """Shuffle each cell's copies in a fixed way, and deal them to the folds of a new store."""
        hands = -(-self.copies // math.ceil(self.copies.sum() / MOST_HANDS))
        source, cells = np.arange(len(hands)).repeat(hands), {}
        sizes = (self.copies[source] + np.arange(len(source)) % hands[source]) // hands[source]
        weights = sizes * (self.weight / self.copies)[source]
        for cell, own in rows_by_code(self.key[source] & CELL):
            own, turn = np.random.default_rng(0).permutation(own), np.arange(len(own))
            X = features[source[own]]
            cells[cell] = CellRows(turn, X, turn % store.folds, sizes[own], weights[own])
        sample = Sample(len(source), cells)
        pieces = sample.as_batch().pieces(np.asarray, store.features)
        again = replace(store, parts={}, scatters={}).plus(pieces)
        return replace(again, limits=store.limits), sample

    def as_duplicates(self, store: Store, sample: Sample) -> tuple[Store, Sample, float]:
        """Count a row and its copies as one row, which has the weight of them all.

        Returns:
            The new store; the sample, unless it would mislead by lacking a very common row; and a
            row's mean number of copies.
        """
        parts = {}
        for key, own in rows_by_code(self.key):
            part = store.parts[key]
            copies = min(self.copies[own].sum(), part.rows) / len({*self.row[own]})
            rows, typical = round(part.rows / copies), part.typical * copies
            spread = part.spread if rows > 1 else None
            parts[key] = Part(rows, part.weight, typical, part.mean, spread)
        fewer = replace(store, parts=parts)
        is_common = np.bincount(self.row, self.weight) > NOTABLE_SHARE * store.weights.sum()
        kept = [hash_rows(cell.X, True)[0] for cell in sample.cells.values()]
        if kept and not np.isin(self.hashes[is_common], np.concatenate(kept)).all():
            sample = Sample(0, {})
        return fewer, sample, float(store.rows.sum() / fewer.rows.sum())


def possible_rows(limits: np.ndarray, encoding: Encoding, kept: Sample) -> np.ndarray:
    """List the kept rows, and the combinations of categories, limits and whole numbers if few."""
    found = [cell.X for cell in kept.cells.values()] + [limits]
    for reach in (0, 1, 3):  # Unlearning narrows the limits, so rows may lie beyond them.
        values = []
        for least, greatest in limits.T:
            low, high = least - reach * (greatest - least), greatest + reach * (greatest - least)
            whole = range(math.ceil(low), math.floor(high) + 1) if high - low < 1000 else ()
            values.append(sorted({least, greatest, *whole}))
        for column, categories in encoding.categories.items():
            values[column] = [*map(category_code, categories)]
        for column in encoding.flags:
            values[column].append(np.nan)
        if math.prod(map(len, values)) > MOST_ROWS_TRIED:
            break
        found.append(np.array([*itertools.product(*values)]))
    return np.vstack(found)


def _possible_values(column: np.ndarray) -> float:
    """Count a column's values, unless they are measurements, which could have been anything."""
    values = np.unique(column)
    return math.inf if len(values) > 3 and (values % 1 > 0).any() else float(len(values))
