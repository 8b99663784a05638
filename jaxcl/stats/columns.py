"""What some of a store's parts say about each column, without any matrix."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.dtypes import bfloat16

from jaxcl.stats.batch import Key
from jaxcl.stats.parts import pooled
from jaxcl.stats.store import Store


class Squares(NamedTuple):
    """Each column's weighted sums of squares."""

    within: np.ndarray  # of the rows about their classes' means
    between: np.ndarray  # of those means about the mean of all
    freedom: int  # of the first


def centre_and_scale(
    store: Store, keys: Sequence[Key], emphasis: Callable[[Key], float]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of all rows, and each column's span; or its range, if no more was recorded."""
    whole = pooled([store.parts[key].times(emphasis(key) or 1) for key in keys])
    if whole.shape is None:
        return whole.mean, np.ptp(store.extremes({key[1] for key in keys}), axis=0)
    return whole.mean, np.hypot(2 * whole.shape[0].astype(float), whole.shape[1])


def within_parts(store: Store, keys: Sequence[Key], some: np.ndarray | None = None) -> np.ndarray:
    """The diagonal of the scatters, or `some` of it."""
    groups = dict.fromkeys(map(store.group, keys))
    return np.asarray(sum(store.scatters[group].variances(some) for group in groups))


def by_class(store: Store, keys: Sequence[Key]) -> Squares:
    """The analysis of variance."""
    within, between, freedom = within_parts(store, keys), np.zeros(store.features), 0
    overall = pooled([store.parts[key] for key in keys]).mean
    for _, own in itertools.groupby(sorted(keys, key=lambda key: key[2]), lambda key: key[2]):
        parts = [store.parts[key] for key in own]
        weights = np.array([part.weight for part in parts])
        offsets = np.array([part.mean - parts[0].mean for part in parts])
        mean = weights @ offsets / weights.sum()
        within += weights @ (offsets - mean) ** 2
        between += weights.sum() * (parts[0].mean - overall + mean) ** 2
        freedom += sum(part.rows for part in parts) - 1
    return Squares(within, between, freedom)


def _is_rounding(least: float, greatest: float) -> bool:
    """Whether one is the other in a narrower type, or printed with fewer digits."""
    for exact, rounded in ((least, greatest), (greatest, least)):
        with np.errstate(over="ignore"):
            typed = [float(dtype(exact)) for dtype in (np.float32, np.float16)]
        if rounded != float(f"{rounded:.3g}"):  # A round number is close to others by chance.
            typed += [float(bfloat16(exact)), *(float(f"{exact:.{n}g}") for n in range(6, 15))]
        if rounded in typed and exact != round(exact):
            return True
    return False


def varying(store: Store, keys: Sequence[Key], limits: np.ndarray) -> np.ndarray:
    """Which columns, with these least and greatest values, hold more than one number rounded."""
    size, width = np.abs(limits).max(0), limits[1] - limits[0]
    varies = width > 4 * np.finfo(float).eps * size
    # One limit may be the other rounded. It may also be an origin with real rows just
    # beside it, and then they are whole numbers, or are not all at the two limits.
    narrow = np.flatnonzero(varies & (width < size / 2**7))
    some = (
        narrow[[_is_rounding(*limits[:, column]) for column in narrow]] if len(narrow) else narrow
    )
    if len(some):
        weights = np.array([store.parts[key].weight for key in keys])
        means = np.array([store.parts[key].mean[some] for key in keys])
        inside = weights @ ((means - limits[0, some]) * (limits[1, some] - means))
        inside -= within_parts(store, keys, some)  # the sum of (x - least) * (greatest - x)
        varies[some] = inside > 1e-4 * weights.sum() * width[some] ** 2
    return varies
