"""A trial: candidates' scores on the same held-out rows, and what follows from them.

A trial ranks its candidates, calibrates one, and records its outcomes for the forecast. `Measured`
does so on real rows. `Modelled` does so on surrogates, and corrects for two ways in which real rows
differ from them, by amounts that are in `_core/empirical.py`:

- Real rows have heavier tails, so some outcomes are made *outliers*.
- Real classes have look-alikes, which cost a quadratic rule much of its *gain* over a linear one.
  So part of that gain is discounted, and more where the folds show *overdispersion*.

A *margin* is a rival class's lead over a row's own class. It is its cell's mean margin plus a
deviation, and scaling the deviations models real rows that spread more than the surrogates do.
"""

import abc
import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy

from jaxcl._core import empirical
from jaxcl._core.arrays import Tensor, divide, segment_sum
from jaxcl.rules.fitted import ABSENT, Scorer, passes, softened
from jaxcl.selection import calibration
from jaxcl.selection.choice import Choice, Outcomes, Settings
from jaxcl.selection.held_out import Folds, Splits, evenly

RANKING_RIVALS = 12  # Ranking heeds this many wrong classes of a row. Calibrating heeds them all.
OUTCOMES, FEW_OUTCOMES = 4096, 1024  # How many outcomes to draw from many surrogates, and from few.
SPREADS = np.linspace(1, 8, 4096, endpoint=False).tolist()  # by which margins may be widened
MOST_PAIRS = 256  # of a cell and a rival class, that `final_spread` looks at

Scores = dict[Settings, np.ndarray]  # each (rows, classes), with -inf for a class that is ruled out


def answers(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the class that each row's scores name, or a wrong class if all are ruled out."""
    best = scores.argmax(1)
    ruled_out = np.isneginf(scores[:, 0]) & (best == 0)
    return np.where(ruled_out, (truth + 1) % scores.shape[1], best)


class Trial(abc.ABC):
    """What measured and modelled trials share.

    Attributes:
        part: The part that each held-out row stands for. `label` is its class.
        weight: The weight of the real rows that each stands for.
        scores: Each candidate's scores of those rows.
    """

    def __init__(self, splits: Splits, part: Tensor, weight: Tensor, scores: Scores) -> None:
        self.splits, self.folds, self.scores = splits, splits.judged, scores
        self.part, self.weight = part, weight.astype(float)
        self.label = self.folds.natural.label[part]

    @abc.abstractmethod
    def best(self, among: Sequence[Settings]) -> Settings:
        """Return the best candidate. A near tie goes to the earliest."""

    @abc.abstractmethod
    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """Return the choice with its outcomes and, if asked to `calibrate`, a new temperature."""

    def task_errors(self, choice: Choice) -> np.ndarray:
        """Return each judged task's error and allowance (2, tasks), or NaN if it cannot be judged.

        Each task gets a trial of its own, since surrogates flatter a task of many rows the most.
        """
        moments = self.folds.natural
        errors = np.full((2, moments.tasks), np.nan)
        task = np.where(self.can_judge(self.part), moments.task[self.part], -1)
        for number in np.unique(task[task >= 0]):
            alone, own = replace(self.folds, emphasis=moments.task == number), task == number
            rows = self.part[own], self.weight[own], {x: self.scores[x][own] for x in self.scores}
            trial = type(self)(replace(self.splits, judged=alone), *rows)
            found = trial.assess(choice, calibrate=False).outcomes
            assert found is not None
            error = np.average(found.label != found.predicted, weights=found.weight)
            errors[:, number] = error, found.allowance
        return errors

    def joined(self, others: Sequence["Trial"]) -> "Trial":
        """Return the trial of this one's rows and of others' rows, which stand for other parts."""
        trials = self, *others
        part, weight = np.hstack([x.part for x in trials]), np.hstack([x.weight for x in trials])
        scores = {name: np.concatenate([x.scores[name] for x in trials]) for name in self.scores}
        return type(self)(self.splits, part, weight, scores)

    def can_judge(self, part: np.ndarray) -> np.ndarray:
        """Mark the parts that count. A class in only one fold is never learned and held out."""
        label, fold = self.folds.natural.label, self.folds.fold
        folds_of_class = np.bincount(np.unique(label * (fold.max() + 1) + fold) // (fold.max() + 1))
        return self.splits.apart | (folds_of_class[label[part]] > 1)

    def _outcomes(self, part: np.ndarray, scores: np.ndarray, rows: int) -> Outcomes:
        label, task = self.folds.natural.label[part], self.folds.natural.task[part]
        fold = np.where(self.can_judge(part), self.folds.fold[part], -1)
        columns = label, answers(scores, label), task, fold
        narrow = np.min_scalar_type(-1 - int(np.max(columns)))  # They are saved with the model.
        label, predicted, task, fold = np.array(columns, narrow)
        return Outcomes(label, predicted, task, fold, rows, allowance=0.0)


class Measured(Trial):
    """A trial on real rows, whose scores need no correction."""

    def __init__(self, splits: Splits, part: Tensor, weight: Tensor, scores: Scores) -> None:
        super().__init__(splits, part, weight, scores)
        self._share = self.weight / self.weight.sum()
        self._rows = round(1 / float(self._share @ self._share))  # equal rows that say as much
        for each in scores.values():
            each[~(np.abs(each) < -ABSENT / 2)] = -np.inf  # A wild row may overflow.

    def best(self, among: Sequence[Settings]) -> Settings:
        """Rank by the error, which is what counts, plus the Brier score, which is steadier."""
        losses = np.array([self._loss(self.scores[candidate]) for candidate in among])
        return among[int((losses <= losses.min() * empirical.NEAR_TIE + 1e-6).argmax())]

    def assess(self, choice: Choice, *, calibrate: bool = True) -> Choice:
        """Calibrate by the knee and the temperature with the least log loss, and keep the odds."""
        scores = self.scores[choice.settings]
        if calibrate:
            choice = min(self._calibrations(choice), key=self._log_loss)
        outcomes = self._outcomes(self.part, scores, self._rows)
        weight, odds = self._share.astype(np.float32), self._odds(choice)
        return replace(choice, outcomes=replace(outcomes, weight=weight, odds=odds))

    def _loss(self, scores: np.ndarray) -> float:
        _, brier = calibration.judge(scores, self.label, self._rows, RANKING_RIVALS, self._share)
        return float(self._share @ (answers(scores, self.label) != self.label)) + brier

    def _calibrations(self, choice: Choice) -> Iterator[Choice]:
        """Try no knee, and knees at some shares of the best class's typical lead over the next."""
        scores = self.scores[choice.settings]
        best_two = np.sort(np.maximum(scores, ABSENT), axis=1)[:, -2:]
        leads = np.diff(best_two[best_two[:, 0] > ABSENT])
        typical = float(np.median(leads)) if leads.size else 0.0
        for knee in [None, *(share * typical for share in empirical.KNEES if typical > 0)]:
            soft = softened(scores, knee)
            temperature, _ = calibration.judge(soft, self.label, self._rows, None, self._share)
            yield replace(choice, temperature=temperature, knee=knee)

    def _odds(self, choice: Choice) -> np.ndarray:
        logits = softened(self.scores[choice.settings], choice.knee)
        odds = calibration.log_odds(logits / np.float32(choice.temperature))
        return odds[np.arange(len(odds)), self.label].astype(np.float32)

    def _log_loss(self, choice: Choice) -> float:
        odds = self._odds(choice)
        return float(self._share @ np.where(odds > -np.inf, np.logaddexp(0, -odds), 0))


class Modelled(Trial):
    """A trial on surrogates.

    A quadratic candidate needs exact surrogates, and its linear part must be a candidate too.

    Attributes:
        cell: Each surrogate's cell, among those that are judged.
        rows: How many real rows the surrogates stand for.
        source: The surrogates that are drawn as equally weighted *outcomes*, with classes `truth`.
    """

    def __init__(self, splits: Splits, part: Tensor, weight: Tensor, scores: Scores) -> None:
        super().__init__(splits, part, weight, scores)
        moments = self.folds.natural
        self.cell = np.unique(moments.cell[part], return_inverse=True)[1]
        parts, first, place = np.unique(part, return_index=True, return_inverse=True)
        self.rows = round(self.folds.effective_rows(parts))
        self.by_cell, self.by_part = (_averager(codes, self.weight) for codes in (self.cell, place))
        self.part_cell, self.part_rows = self.cell[first], moments.counts[parts]
        self.source = evenly(self.weight, OUTCOMES if len(part) > OUTCOMES / 2 else FEW_OUTCOMES)
        self.truth = self.label[self.source]

    def best(self, among: Sequence[Settings]) -> Settings:
        """Rank by the Brier score, after discounting a quadratic rule's gain.

        With few rows, one of many would win by luck, so it must beat the first by a standard error.
        """
        brier_of, rows = functools.cache(self._brier), max(self.rows, 1)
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
        scores, allowance = self.simulate(choice)
        if calibrate:
            temperature, _ = calibration.judge(scores, self.truth, self.rows)
            choice = replace(choice, temperature=temperature, knee=None)
        outcomes = self._outcomes(self.part[self.source], scores, self.rows)
        return replace(choice, outcomes=outcomes).with_uncertainty(float(allowance))

    def simulate(self, choice: Choice) -> tuple[np.ndarray, float]:
        """Return corrected scores (outcomes, classes), and how far off their error may be."""
        folds, error, margins = self.folds, self._error, Margins(self, choice.settings)
        heavy = choice.spread * outlier_spreads(folds, len(self.source))
        gaussian = error(margins.outcomes())
        if not choice.settings.is_quadratic:
            outcomes = margins.outcomes(heavy)
            return outcomes, uncertainty_of_tails(folds, error(outcomes) - gaussian)

        discount = empirical.FORECAST_DISCOUNT_FOR_WIDTH * (_tenfolds(folds) - 1)
        overdispersion = self._overdispersion(choice.settings)
        discount += empirical.FORECAST_DISCOUNT_FOR_OVERDISPERSION * overdispersion
        baseline = Margins(self, choice.baseline or choice.settings.linear_part)
        gain = max(error(baseline.outcomes(heavy)) - gaussian, 0)
        # Widen the margins just enough to give back that share of the gain.
        wanted = gaussian + min(discount, 1) * gain
        step = bisect.bisect(SPREADS, wanted, lo=1, key=lambda x: error(margins.outcomes(x)))
        return margins.outcomes(SPREADS[step - 1]), uncertainty_of_gain(gain)

    def _brier(self, candidate: Settings) -> float:
        outcomes = self.scores[candidate].take(self.source, 0)
        return calibration.judge(outcomes, self.truth, self.rows, RANKING_RIVALS)[1]

    def _error(self, outcomes: np.ndarray) -> float:
        return float((answers(outcomes, self.truth) != self.truth).mean())

    def _overdispersion(self, mixture: Settings) -> float:
        """Return the log of how much more a mixture's margins vary on real rows than on surrogates.

        Any excess that its linear part shows is noise, and is divided out.
        """
        margins = Margins(self, mixture)
        ratios = np.array([margins.dispersion(), Margins(self, mixture.linear_part).dispersion()])
        if not (usable := ~np.isnan(ratios).any(0)).any():
            return 0.0
        ours, noise = np.average(ratios[:, usable], 1, margins.nearness()[usable] + 1e-6).clip(1e-6)
        return max(float(np.log(ours / noise)), 0.0)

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


def _averager(codes: np.ndarray, weights: np.ndarray) -> "scipy.sparse.csr_array":
    """Make the matrix that takes the weighted mean of the rows with each code."""
    shares = (weights / np.bincount(codes, weights)[codes]).astype(np.float32)
    return scipy.sparse.csr_array((shares, (codes, np.arange(len(codes)))))


class Margins:
    """One candidate's margins in a trial.

    Attributes:
        means: Each class's mean lead over the cell's own class (cells, classes).
        deviations: Each surrogate's leads, less those means (surrogates, classes).
    """

    def __init__(self, trial: Modelled, candidate: Settings) -> None:
        self.trial, scores = trial, trial.scores[candidate]
        own = scores[np.arange(len(scores)), trial.label, None]
        known = np.isfinite(scores) & np.isfinite(own)
        leads = np.subtract(scores, own, out=np.zeros_like(scores), where=known)
        self.means = trial.by_cell @ leads / np.maximum(trial.by_cell @ known, 1e-30)
        self.deviations = np.where(known, leads - self.means[trial.cell], 0)
        self._drawn = scores.take(trial.source, 0), self.deviations.take(trial.source, 0)

    def outcomes(self, spread: float | np.ndarray = 1.0) -> np.ndarray:
        """Return scores (outcomes, classes) whose margins deviate `spread` times as much."""
        scores, deviations = self._drawn
        return scores + (spread - 1) * deviations

    def nearness(self) -> np.ndarray:
        """Count (cells, classes) the outcomes that each rival wins at twice the deviations."""
        trial, winner = self.trial, self.outcomes(2).argmax(1)
        pair = trial.cell[trial.source] * self.means.shape[1] + winner
        return np.bincount(pair, winner != trial.truth, self.means.size).reshape(self.means.shape)

    def dispersion(self) -> np.ndarray:
        """Return real margins' variance over the surrogates' (cells, classes), or NaN if unknown.

        Each part's mean margin is exact, so the variance between those means reveals the real one.
        """
        trial, found = self.trial, np.zeros(self.means.shape)
        means = (trial.by_part @ self.deviations).astype(float)
        np.add.at(found, trial.part_cell, trial.part_rows[:, None] * means**2)
        freedom = np.bincount(trial.part_cell)[:, None] - 1
        expected = freedom * (trial.by_cell @ self.deviations.astype(float) ** 2)
        return found / np.where(expected > 0, expected, np.nan)


def final_spread(folds: Folds, held_out: Margins, final: Scorer) -> float:
    """Return how much wider the `final` linear rule's real margins are than `held_out` ones.

    Two things differ. The final rule has learned more rows, which narrows its margins a little. And
    if classes share a stored covariance, the easily confused ones may truly be wider than it says.
    Both show in the final rule's scores of the parts' means, which are exact. They are judged on
    the cells and rivals that are most easily confused.
    """
    moments, trial, nearness = folds.natural, held_out.trial, held_out.nearness()
    near = np.flatnonzero(nearness)
    if len(near) == 0:
        return 1.0
    nearest = near[np.argsort(-nearness.flat[near], kind="stable")[:MOST_PAIRS]]
    (held_cell, rival), weights = np.unravel_index(nearest, nearness.shape), nearness.flat[nearest]
    part = trial.part[np.unique(trial.cell, return_index=True)[1]][held_cell]  # one of each cell's

    classes, columns = np.unique([moments.label[part], rival], return_inverse=True)
    present, (own, other) = folds.whole.by_class.weights > 0, columns.reshape(2, -1)
    pieces = passes(final, moments.means, len(present))
    fitted = np.concatenate([final.scores(X, None, present)[:, classes] for X in pieces])
    fitted = np.where(moments.by_class.weights[classes] > 0, fitted, 0)
    shares = divide(moments.weights, moments.by_cell.weights[moments.cell])
    means = segment_sum(shares[:, None] * fitted, moments.cell, len(moments.codes))[moments.cell]
    seen = weights @ (means[part, own] - means[part, other])
    unseen = -weights @ held_out.means[held_cell, rival]
    # What a rule gains on its own rows is noise, which shrinks in proportion to the rows learned.
    noise = np.clip(1 - unseen / seen, 0, 1) if seen > 0 else 0
    held_out_rows = folds.rows[np.unique(trial.part)].sum() / len(np.unique(folds.fold[trial.part]))
    variance = 1 - noise * held_out_rows / folds.rows[folds.parts].sum()
    if not moments.own_scatters:
        residuals = np.sqrt(moments.counts)[:, None] * (fitted - means)
        variance *= _own_over_shared(folds, residuals, np.c_[part, own, other], weights)
    return float(variance**0.5)


def _own_over_shared(
    folds: Folds, residuals: np.ndarray, pairs: np.ndarray, weights: np.ndarray
) -> float:
    """Compare margins' variance between their own cells' folds with that in all cells that share.

    Each row of `pairs` holds one part of a cell, and the columns of `residuals` for its own class
    and for the rival. The mean ratio is lowered by a standard error, and is at least 1.
    """
    cell, pool = folds.natural.cell, folds.natural.task * (folds.form != "shared")

    def variance(parts: np.ndarray, own: int, other: int) -> float:
        freedom = len(parts) - len(np.unique(cell[parts]))
        return ((residuals[parts, other] - residuals[parts, own]) ** 2).sum() / max(freedom, 1)

    ratios, freedom = np.ones(len(pairs)), np.zeros(len(pairs))
    for pair, (part, *classes) in enumerate(pairs):
        own = np.flatnonzero(cell == cell[part])
        if (shared := variance(np.flatnonzero(pool == pool[part]), *classes)) > 0:
            ratios[pair], freedom[pair] = variance(own, *classes) / shared, len(own) - 1
    if not freedom.any():
        return 1.0
    shares = weights * (freedom > 0) / weights[freedom > 0].sum()
    standard_error = np.sqrt(2 * (shares**2 / np.maximum(freedom, 1)).sum())
    return max(float(shares @ ratios * np.exp(-standard_error)), 1.0)
