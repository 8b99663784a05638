"""Taking rows or classes out of a store, so that it is as if they had never come."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from jaxcl._host.ids import Id, listing
from jaxcl.stats.batch import Batch, Expansion, Key, widths
from jaxcl.stats.parts import Part, pooled
from jaxcl.stats.sample import NeverLearnedError
from jaxcl.stats.scatter import ROUNDING, Scatter, total
from jaxcl.stats.store import Group, Store

# A float32 sum that falls to this share of what it was has about three digits left.
LEAST_REMAINDER = 1e-4


def without_classes(store: Store, labels: Collection[Id]) -> Store:
    """A scatter can stay if none of its rows go, or only ones that were alone in their parts."""
    parts = {key: part for key, part in store.parts.items() if key[2] not in labels}
    groups, gone = set(map(store.group, parts)), store.parts.keys() - parts.keys()
    if mixed := {
        key[2] for key in gone if store.group(key) in groups and store.parts[key].rows > 1
    }:
        raise ValueError(
            f"in the {store.form!r} form class {listing(mixed)} shares a covariance with others, "
            "so it cannot be forgotten. If you have its rows, unlearn them; or forget its tasks."
        )
    scatters = {group: each for group, each in store.scatters.items() if group in groups}
    everywhere = np.ones(store.features, bool)
    return _limited(
        replace(store, parts=parts, scatters=scatters), {k[1]: everywhere for k in gone}
    )


def without_rows(store: Store, batch: Batch, expand: Expansion, *, checked: bool = True) -> Store:
    """The statistics of all other rows: Chan's update run backward.

    Unless it is `checked`, the rows are known to have been learned, and the limits are left alone.
    """
    parts, scatters, members = dict(store.parts), dict(store.scatters), defaultdict(list)
    for key, rows in batch.counts().items():
        if key not in parts or rows > parts[key].rows:
            raise NeverLearnedError(key[1:])
        members[store.group(key)].append(key)
    touched: dict[Id, np.ndarray] = defaultdict(lambda: np.zeros(store.features, bool))
    freedom = _freedom(store, store.counts() - batch.counts())
    whole = pooled(list(parts.values()))
    # A few rows' worth of each column's variance, or of its rounding if it is constant.
    floor = 4 * whole.typical * (np.ptp(whole.ends, axis=0) ** 2 / 4 + (1e-6 * whole.mean) ** 2)
    for group, keys in members.items():
        if store.form == "low_rank" and scatters[group].diagonal is not None:
            raise ValueError("the 'low_rank' form has not kept enough to unlearn these rows")
        pieces = []
        for key in keys:
            limits = store.limits[key[1]]
            for factor, part, extremes in batch.pieces(key, expand, store.features):
                pieces += [Scatter(factor), _take(parts, key, part, limits, checked)]
                touched[key[1]] |= (extremes[0] <= limits[0]) | (extremes[1] >= limits[1])
            pieces = [total(pieces, store.features)]
        rest = scatters.pop(group).minus(pieces[0], freedom.get(group, 0), floor, checked=checked)
        if rest is None:
            raise NeverLearnedError(keys[0][1:])
        scatters |= {group: rest} if group in freedom else {}
    return _limited(replace(store, parts=parts, scatters=scatters), touched if checked else {})


def check_precision(before: Store, after: Store, describe: Callable[[int], str]) -> None:
    """Refuse a result that is mostly rounding, as it is once a wild row is taken out."""
    changed = [
        group
        for group, each in before.scatters.items()
        if after.scatters.get(group, each) is not each
    ]
    whole = pooled(list(after.parts.values()))
    if not changed or whole.shape is None:
        return
    left = whole.weight * whole.shape[0].astype(float) ** 2
    had = sum(before.scatters[group].variances() for group in changed)
    if (lost := (left > 0) & (left < LEAST_REMAINDER * had)).any():
        raise ValueError(
            f"in column {describe(int(lost.argmax()))} these rows outweigh all others so far that "
            "rounding has lost those. Forget the class or the task, and learn its other rows again."
        )


def _freedom(store: Store, counts: Mapping[Key, int]) -> dict[Group, int]:
    """The most that each scatter's rank can be."""
    freedom: dict[Group, int] = defaultdict(int)
    for key, rows in counts.items():
        freedom[store.group(key)] += rows - 1
    return dict(freedom)


def _take(
    parts: dict[Key, Part], key: Key, gone: Part, limits: np.ndarray, checked: bool
) -> Scatter:
    """Take some rows out of a part, in place. Returns what their mean had added to the scatter."""
    old = parts.pop(key)
    weight = old.weight - gone.weight
    if old.rows == gone.rows:
        # A mean's rounding grows as its rows go, and a column that is now constant gives no scale.
        width = limits[1] - limits[0]
        moved = (width > 0) & (np.abs(old.mean - gone.mean) > 0.05 * width)
        if checked and (abs(weight) > 1e-3 * old.weight or moved.mean() > 1 / 3):
            raise NeverLearnedError(key[1:])
        return Scatter.empty(len(old.mean))
    if weight <= 1e-12 * old.weight:
        if checked:
            raise NeverLearnedError(key[1:])
        return Scatter.empty(len(old.mean))
    rest = pooled([old, gone._replace(rows=-gone.rows)])
    # The weights' squares cancel sooner than the weights do, so they are kept within their bounds.
    typical = float(np.clip(rest.typical, rest.mean_weight, rest.weight))
    parts[key] = _settled(rest._replace(typical=typical), old, limits)
    return Scatter(np.sqrt(weight * gone.weight / old.weight) * (gone.mean - rest.mean)[None])


def _settled(rest: Part, old: Part, limits: np.ndarray) -> Part:
    """A column that is now constant must be exactly so, or its rounding would seem to tell."""
    if old.shape is None:
        return rest
    noise = old.shape[0].astype(float) * np.sqrt(ROUNDING * old.weight / rest.weight)
    constant = (noise > 0) & (True if rest.shape is None else rest.shape[0] < noise)
    near = np.where(constant, noise, 1) * np.sqrt(ROUNDING * old.weight / rest.weight)
    step = 10 ** np.floor(np.log10(near))
    value = np.select(
        list(np.abs(limits - rest.mean) < near), limits, (rest.mean / step).round() * step
    )
    shape = None if rest.shape is None else rest.shape * ~constant
    return rest._replace(mean=np.where(constant, value, rest.mean), shape=shape)


def _limited(store: Store, touched: Mapping[Id, np.ndarray]) -> Store:
    """Limits that may have been the lost rows' own values give way to the ends of what is left."""
    of_task = defaultdict(list)
    for key, part in store.parts.items():
        of_task[key[1]].append(part)
    limits = {task: each for task, each in store.limits.items() if task in of_task}
    for task in touched.keys() & limits.keys():
        if (rest := pooled(of_task[task])).has_shape:
            old = limits[task]
            # A column that holds one number, rounded in two ways, is known by its very limits.
            wide = widths(old) > ROUNDING * np.abs(old).max(0)
            moved = np.abs(rest.ends - old) > ROUNDING * widths(old)  # A binary column's do not.
            limits[task] = np.where(touched[task] & wide & moved, np.clip(rest.ends, *old), old)
    return replace(store, limits=limits)
