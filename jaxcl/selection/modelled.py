"""A trial on surrogates, corrected for the ways in which real rows differ from them.

Real rows have heavier tails, so some outcomes are made *outliers*. Real classes also have
look-alikes, which cost a quadratic rule much of its *gain* over a linear one. So part of that gain
is discounted, and more where the folds show `Margins.overdispersion`. The sizes of these
corrections are in `_core/empirical.py`.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxcl._core import empirical
from jaxcl.selection import calibration
from jaxcl.selection.choice import Choice, Settings
from jaxcl.selection.folds import Folds, Splits
from jaxcl.selection.margins import Margins, Panel
from jaxcl.selection.trial import RANKING_RIVALS, Trial, Turn, joined_scores

WIDEST_SPREAD, BISECTIONS = 8.0, 12  # of the search for margins that give a wanted error


class Modelled(Trial):
    """A trial on surrogates.

    A quadratic candidate needs exact surrogates, and its linear part must be a candidate too.
    """

    def __init__(self, splits: Splits, turns: list[Turn]) -> None:
        super().__init__(splits, turns)
        self.panel = panel = Panel(self.folds, self.part, self.weight)

        @functools.lru_cache(3)  # Margins are large, so only the last few are kept.
        def margins(candidate: Settings) -> Margins:
            return Margins(panel, joined_scores(turns, candidate))

        self.margins = margins

    def best(self, among: Sequence[Settings]) -> Settings:
        """Rank by the Brier score, after discounting a quadratic rule's gain.

        With few rows, one of many would win by luck, so it must beat the first by a standard error.
        """
        brier_of, rows = functools.cache(self._brier), max(self.panel.rows, 1)
        losses: dict[Settings, float] = {}
        good_enough = np.inf
        for candidate in among:
            loss = brier_of(candidate)
            # The discount only adds to a loss, so a candidate that is behind already can skip it.
            if candidate.is_quadratic and loss <= good_enough:
                gain = max(brier_of(candidate.linear_part) - loss, 0)
                loss += gain * self._ranking_discount(candidate)
            if self.folds.few and losses:
                loss += ((losses[among[0]] + 1 / rows) / (2 * rows)) ** 0.5
            if candidate.keywords.get("target") == "variance":
                loss *= empirical.HANDICAP_OF_VARIANCE
            losses[candidate] = loss
            good_enough = min(good_enough, loss * empirical.NEAR_TIE + 1e-6)
        return next((each for each in among if losses[each] <= good_enough), among[0])

    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """Calibrate and count mistakes on scores as real rows would have them."""
        panel, (scores, allowance) = self.panel, self.simulate(choice)
        if calibrate:
            temperature, _ = calibration.judge(scores, panel.truth, panel.rows)
            choice = replace(choice, temperature=temperature, knee=None)
        outcomes = self._outcomes(self.part[panel.source], scores, panel.rows)
        return replace(choice, outcomes=outcomes).with_uncertainty(float(allowance))

    def simulate(self, choice: Choice) -> tuple[np.ndarray, float]:
        """Return corrected scores (outcomes, classes), and how far off their error may be."""
        folds, error, margins = self.folds, self.panel.error, self.margins(choice.settings)
        heavy = choice.spread * outlier_spreads(folds, len(self.panel.source))
        gaussian = error(margins.outcomes())
        if not choice.settings.is_quadratic:
            outcomes = margins.outcomes(heavy)
            return outcomes, uncertainty_of_tails(folds, error(outcomes) - gaussian)

        discount = empirical.FORECAST_DISCOUNT_FOR_WIDTH * (_tenfolds(folds) - 1)
        overdispersion = self._overdispersion(choice.settings)
        discount += empirical.FORECAST_DISCOUNT_FOR_OVERDISPERSION * overdispersion
        baseline = self.margins(choice.baseline or choice.settings.linear_part)
        gain = max(error(baseline.outcomes(heavy)) - gaussian, 0)
        return self._widened(margins, gaussian + min(discount, 1) * gain), uncertainty_of_gain(gain)

    def _brier(self, candidate: Settings) -> float:
        outcomes = self.margins(candidate).outcomes()
        return calibration.judge(outcomes, self.panel.truth, self.panel.rows, RANKING_RIVALS)[1]

    def _overdispersion(self, candidate: Settings) -> float:
        linear = self.margins(candidate.linear_part)
        return self.margins(candidate).overdispersion(linear)

    def _ranking_discount(self, mixture: Settings) -> float:
        """Return the fraction by which to discount a mixture's gain in Brier score.

        Surrogates flatter a rule that relies on covariances of few rows, whether pooled or each
        component's own. That term is at half strength at ten rows for each feature.
        """
        features, keywords = self.folds.natural.features, mixture.keywords
        scarcity = features / (features + self.folds.effective_rows(self.folds.parts) / 10)
        reliance = 1 - keywords["shrinkage"] + keywords["blend"]
        discount = empirical.RANKING_DISCOUNT_FOR_OVERDISPERSION * self._overdispersion(mixture)
        return discount + empirical.RANKING_DISCOUNT_FOR_FEW_ROWS * scarcity * reliance

    def _widened(self, margins: Margins, error: float) -> np.ndarray:
        """Return outcomes whose margins are just wide enough to give this error."""
        narrow, wide = 1.0, WIDEST_SPREAD
        for _ in range(BISECTIONS):
            middle = (narrow + wide) / 2
            too_wide = self.panel.error(margins.outcomes(middle)) > error
            narrow, wide = (narrow, middle) if too_wide else (middle, wide)
        return margins.outcomes(narrow)


def outlier_spreads(folds: Folds, count: int) -> np.ndarray:
    """Return factors (count, 1) for rows' deviations that make a share of the rows outliers."""
    # The surrogates of a part with few rows are much like those rows, and need no outliers.
    rows = np.average(folds.whole.counts.astype(float), weights=folds.whole.weights)
    share = empirical.OUTLIER_SHARE * _tenfolds(folds) * (rows - 1) / (rows + 2)
    is_outlier = np.diff(np.floor(share * np.arange(count + 1)))[:, None] > 0
    return np.where(is_outlier, np.float32(empirical.OUTLIER_SPREAD), np.float32(1))


def uncertainty_of_tails(folds: Folds, added: float) -> float:
    """Return how far off an error may be, to which outliers have `added` so much.

    With few features the rows may well be Gaussian, so the interval must reach that case.
    """
    return empirical.UNCERTAINTY_OF_TAILS * abs(added) / _tenfolds(folds) ** 0.5


def uncertainty_of_gain(gain: float) -> float:
    """Return how far off a modelled gain may be. Even a small one is doubtful, hence the root."""
    return empirical.UNCERTAINTY_OF_GAIN * gain**0.5


def _tenfolds(folds: Folds) -> float:
    return max(float(np.log10(folds.natural.features)), 1)
