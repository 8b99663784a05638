"""Wild rows, such as a -9999 among values near 1: found in the statistics, and set aside.

No row can be taken out of a scatter, but a wild one spoils only its own fold of its cell, and the
other folds show that. Those then stand for the whole cell. The store itself is left as it is, so
order, batching, merging and forgetting still change nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core.arrays import divide
from jaxcl._core.codes import numbered
from jaxcl._host.ids import Id
from jaxcl.stats import columns
from jaxcl.stats.batch import Key
from jaxcl.stats.parts import Part
from jaxcl.stats.scatter import Scatter
from jaxcl.stats.store import Group, Store

# A wild row lies this many standard deviations out, and adds this many times more to its column's
# scatter than all ordinary rows do. Nearer ones cost less accuracy than a lost fold would.
DEVIATIONS, OUTWEIGHS = 20, 4
LEAST_FREEDOM = 8  # of the ordinary rows, for their spread to be known
PLENTY = 30  # rows, which may stand for a cell even if most of its rows are set aside
SMALL_CELL = 15  # rows, of which one fold may well hold most
WORTH_A_FOLD = 0.05  # of all that the columns say about the classes
SAMPLED_PARTS = 64
REACH = 4  # standard deviations, within which ordinary rows are taken to lie


def tamed(store: Store, keys: Sequence[Key]) -> tuple[Store, set[Key]]:
    """The store without its wild folds; and the parts that are far out but have no replacement.

    Those are the only row of their class. `keys` are all parts', in an order that is always theirs.
    """
    suspect = _suspect_columns(store, keys)
    spoiled, far = _survey(store, keys, suspect) if len(suspect) else ({}, set())
    wild: set[Group] = set()
    if spoiled:
        # A wild value in a column that says little is cheaper than the loss of its fold.
        rest = _without(store, keys, spoiled)
        within, between, _ = columns.by_class(rest, [key for key in rest.parts if key not in far])
        says = divide(between, within + between)
        wild = {g for g, own in spoiled.items() if says[own].sum() >= WORTH_A_FOLD * says.sum()}
    if not wild and not far:
        return store, set()
    store = _without(store, keys, wild)
    ordinary = [key for key in keys if key in store.parts and key not in far]
    return replace(store, limits=_narrowed(store, ordinary)), far


def _spare(store: Store) -> dict[Group, float]:
    """What each scatter is divided by to give a covariance."""
    spare = dict.fromkeys(store.scatters, 0.0)
    for key, part in store.parts.items():
        spare[store.group(key)] += part.weight - part.typical
    return spare


def _suspect_columns(store: Store, keys: Sequence[Key]) -> np.ndarray:
    """Those whose range is far wider than most parts of a sample are. Usually there are none."""
    some, spare = keys[:: -(-len(keys) // SAMPLED_PARTS)], _spare(store)
    groups = [group for group in dict.fromkeys(map(store.group, some)) if spare[group] > 0]
    if len(groups) > 1:
        spreads = np.sqrt([store.scatters[group].variances() / spare[group] for group in groups])
    else:
        spreads = np.abs(np.diff([store.parts[key].mean for key in some], axis=0, prepend=0))
    usual = np.sort(spreads, axis=0)[len(spreads) // 4]
    least, greatest = store.extremes(store.limits)
    varies = np.count_nonzero(spreads, axis=0) > len(spreads) / 2  # A rare flag is not wild.
    return np.flatnonzero(varies & (greatest - least > DEVIATIONS * usual))


def _survey(
    store: Store, keys: Sequence[Key], suspect: np.ndarray
) -> tuple[dict[Group, np.ndarray], set[Key]]:
    """The groups that others can stand for, each with the columns it spoils; and the far parts."""
    groups, group = numbered([store.group(key) for key in keys])
    _, siblings = numbered([each[1:] for each in groups])
    _, label = numbered([key[2] for key in keys])
    _, cell = numbered([key[1:] for key in keys])
    parts = [store.parts[key] for key in keys]
    rows, weight = np.array([(part.rows, part.weight) for part in parts]).T

    squares = np.array([store.scatters[each].variances(suspect) for each in groups])
    # A part whose rows are all alike has no scatter, so only its mean shows where they lie.
    alike = (rows == 1) | ~squares[group].any(1)
    means = np.array([part.mean[suspect] for part in parts])
    offsets = means - _centres(means, label, cell)
    np.add.at(squares, group, (alike * weight)[:, None] * offsets**2)

    totals = (np.bincount(group, each)[:, None] for each in (rows, weight))
    spoils = _outweighing(squares, siblings, *totals)
    wild = spoils[group].any(1)
    if not wild.any():
        return {}, set()
    (own_rows, own_kept), (class_rows, class_kept) = (
        [np.bincount(ids, each)[ids] for each in (rows, rows * ~wild)]
        for ids in (siblings[group], label)
    )
    # A whole class or task that is unlike the others is no slip. A cell of one row may be,
    # and so may a small one whose own rows disagree.
    replaceable = own_kept >= np.minimum(own_rows / 2, PLENTY)
    replaceable |= (own_rows == 1) & (class_kept > 0)
    uneven = ~alike | (own_kept > 0)
    replaceable |= uneven & (own_rows <= SMALL_CELL) & (class_kept >= PLENTY)
    spoiled = np.unique(group[wild & replaceable])
    return (
        {groups[at]: suspect[spoils[at]] for at in spoiled},
        {keys[at] for at in np.flatnonzero(wild & (class_rows == 1)).tolist()},
    )


def _ranked(values: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column sorted by id, then value; and for each row, its id's start and length there."""
    order = np.lexsort(np.broadcast_arrays(values, ids[:, None]), axis=0)
    sizes = np.bincount(ids)
    return np.take_along_axis(values, order, 0), (sizes.cumsum() - sizes)[ids], sizes[ids]


def _centres(means: np.ndarray, label: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """For each part, the median of its cell, its class or all: the first with three parts."""
    centres = np.median(means, axis=0)
    for ids in (label, cell):
        ranked, start, size = _ranked(means, ids)
        medians = ranked[start + (size - 1) // 2] / 2 + ranked[start + size // 2] / 2
        centres = np.where(size[:, None] >= 3, medians, centres)
    return centres


def _outweighing(
    squares: np.ndarray, siblings: np.ndarray, rows: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Which of the groups' sums of squares (groups, columns) are wild, by lower quartiles."""
    variances = squares / weight
    ranked, start, size = _ranked(variances, siblings)
    of_siblings = np.where(size[:, None] > 1, ranked[start + (size - 1) // 4], 0)
    varying = np.count_nonzero(variances, axis=0, keepdims=True)
    quartile = (varying - 1) // 4 - varying  # from the end, so as to leave out the zeros
    of_all = np.take_along_axis(np.sort(variances, axis=0), quartile, 0)
    usual = np.maximum(of_siblings, of_all)
    ordinary = squares <= usual * weight * (OUTWEIGHS + DEVIATIONS**2 / rows)

    rest, freedom = (squares * ordinary).sum(0), (rows * ordinary).sum(0) - 1
    known = (freedom >= LEAST_FREEDOM) & (np.count_nonzero(squares, axis=0) > len(squares) / 2)
    limit = rest * np.maximum(OUTWEIGHS, DEVIATIONS**2 / np.maximum(freedom, 1))
    return known & (squares > limit)


def _without(store: Store, keys: Sequence[Key], wild: Collection[Group]) -> Store:
    """The other folds take on the wild ones' weight, so that no class becomes rarer."""
    before: dict[Group, float] = defaultdict(float)
    after: dict[Group, float] = defaultdict(float)
    for key in keys:
        group = store.group(key)
        before[group[1:]] += store.parts[key].weight
        after[group[1:]] += store.parts[key].weight * (group not in wild)
    factor = {g: before[g[1:]] / after[g[1:]] for g in store.scatters if g not in wild}
    scatters = {group: store.scatters[group].times(factor[group]) for group in factor}
    parts = {
        key: store.parts[key].times(factor[store.group(key)])
        for key in keys
        if store.group(key) in factor
    }
    # A cell with nothing left keeps one row, where its class lies.
    cells, of_class = {key[1:] for key in parts}, {key[2]: part for key, part in parts.items()}
    for key in keys:
        if key[1:] not in cells:
            weight = store.parts[key].mean_weight
            parts[key] = Part(1, of_class.get(key[2], store.parts[key]).mean, weight, weight)
            scatters.setdefault(store.group(key), Scatter.empty(store.features))
    return replace(store, parts=parts, scatters=scatters)


def _narrowed(store: Store, keys: Sequence[Key]) -> dict[Id, np.ndarray]:
    """Each task's limits, cut down to where the rows of these parts can be expected."""
    spare, least, greatest = _spare(store), np.inf, -np.inf
    for key in keys:
        group, mean = store.group(key), store.parts[key].mean
        reach = REACH * np.sqrt(store.scatters[group].variances() / (spare[group] or np.inf))
        least, greatest = np.minimum(least, mean - reach), np.maximum(greatest, mean + reach)
    return {task: np.clip(limits, least, greatest) for task, limits in store.limits.items()}
