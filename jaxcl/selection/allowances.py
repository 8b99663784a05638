"""What to allow for real rows not being the Gaussian surrogates that rules are judged on.

Real rows have heavier tails, so some outcomes are made *outliers*. And real classes have
look-alikes, which cost a quadratic rule much of its *gain* over a linear one. Both matter more
with many features, and the second more where the folds show `Margins.overdispersion`.

These are empirical, and the same for all data. docs/forecasts.md says where they come from.
"""

import numpy as np

from jaxcl.selection.choice import Settings
from jaxcl.selection.folds import Folds

FEW_FEATURES, MANY_FEATURES = 10, 1000
OUTLIER_SPREAD = 2.0
# Scaling by variance magnifies columns that are seldom used, whose surrogates are least like them.
VARIANCE_HANDICAP = 1.05
# A gain far larger than these is mostly real.
LARGE_ERROR_GAIN, LARGE_BRIER_GAIN = 0.2, 0.3


def wideness(folds: Folds) -> float:
    """From 0 for few features to 1 for many."""
    place = np.log(folds.natural.features / FEW_FEATURES) / np.log(MANY_FEATURES / FEW_FEATURES)
    return float(np.clip(place, 0, 1) ** 2)


def outlier_spreads(folds: Folds, count: int) -> np.ndarray:
    """(count, 1): what to multiply deviations by, so that up to 13% of them are outliers."""
    # The surrogates of a part with few rows are much like those rows, and need none.
    rows = np.average(folds.whole.counts.astype(float), weights=folds.whole.weights)
    share = (0.05 + 0.08 * wideness(folds)) * (rows - 1) / (rows + 2)
    is_outlier = np.diff(np.floor(share * np.arange(count + 1)))[:, None] > 0
    return np.where(is_outlier, np.float32(OUTLIER_SPREAD), np.float32(1))


def linear_allowance(folds: Folds, from_outliers: float, from_spread: float = 0.0) -> float:
    """How far off a linear rule's error may be, given what those two have added to it."""
    # With few features the rows may well be Gaussian, and that must lie well inside the interval.
    return float(np.hypot(2 * from_outliers / (1 + wideness(folds)) ** 1.5, from_spread / 2))


def ranking_spread(folds: Folds) -> float:
    """How far to widen margins, so that rules with no mistakes on surrogates still differ."""
    return 1 + 0.15 * wideness(folds)


def handicap(settings: Settings) -> float:
    """What to multiply a Brier score by, when the candidates differ in their target."""
    return VARIANCE_HANDICAP if settings.keywords.get("target") == "variance" else 1.0


def optimism(folds: Folds, mixture: Settings) -> float:
    """The share of its gain by which surrogates favour a mixture for its settings alone.

    They favour whitening by a covariance of few rows for each feature, and with many features,
    each component's own covariance.
    """
    shrinkage, blend = (mixture.keywords[name] for name in ("shrinkage", "blend"))
    crowding = min(9 * folds.natural.features / folds.effective_rows(folds.parts), 0.6)
    return crowding * (1 - shrinkage) + 0.15 * wideness(folds) * blend


def lost_in_ranking(folds: Folds, gain: float, overdispersion: float, optimism: float) -> float:
    """How much of a gain in Brier score to take back. A little overdispersion is mostly noise."""
    share = 1.75 * overdispersion**2 / (1 + wideness(folds)) + optimism
    return share * gain / (1 + gain / LARGE_BRIER_GAIN)


def lost_in_forecast(folds: Folds, gain: float, overdispersion: float) -> tuple[float, float]:
    """How much of a gain in error to take back, and how far off that may be."""
    share = min(1.6 * overdispersion + 0.35 * wideness(folds), 1)
    return share * gain / (1 + gain / LARGE_ERROR_GAIN), 0.13 * gain**0.5
