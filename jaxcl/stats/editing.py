"""Take rows or classes out of a store, so that it is as if they had never come."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxcl._core.arrays import rounded
from jaxcl.stats.batch import Expansion, RowsByPart
from jaxcl.stats.scatter import ROUNDING, Scatter, total
from jaxcl.stats.store import (
    Part,
    Store,
    combine,
    joined_prints,
    keys_by,
    label_of,
    pooled,
    task_of,
    widths,
)

# A float32 sum that falls to this share of what it was has about three digits left.
LEAST_REMAINDER = 1e-4


class NeverLearnedError(ValueError):
    """Some rows to unlearn cannot be among those of their cell. Its argument is the cell's key."""


def entangled_classes(store: Store, labels: list[int]) -> np.ndarray:
    """Return those of these classes that have added to a scatter which other classes share."""
    label, groups = label_of(store.keys), store.group(store.keys)
    goes = np.isin(label, labels)
    return np.unique(label[goes & (store.rows > 1) & np.isin(groups, groups[~goes])])


def without_classes(store: Store, labels: list[int]) -> Store:
    """Return the store without some classes, none of which may be entangled."""
    goes = np.isin(label_of(store.keys), labels)
    suspect = dict.fromkeys(task_of(store.keys[goes]).tolist(), True)
    return _with_narrower_limits(store.only(store.keys[~goes]), suspect)


def without_rows(
    store: Store, batch: RowsByPart, expand: Expansion, *, known: bool = False
) -> Store:
    """Return the store without a batch's rows.

    If the rows are `known` to have been learned, nothing is checked and the limits stay.
    """
    parts, scatters, left = dict(store.parts), dict(store.scatters), store.counts()
    left.subtract(batch.counts())
    ranks: Counter[int] = Counter()  # the most that the rank of each remaining scatter can be
    for key, rows in left.items():
        _expect(rows >= 0, key)
        if rows:
            ranks[store.group(key)] += rows - 1
    whole = pooled(store.ordered)
    # A few rows' worth of each column's variance, or of its rounding if it is constant.
    floor = 4 * whole.typical * (np.ptp(whole.ends, axis=0) ** 2 / 4 + (1e-6 * whole.mean) ** 2)
    at_limit: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(store.features, bool))

    pieces = batch.pieces(expand, store.features)
    for group, members in keys_by(store.group, pieces).items():
        if store.form == "low_rank" and scatters[group].diagonal is not None:
            raise ValueError("the 'low_rank' form has not kept enough to unlearn these rows")
        gone = Scatter.empty(store.features)
        for key in members:
            limits = store.limits[task_of(key)]
            for part, scatter, extremes in pieces[key]:
                # A feature that is worked out again may be rounded in another way.
                least, greatest = limits + ROUNDING * widths(limits) * [[1], [-1]]
                at_limit[task_of(key)] |= (extremes[0] <= least) | (extremes[1] >= greatest)
                old, lost = parts.pop(key), [scatter]
                _expect(known or _may_hold(old, part, limits), key)
                if old.rows > part.rows and old.weight - part.weight > 1e-12 * old.weight:
                    rest, shift = combine(old, part, -1)
                    parts[key] = _without_rounding(rest, old, limits)
                    lost.append(Scatter(shift))
                gone = total(lost, store.features, start=gone)
        remainder, possible = scatters.pop(group).minus(gone, ranks[group], floor)
        if not (known or possible):
            _expect(all(store.parts[each].knows_its_rows for each in members), key)
            raise ValueError(
                "so much has been unlearned that rounding has lost the rows that would be left. "
                "Forget the class or the task, and learn its other rows again."
            )
        if group in ranks:
            scatters[group] = remainder
    result = replace(store, parts=parts, scatters=scatters)
    return result if known else _with_narrower_limits(result.only(result.keys), at_limit)


def lost_feature(before: Store, after: Store) -> int | None:
    """Find a feature of which only rounding is left, as happens when a wild row is taken out."""
    changed = [x for group, x in before.scatters.items() if after.scatters.get(group, x) is not x]
    if not changed or (whole := pooled(after.ordered)).spread is None:
        return None
    left = whole.weight * whole.spread[0].astype(float) ** 2
    lost = (left > 0) & (left < LEAST_REMAINDER * sum(each.variances() for each in changed))
    return int(lost.argmax()) if lost.any() else None


def _with_narrower_limits(store: Store, suspect: Mapping[int, np.ndarray | bool]) -> Store:
    """Replace limits that may be the values of rows now gone by the `ends` of the remaining rows.

    `suspect` marks those features for each task that has lost rows.
    """
    limits, keys_of = dict(store.limits), keys_by(task_of, store.parts)
    for task in suspect.keys() & limits.keys():
        old, rest = limits[task], pooled([store.parts[key] for key in keys_of[task]])
        if rest.has_spread:
            # A column that holds one number, rounded in two ways, is known by its exact limits.
            wide = widths(old) > ROUNDING * np.abs(old).max(0)
            moved = np.abs(rest.ends - old) > ROUNDING * widths(old)  # A binary column's do not.
            limits[task] = np.where(suspect[task] & wide & moved, np.clip(rest.ends, *old), old)
        else:  # A task from before file format 3 is scaled by its ranges, which are only blurred.
            limits[task] = np.where(suspect[task], rounded(old, (old[1] - old[0]) / 16), old)
    return replace(store, limits=limits)


def _expect(was_learned: bool, key: int) -> None:
    if not was_learned:
        raise NeverLearnedError(key)


def _may_hold(part: Part, gone: Part, limits: np.ndarray) -> bool:
    """Tell whether a part's fingerprints, weight and mean allow that some rows are its own."""
    prints = joined_prints(part, gone, -1)
    if prints is not None and prints[1].min() < 0:
        return False
    left = (part.weight - gone.weight) / part.weight
    if part.rows > gone.rows:
        return left > 1e-12
    # A mean's rounding grows as its rows go, and a column that is now constant gives no scale.
    width = limits[1] - limits[0]
    moved = (width > 0) & (np.abs(part.mean - gone.mean) > 0.05 * width)
    return abs(left) <= 1e-3 and bool(moved.mean() <= 1 / 3)


def _without_rounding(rest: Part, old: Part, limits: np.ndarray) -> Part:
    """Make a column that is now constant exactly so, or its rounding would look like a signal."""
    # The weights' squares cancel sooner than the weights do, so they are kept within their bounds.
    typical = float(np.clip(rest.typical, rest.weight / rest.rows, rest.weight))
    if old.spread is None:
        return replace(rest, typical=typical)
    share = np.sqrt(ROUNDING * old.weight / rest.weight)
    noise = share * old.spread[0].astype(float)
    constant = (noise > 0) & (True if rest.spread is None else rest.spread[0] < noise)
    # Its value is taken to be a limit if it lies near one, and otherwise a round number.
    near = share * np.where(constant, noise, 1)
    step = 10 ** np.floor(np.log10(near))
    rounded = (rest.mean / step).round() * step
    value = np.select(list(np.abs(limits - rest.mean) < near), limits, rounded)
    spread = None if rest.spread is None else rest.spread * ~constant
    return replace(rest, typical=typical, mean=np.where(constant, value, rest.mean), spread=spread)
