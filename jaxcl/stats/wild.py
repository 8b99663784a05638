"""Set aside the folds that are spoiled by wild rows, which hold 5000, say, among values near 1.

A wild row is learned like any other, and cannot be taken out of a scatter afterwards. But it spoils
only one fold of its cell, and the other folds show that. So when a rule is fitted, the other folds
stand for the whole cell. The store itself is left as it is, so order, batching, merging and
forgetting still change nothing.

A fold is wild if it outweighs all ordinary rows. `batch.wild_values`, which finds single rows to
warn of, needs another test. In 20 trials with -999 in 5% of 10,000 rows of deviation 10, this test
found it in none and that one in all. Of 20 log-normal tables, this warned of all and that of one.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.arrays import divide, segment_sum
from jaxcl._core.codes import rows_by_code
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import CELL, Part, Store, label_of, pooled

SAMPLED_PARTS = 64  # enough to show what is usual
LEAST_FREEDOM = 8  # of the ordinary rows, for their variance to be known
REACH = 4  # standard deviations, within which ordinary rows are taken to lie


def without_wild_folds(store: Store) -> tuple[Store, np.ndarray]:
    """Set aside the folds that wild rows have spoiled.

    Returns:
        The store without them, and the keys of wild parts that had to stay, since each is the only
        row of its class.
    """
    suspect = suspect_columns(store)
    spoiled, lone = _survey(store, suspect) if len(suspect) else ({}, store.keys[:0])
    if spoiled:
        # A wild value in a column that says little about the class costs less than a lost fold.
        rest = _without_groups(store, list(spoiled))
        within, between = squares_by_class(rest.only(np.setdiff1d(rest.keys, lone)))
        says = divide(between, within + between)
        worth = empirical.WORTH_A_FOLD * says.sum()
        spoiled = {group: own for group, own in spoiled.items() if says[own].sum() >= worth}
    if not spoiled and not len(lone):
        return store, lone

    # Cut the limits down to where the remaining ordinary rows can be expected.
    store = _without_groups(store, list(spoiled))
    spare, least, greatest = _spare_weights(store), np.inf, -np.inf
    for key in np.setdiff1d(store.keys, lone).tolist():
        group, mean = store.group(key), store.parts[key].mean
        reach = REACH * np.sqrt(store.scatters[group].variances() / (spare[group] or np.inf))
        least, greatest = np.minimum(least, mean - reach), np.maximum(greatest, mean + reach)
    limits = {task: np.clip(each, least, greatest) for task, each in store.limits.items()}
    return replace(store, limits=limits), lone


def squares_by_class(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted sums of squares within the classes, and between them."""
    _, first, label = np.unique(label_of(store.keys), return_index=True, return_inverse=True)
    means, weights, totals = store.means(), store.weights, np.bincount(label, store.weights)
    # Measured from a class's first part, a column that is constant in the class gives exactly zero.
    offsets = means - means[first[label]]
    shifts = divide(segment_sum(weights[:, None] * offsets, label, len(first)), totals[:, None])
    within = store.variances() + weights @ (offsets - shifts[label]) ** 2
    return within, totals @ (means[first] - pooled(store.ordered).mean + shifts) ** 2


def _spare_weights(store: Store) -> dict[int, float]:
    """Return what each group's scatter is divided by to give a covariance."""
    spare: dict[int, float] = defaultdict(float)
    for key, part in store.parts.items():
        spare[store.group(key)] += part.weight - part.typical
    return spare


def suspect_columns(store: Store) -> np.ndarray:
    """Find the columns whose range is far wider than most parts are. Usually there are none."""
    some, spare = store.keys[:: -(-len(store.keys) // SAMPLED_PARTS)], _spare_weights(store)
    groups = [group for group in np.unique(store.group(some)).tolist() if spare[group] > 0]
    if len(groups) > 1:
        spreads = np.sqrt([store.scatters[group].variances() / spare[group] for group in groups])
    else:
        spreads = np.abs(np.diff(store.only(some).means(), axis=0, prepend=0))
    usual = np.sort(spreads, axis=0)[len(spreads) // 4]
    varies = np.count_nonzero(spreads, axis=0) > len(spreads) / 2  # A rare flag is not wild.
    is_wide = np.ptp(store.extremes(), axis=0) > empirical.WILD_DEVIATIONS * usual
    return np.flatnonzero(varies & is_wide)


def _survey(store: Store, suspect: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return the wild columns of each group that others can stand for, and the lone wild parts."""
    keys, rows, weights, label = store.keys, store.rows, store.weights, label_of(store.keys)
    groups, group = np.unique(store.group(keys), return_inverse=True)
    # *Siblings* are the groups that differ only in their fold.
    siblings, cell = (np.unique(each & CELL, return_inverse=True)[1] for each in (groups, keys))

    squares = np.array([store.scatters[each].variances(suspect) for each in groups.tolist()])
    # A part whose rows are all alike has no scatter, so only its mean shows where they lie.
    alike, means = (rows == 1) | ~squares[group].any(1), store.means(suspect)
    centres = np.median(means, axis=0)
    for ids in (label, cell):  # Use the median of a part's cell or class, if that has three parts.
        ranked, start, size = _ranked(means, ids)
        medians = ranked[start + (size - 1) // 2] / 2 + ranked[start + size // 2] / 2
        centres = np.where(size[:, None] >= 3, medians, centres)
    np.add.at(squares, group, (alike * weights)[:, None] * (means - centres) ** 2)

    totals = (np.bincount(group, each)[:, None] for each in (rows, weights))
    spoils = _outweighing(squares, siblings, *totals)
    wild = spoils[group].any(1)
    own = siblings[group]
    own_rows, own_kept = (np.bincount(own, x)[own] for x in (rows, rows * ~wild))
    class_rows, class_kept = (np.bincount(label, x)[label] for x in (rows, rows * ~wild))
    # A whole class or task that is unlike the others is no mistake. A cell of one row may be one,
    # and so may a small cell whose own rows disagree.
    is_small = (own_rows <= empirical.SMALL_CELL) & (class_kept >= empirical.PLENTY_OF_ROWS)
    replaceable = own_kept >= np.minimum(own_rows / 2, empirical.PLENTY_OF_ROWS)
    replaceable |= (own_rows == 1) & (class_kept > 0)
    replaceable |= is_small & (~alike | (own_kept > 0))
    spoiled = {int(groups[at]): suspect[spoils[at]] for at in group[wild & replaceable]}
    return spoiled, keys[wild & (class_rows == 1)]


def _ranked(values: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort each column by id and then by value. Give each row its id's start and length there."""
    ranked = np.vstack([np.sort(values[rows], axis=0) for _, rows in rows_by_code(ids)])
    sizes = np.bincount(ids)
    return ranked, (sizes.cumsum() - sizes)[ids], sizes[ids]


def _outweighing(
    squares: np.ndarray, siblings: np.ndarray, rows: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Mark the sums of squares (groups, columns) that outweigh those of all ordinary groups."""
    outweighs, far = empirical.WILD_OUTWEIGHS, empirical.WILD_DEVIATIONS**2
    # A usual variance is the lower quartile among a group's siblings, or among all groups.
    variances = squares / weight
    ranked, start, size = _ranked(variances, siblings)
    of_siblings = np.where(size[:, None] > 1, ranked[start + (size - 1) // 4], 0)
    varying = np.count_nonzero(variances, axis=0, keepdims=True)
    quartile = (varying - 1) // 4 - varying  # counted from the end, to leave out the zeros
    of_all = np.take_along_axis(np.sort(variances, axis=0), quartile, 0)
    ordinary = squares <= np.maximum(of_siblings, of_all) * weight * (outweighs + far / rows)

    rest, freedom = (squares * ordinary).sum(0), (rows * ordinary).sum(0) - 1
    known = (freedom >= LEAST_FREEDOM) & (np.count_nonzero(squares, axis=0) > len(squares) / 2)
    return known & (squares > rest * np.maximum(outweighs, far / np.maximum(freedom, 1)))


def _without_groups(store: Store, groups: list[int]) -> Store:
    """Drop some groups. Their siblings take on their weight, so that no class becomes rarer."""
    keys, weights = store.keys, store.weights
    stays = ~np.isin(store.group(keys), groups)
    _, siblings = np.unique(store.group(keys) & CELL, return_inverse=True)
    factors = divide(np.bincount(siblings, weights), np.bincount(siblings, weights * stays))
    of_part = dict(zip(keys[stays].tolist(), factors[siblings[stays]].tolist(), strict=True))
    of_group = {store.group(key): factor for key, factor in of_part.items()}
    parts = {key: store.parts[key].times(factor) for key, factor in of_part.items()}
    scatters = {group: store.scatters[group].times(factor) for group, factor in of_group.items()}

    # A cell with nothing left keeps one row in each of its parts, placed where its class lies.
    of_class = {label_of(key): part for key, part in parts.items()}
    for key in keys[~np.isin(keys & CELL, keys[stays] & CELL)].tolist():
        own = store.parts[key]
        weight = own.weight / own.rows
        parts[key] = Part(1, weight, weight, of_class.get(label_of(key), own).mean)
        scatters.setdefault(store.group(key), Scatter.empty(store.features))
    return replace(store, parts=parts, scatters=scatters)
