"""Wild rows, such as a -9999 among values near 1: found in the statistics, and set aside.

No row can be taken out of a scatter, but a wild one spoils only its own fold of its cell, and the
other folds show that. Those then stand for the whole cell. The store itself is left as it is, so
order, batching, merging and forgetting still change nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._arrays import divide
from jaxcl._host.ids import Id, positions
from jaxcl.estimators.continual.storage import columns
from jaxcl.estimators.continual.storage.batch import Key
from jaxcl.estimators.continual.storage.parts import Part
from jaxcl.estimators.continual.storage.store import Group, Store
from jaxcl.stats.scatter import Scatter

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
    of_key = [store.group(key) for key in keys]
    parts = pd.DataFrame(
        {
            "task": _numbered([key[1] for key in keys]),
            "label": _numbered([key[2] for key in keys]),
            "group": _numbered(of_key),
            "siblings": _numbered([group[1:] for group in of_key]),
            "rows": [store.parts[key].rows for key in keys],
            "weight": [store.parts[key].weight for key in keys],
        }
    )
    group = parts["group"].to_numpy()
    squares = np.array([store.scatters[each].variances(suspect) for each in dict.fromkeys(of_key)])
    # A part whose rows are all alike has no scatter, so only its mean shows where they lie.
    alike = (parts["rows"] == 1) | ~squares[group].any(1)
    means = pd.DataFrame(np.array([store.parts[key].mean[suspect] for key in keys]))
    offsets = (means - _centres(means, parts)).to_numpy()
    np.add.at(squares, group, (alike * parts["weight"]).to_numpy()[:, None] * offsets**2)

    groups = parts.groupby("group").agg({"siblings": "first", "rows": "sum", "weight": "sum"})
    spoils = _outweighing(squares, groups)
    wild = spoils[group].any(1)
    if not wild.any():
        return {}, set()
    counts = parts[["rows"]].assign(kept=parts["rows"] * ~wild)
    own, of_class = (counts.groupby(parts[by]).transform("sum") for by in ("siblings", "label"))
    # A whole class or task that is unlike the others is no slip. A cell of one row may be,
    # and so may a small one whose own rows disagree.
    replaceable = own["kept"] >= np.minimum(own["rows"] / 2, PLENTY)
    replaceable |= (own["rows"] == 1) & (of_class["kept"] > 0)
    uneven = ~alike | (own["kept"] > 0)
    replaceable |= uneven & (own["rows"] <= SMALL_CELL) & (of_class["kept"] >= PLENTY)
    spoiled = np.flatnonzero(wild & replaceable)
    return (
        {of_key[at]: suspect[spoils[group[at]]] for at in spoiled},
        {keys[at] for at in np.flatnonzero(wild & (of_class["rows"] == 1)).tolist()},
    )


def _numbered(ids: list[Any]) -> list[int]:
    return list(map(positions(dict.fromkeys(ids)).__getitem__, ids))


def _centres(means: pd.DataFrame, parts: pd.DataFrame) -> pd.DataFrame:
    """For each part, the median of its cell, its class or all: the first with three parts."""
    centres = means * 0 + means.median()
    for ids in ([parts["label"]], [parts["label"], parts["task"]]):
        enough = parts["rows"].groupby(ids).transform("size") >= 3
        centres[enough] = means.groupby(ids).transform("median")[enough]
    return centres


def _outweighing(squares: np.ndarray, groups: pd.DataFrame) -> np.ndarray:
    """Which of the groups' sums of squares (groups, columns) are wild."""
    weight, rows = (groups[name].to_numpy()[:, None] for name in ("weight", "rows"))
    variances = pd.DataFrame(squares / weight)
    siblings = variances.groupby(groups["siblings"].to_numpy())
    of_siblings = siblings.transform("quantile", 0.25, interpolation="lower").to_numpy()
    of_all = variances[variances > 0].quantile(0.25, interpolation="lower").to_numpy()
    usual = np.fmax(of_siblings * (siblings.transform("size").to_numpy() > 1)[:, None], of_all)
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
