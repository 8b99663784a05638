"""What a store says about each column alone: whether it varies, and its centre and scale."""

import numpy as np
from jax.dtypes import bfloat16

from jaxcl._core import empirical
from jaxcl._core.arrays import divide, segment_sum
from jaxcl.stats.store import Store, label_of, pooled


def centre_and_span(store: Store, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and span, with each part's weight multiplied by its factor.

    A store that began before file format 3 knows no spans, and gives ranges in their place.
    """
    whole = pooled([part.times(x) for part, x in zip(store.ordered, factors.tolist(), strict=True)])
    if whole.spread is None:
        return whole.mean, np.ptp(store.extremes(), axis=0)
    return whole.mean, np.hypot(2 * whole.spread[0].astype(float), whole.spread[1])


def squares_by_class(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted sums of squares within the classes, and between them."""
    _, first, label = np.unique(label_of(store.keys), return_index=True, return_inverse=True)
    means, weights, totals = store.means(), store.weights, np.bincount(label, store.weights)
    # Measured from a class's first part, a column that is constant in the class gives exactly zero.
    offsets = means - means[first[label]]
    shifts = divide(segment_sum(weights[:, None] * offsets, label, len(first)), totals[:, None])
    within = store.variances() + weights @ (offsets - shifts[label]) ** 2
    return within, totals @ (means[first] - pooled(store.ordered).mean + shifts) ** 2


def has_few_rows(store: Store) -> bool:
    """Tell whether there are few rows for each class, or only copies of one row."""
    classes = len(np.unique(label_of(store.keys)))
    only_copies = len(store.parts) == classes and not store.variances().any()
    return only_copies or bool(store.rows.sum() <= empirical.FEW_ROWS * classes)


def scale_for_few_rows(store: Store, span: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """Scale all columns alike, except as far as their variances show that their units differ.

    The span of a few rows is mostly chance, or else is just what tells the classes apart.
    """
    within = squares_by_class(store)[0]
    logs = np.log(within[varies & (within > 0)])
    freedom, share = store.rows.sum() - len(np.unique(label_of(store.keys))), 0.0
    if freedom and len(logs) > 1:
        noise = 2 / freedom + 3 / freedom**2  # about the variance of the log of a sample variance
        excess = max(logs.var(ddof=1) - noise, 0)
        share = excess / (excess + empirical.EVIDENCE_OF_UNITS * noise)
    return span**share * span[varies].max() ** (1 - share)


def varying(store: Store) -> np.ndarray:
    """Mark the columns that vary. One number that was rounded in two ways does not count."""
    least, greatest = limits = store.extremes()
    size, width = np.abs(limits).max(0), greatest - least
    varies = width > 4 * np.finfo(float).eps * size
    narrow = np.flatnonzero(varies & (width < size / 2**7))
    # A limit that looks like the other one rounded may also be a round origin, with real values
    # just beside it. Then some rows lie strictly between the limits.
    if some := [column for column in narrow if _is_rounding(*limits[:, column])]:
        means = store.means(some)
        inside = store.weights @ ((means - least[some]) * (greatest[some] - means))
        inside -= store.variances(some)  # This leaves the sum of (x - least) * (greatest - x).
        varies[some] = inside > 1e-4 * store.weights.sum() * width[some] ** 2
    return varies


def _is_rounding(least: float, greatest: float) -> bool:
    """Tell whether one number is the other in a narrower type, or printed with fewer digits."""
    for exact, rounded in ((least, greatest), (greatest, least)):
        with np.errstate(over="ignore"):
            typed = [float(dtype(exact)) for dtype in (np.float32, np.float16)]
        if rounded != float(f"{rounded:.3g}"):  # A round number is close to others by chance.
            typed += [float(bfloat16(exact)), *(float(f"{exact:.{n}g}") for n in range(6, 15))]
        if rounded in typed and exact != round(exact):
            return True
    return False
