"""What to allow for real rows not being the Gaussian stand-ins that rules are judged on.

Real rows have heavier tails, so some outcomes are made *outliers*. And real classes have
look-alikes, which cost a quadratic rule much of its *gain* over a linear one. Both matter more
with many features, and the second more where the folds show an *excess* (see `Margins.excess`).

These are empirical, and the same for all data. docs/forecasts.md says where they come from.
"""

import numpy as np

from jaxcl.estimators.continual.storage.view import View

FEW_FEATURES, MANY_FEATURES = 10, 1000
OUTLIER_SPREAD = 2.0
# Scaling by variance magnifies columns that are seldom used, whose stand-ins are least like them.
VARIANCE_HANDICAP = 1.05
# A gain far larger than these is mostly real.
LARGE_ERROR_GAIN, LARGE_BRIER_GAIN = 0.2, 0.3


def wideness(view: View) -> float:
    """From 0 for few features to 1 for many."""
    place = np.log(view.store.features / FEW_FEATURES) / np.log(MANY_FEATURES / FEW_FEATURES)
    return float(np.clip(place, 0, 1) ** 2)


def outlier_spreads(view: View, count: int) -> np.ndarray:
    """(count, 1): what to multiply deviations by, so that up to 13% of them are outliers."""
    # The stand-ins of a part with few rows are much like those rows, and need none.
    rows = np.average(view.counts, weights=view.counts)
    share = (0.05 + 0.08 * wideness(view)) * (rows - 1) / (rows + 2)
    is_outlier = np.diff(np.floor(share * np.arange(count + 1)))[:, None] > 0
    return np.where(is_outlier, np.float32(OUTLIER_SPREAD), np.float32(1))


def linear_doubt(view: View, from_outliers: float, from_spread: float = 0.0) -> float:
    """How far off a linear rule's error may be, given what those two have added to it."""
    # With few features the rows may well be Gaussian, and that must lie well inside the interval.
    return float(np.hypot(2 * from_outliers / (1 + wideness(view)) ** 1.5, from_spread / 2))


def ranking_spread(view: View) -> float:
    """How far to widen margins, so that rules with no mistakes on stand-ins still differ."""
    return 1 + 0.15 * wideness(view)


def optimism(view: View, shrinkage: float, blend: float) -> float:
    """The share of its gain by which stand-ins flatter a mixture for its settings alone.

    They favour whitening by a covariance of few rows for each feature, and with many features,
    each component's own covariance.
    """
    crowding = min(9 * view.store.features / view.counts.sum(), 0.6)
    return crowding * (1 - shrinkage) + 0.15 * wideness(view) * blend


def lost_in_ranking(view: View, gain: float, excess: float, optimism: float) -> float:
    """How much of a gain in Brier score to take back. A small excess is mostly noise."""
    share = 1.75 * excess**2 / (1 + wideness(view)) + optimism
    return share * gain / (1 + gain / LARGE_BRIER_GAIN)


def lost_in_forecast(view: View, gain: float, excess: float) -> tuple[float, float]:
    """How much of a gain in error to take back, and how far off that may be."""
    share = min(1.6 * excess + 0.35 * wideness(view), 1)
    return share * gain / (1 + gain / LARGE_ERROR_GAIN), 0.13 * gain**0.5
