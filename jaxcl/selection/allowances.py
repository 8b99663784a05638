"""What to allow for real rows not being the Gaussian surrogates that rules are judged on.

Real rows have heavier tails, so some outcomes are made *outliers*. And real classes have
look-alikes, which cost a quadratic rule much of its *gain* over a linear one, the more so where the
folds show `Margins.overdispersion`.

The numbers are empirical, and the same for all data. `benchmarks/allowances.py` fits them.
"""

from dataclasses import dataclass

import numpy as np

from jaxcl.selection.choice import Settings
from jaxcl.selection.folds import Folds

OUTLIER_SPREAD = 2.0


@dataclass(frozen=True)
class Allowances:
    """Every fitted constant of the search, of a modelled forecast and of `is_novel`."""

    # In ranking, the share of a gain in Brier score that is taken back:
    overdispersed: float = 0.4  # for each unit of overdispersion,
    crowded: float = 0.3  # and where rows are few beside the features.
    # In a forecast, for each tenfold of the features:
    outliers: float = 0.04  # the share of outcomes that are outliers,
    wide: float = 0.2  # and beyond ten features, the share of a gain in error that is lost.
    look_alikes: float = 1.5  # More of it is lost for each unit of overdispersion.
    # How far off a forecast may be:
    tails_doubt: float = 2.0  # for what outliers have added to a linear rule's,
    gain_doubt: float = 0.2  # and for the square root of a gain.
    # For novelty: the share of real rows' further straying that leads away from every class.
    outward: float = 0.5

    def outlier_spreads(self, folds: Folds, count: int) -> np.ndarray:
        """(count, 1): what to multiply deviations by, so that some of them are outliers."""
        # The surrogates of a part with few rows are much like those rows, and need none.
        rows = np.average(folds.whole.counts.astype(float), weights=folds.whole.weights)
        share = self.outliers * _tenfolds(folds) * (rows - 1) / (rows + 2)
        is_outlier = np.diff(np.floor(share * np.arange(count + 1)))[:, None] > 0
        return np.where(is_outlier, np.float32(OUTLIER_SPREAD), np.float32(1))

    def lost_in_ranking(self, folds: Folds, mixture: Settings, overdispersion: float) -> float:
        """The share of its gain to take back. Ten rows for each feature are half crowded.

        Surrogates favour whatever leans on a covariance of few rows: the pooled one, or their own.
        """
        features, keywords = folds.natural.features, mixture.keywords
        crowding = features / (features + folds.effective_rows(folds.parts) / 10)
        reliance = 1 - keywords["shrinkage"] + keywords["blend"]
        return self.overdispersed * overdispersion + self.crowded * crowding * reliance

    def lost_in_forecast(self, folds: Folds, overdispersion: float) -> float:
        """The share of its gain to take back."""
        return min(self.wide * (_tenfolds(folds) - 1) + self.look_alikes * overdispersion, 1)

    def doubt_of_tails(self, folds: Folds, added: float) -> float:
        """With few features the rows may well be Gaussian, which must lie inside the interval."""
        return self.tails_doubt * abs(added) / _tenfolds(folds) ** 0.5

    def doubt_of_gain(self, gain: float) -> float:
        """It falls slowly with the gain, as surrogates flatter a rule that errs little."""
        return self.gain_doubt * gain**0.5


def _tenfolds(folds: Folds) -> float:
    return max(float(np.log10(folds.natural.features)), 1)


FITTED = Allowances()
