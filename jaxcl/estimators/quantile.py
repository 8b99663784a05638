"""`QuantileEnsemble`, the estimator that turns each series' point forecasts into quantiles."""

from typing import Any, Self

import numpy as np

from jaxcl import quantiles as learner
from jaxcl._core.checks import NONE, number, one_of, require, settings_of, several, whole
from jaxcl._host.ids import Id, check_known
from jaxcl.estimators.base import update
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.options import option, with_options
from jaxcl.estimators.per_id import PerIdEstimator
from jaxcl.estimators.quantile_state import Series, SeriesRoster, lanes_of
from jaxcl.tables.forecasts import read_forecasts, read_outcomes, read_times


@with_options
class QuantileEnsemble(PerIdEstimator):
    """Turns point forecasts into quantiles of the outcome, for each of many series, row by row.

    A row holds one or more forecasts of the same outcome. Each series learns from its own rows
    alone, in their order, and in its own units. Any threads may learn and predict.

    `summary()` has these columns for each series: its number of `rows`; the mean pinball `loss` of
    predicting each row just before it was learned; the `coverage`, which is the share of outcomes
    that then lay between the lowest quantile and the highest (with one quantile, at or below it);
    and a `status` of `quantiles.Status` flags.

    Args:
        quantiles: The levels to predict, each in (0, 1). The default is `(0.1, 0.5, 0.9)`.
        window: The default, `"auto"`, needs no tuning. A whole number gives exact quantile
            regression, with an intercept, on that many of each series' latest rows.
        delay: The number of a series' rows that are usually predicted while an outcome is on its
            way. The model then learns how large its errors are at that distance. Default 0.
        settings: A `quantiles.Settings`, or a dict of some of its fields. Few users need any.

    Example:
        Four forecasts are about 2 too low in the north, and about right in the south.

        >>> noise = np.random.default_rng(0).normal(0, 0.1, (400, 5))
        >>> truth, region = np.resize([18, 19, 20, 21, 22], 400), np.tile(["north", "south"], 200)
        >>> X, y = truth[:, None] + noise[:, :4], truth + 2 * (region == "north") + noise[:, 4]
        >>> model = QuantileEnsemble([0.1, 0.5, 0.9]).partial_fit(X, y, series=region)
        >>> model.predict([[20, 20, 20, 20]] * 2, series=["north", "south"]).round().tolist()
        [[22.0, 22.0, 22.0], [20.0, 20.0, 20.0]]
    """

    quantiles: Any = option((0.1, 0.5, 0.9), several(number("(0, 1)")), kw_only=False)
    window: int | str = option("auto", one_of("auto") | whole(1))
    delay: int = option(0, whole(0))
    settings: Any = option(None, settings_of(learner.Settings) | NONE)

    _role = "series"
    _free_options = ("delay",)
    _summary = ("rows", "loss", "coverage", "status")

    def check(self, state: SeriesRoster | None) -> None:
        """Refuse a level that repeats, or other options than `state` was learned with."""
        if len(set(self.quantiles)) < len(self.quantiles):
            raise ValueError(f"quantiles has a level twice: {self.quantiles}")
        if self.settings and self.settings.window not in ("auto", self.window):
            raise ValueError(f"give window={self.settings.window} outside of the settings")
        super().check(state)

    @update
    def fit(self, X: Any, y: Any, series: Any = None, *, time: Any = None) -> Self:
        """Start afresh, and learn some rows. The arguments are as in `partial_fit`.

        Returns:
            This model.
        """
        options, _, batches = self._to_learn(afresh=True)
        state, taught, _ = options._taught(None, X, y, series, time)
        require(taught, "X has 0 rows, and fit needs at least one")
        return self._commit_members(state, taught, batches, None)

    @update
    def partial_fit(
        self, X: Any, y: Any, series: Any = None, *, time: Any = None, batch_id: Any = None
    ) -> Self:
        """Learn the next rows of any series.

        Args:
            X: The forecasts (rows, forecasts), or (rows,) if there is only one. NaN, or a fill
                code such as -9999, is a missing one. A data frame's columns are matched by name.
            y: The outcomes (rows,).
            series: One id for all the rows, or one for each.
            time: A date or a number for each row. The rows are then learned in that order, and not
                in the order given. A row is skipped, with a warning, if its series has learned
                that very row, so a table that has grown can be given whole. A row that is late or
                corrected is learned on arrival, unless it is older than its series' last 100.
            batch_id: An id for this batch. If it was learned before, the batch is skipped with a
                warning.

        Returns:
            This model.
        """
        if self._is_repeat(batch_id):
            return self
        options, state, batches = self._to_learn()
        state, taught, _ = options._taught(state, X, y, series, time, skip=True)
        return self._commit_members(state, taught, batches, batch_id) if taught else self

    @update
    def predict_then_learn(
        self, X: Any, y: Any, series: Any = None, delay: int = 0, *, time: Any = None
    ) -> np.ndarray:
        """Learn the next rows, and return what was predicted for each just before it was learned.

        Args:
            X: The forecasts, as in `partial_fit`.
            y: The outcomes.
            series: One id for all the rows, or one for each.
            delay: Each row is predicted without the outcomes of this many of its series' rows
                before it. The option `delay` is used instead if it is larger. Several calls with
                the same delay give what one long call would.
            time: As in `partial_fit`, but each row must be later than all that its series has had.

        Returns:
            The quantiles (rows, quantiles), in the order of the rows given.
        """
        options, state, batches = self._to_learn()
        delay = whole(0).check("delay", delay)
        state, taught, predicted = options._taught(state, X, y, series, time, delay)
        if taught:
            self._commit_members(state, taught, batches, None)
        return predicted

    def predict(self, X: Any, series: Any = None) -> np.ndarray:
        """Predict each row's quantiles as if it were its series' next row. This changes nothing.

        Args:
            X: The forecasts, as in `partial_fit`.
            series: One id, or one for each row. A series that has learned nothing is an error,
                since nothing is known of its errors.

        Returns:
            The quantiles (rows, quantiles). A higher level never has a lower value.
        """
        state = self._to_predict()[1].state
        rows = read_forecasts(X, state.columns)
        names, codes = self._read_ids(state, series, len(rows.X))
        check_known("series", names, state.members)
        return state.predicted(names, codes, rows)

    def score(self, X: Any, y: Any, series: Any = None) -> float:
        """Return minus the mean pinball loss of `predict`, so that higher is better.

        The arguments are as in `partial_fit`, but the rows are not learned.
        """
        predicted = self.predict(X, series)
        require(len(predicted), "there are no rows to score")
        levels = np.array(self.state_.options["quantiles"])
        return -float(learner.pinball(predicted, read_outcomes(y, len(predicted)), levels).mean())

    @property
    def series_(self) -> list[Id]:
        """The series whose rows have been learned, in their order of arrival."""
        return list(self.state_.members)

    def _taught(
        self, state: Any, X: Any, y: Any, series: Any, time: Any, delay: int = 0, skip: bool = False
    ) -> tuple[SeriesRoster, dict[Id, Series], np.ndarray]:
        """Return a state that suits some rows, the series that they teach, and their quantiles.

        Rows whose time has passed are refused, unless those that were learned are to be skipped.
        """
        rows = read_forecasts(X, state and state.columns)
        y, times = read_outcomes(y, len(rows.X)), read_times(time, len(rows.X))
        state = state or SeriesRoster(self._fixed_options(), rows.schema, ById())
        names, codes = self._read_ids(state, series, len(y))
        self._check_room(state, names)
        return state, *state.taught(names, codes, rows, y, times, max(delay, self.delay), skip)

    def _summarise(self, state: SeriesRoster, member: Series) -> list[Any]:
        [status] = lanes_of(state, member.delay).unpack([member.lane]).status.tolist()
        return [member.rows, member.loss, member.coverage, status]
