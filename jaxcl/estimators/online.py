"""`OnlineClassifier`, the estimator for streams whose rule may drift."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxcl._core.checks import BOOLEAN, NONE, number, one_of, whole
from jaxcl._core.containers import container, quick_replace
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.notices import SortedRowsWarning, warn
from jaxcl.estimators.base import update
from jaxcl.estimators.online_state import SETTINGS, OnlineState, without_fill_codes
from jaxcl.estimators.options import option, with_options
from jaxcl.estimators.river_protocol import RiverClassifier
from jaxcl.features.fill_codes import NO_SUMS
from jaxcl.selection.forecast import interval
from jaxcl.tables.batch import check_no_totals, is_sorted_by_class, read_batch
from jaxcl.tables.dicts import read_dict
from jaxcl.tables.rows import Rows, read_rows, read_rows_to_predict
from jaxcl.tables.schema import COLUMN_NAMES, Names
from jaxcl.tables.sentences import DEFAULT_MODEL

WEIGHT = number("[0, 1000]")  # A heavier row would leave a filter's variance to rounding.
SORTED = "The rows are sorted by class. In that order, they teach that the last class goes on."
PIECES = 20  # The latest rows are cut into this many pieces, to see how much their mistakes bunch.


@container
class RunningError:
    """The share of the latest rows that were predicted wrongly, just before they were learned.

    Attributes:
        error: That share.
        low: The lower end of its 90% interval.
        high: The upper end.
        rows: The number of rows that it was measured on.
        last_label_error: The error of always predicting the previous row's label, on those rows.
            A model that is no better may have learned nothing from the columns. It is None
            while any of the rows were learned by an older release.
    """

    error: float
    low: float
    high: float
    rows: int
    last_label_error: float | None = None

    def __str__(self) -> str:
        interval = f"90% interval {self.low:.1%} to {self.high:.1%}"
        return f"{self.error:.1%} error on the last {self.rows:,} rows ({interval})"


@with_options
class OnlineClassifier(RiverClassifier):
    """Follows a stream whose rule may drift, a row or a batch at a time, with no tuning.

    The order of the rows is taken for time, and every prediction is for the row that comes next.
    New classes may come at any time. Any threads may learn and predict. It also works as one of
    river's classifiers.

    Args:
        delay: The number of rows that are usually predicted while a label is on its way. The model
            still learns each label when it is given, but it trusts the latest labels only as far
            as is right at that distance. It keeps that many rows, and takes twice as long as with
            the default, 0.
        sparse: If true, a name that a dict leaves out stands for zero. By default it is an error.
        settings: An `online.Settings`, or a dict of some of its fields. Only `fit` can change the
            settings of a model that has learned. With None, it keeps those that it began with.
        missing: By default a gap is an `"error"`. With `"impute"`, it is filled with its column's
            running mean, and flagged by a further feature.
        categorical: The names or positions of columns that hold categories, even though they may
            look like numbers.
        text: The names or positions of columns of free text, which a sentence model embeds.
        text_model: That sentence model's name, or its folder.

    Example:
        The rule turns round at row 600, and the model notices.

        >>> X = np.random.default_rng(0).normal(size=(900, 2))
        >>> y = np.where((X[:, 0] > 0) ^ (np.arange(900) >= 600), "up", "down")
        >>> stream = OnlineClassifier()
        >>> predictions = stream.predict_then_learn(X, y)
        >>> bool((predictions == y)[700:].mean() > 0.9), [row // 100 for row in stream.drifts_]
        (True, [6])
    """

    delay: int = option(0, whole(0))
    sparse: bool = option(False, BOOLEAN)
    settings: Any = option(None, SETTINGS | NONE)
    missing: str = option("error", one_of("error", "impute"))
    categorical: Names = option(None, COLUMN_NAMES)
    text: Names = option(None, COLUMN_NAMES)
    text_model: str = option(DEFAULT_MODEL)

    def check(self, state: OnlineState | None) -> None:
        """Refuse other settings than those that `state` was learned with."""
        if state is not None and self.settings is not None:
            self.check_unchanged(settings=state.settings)

    @update
    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and learn some rows in their order.

        Rows that are sorted by class are no stream. They are shuffled first, with a warning.

        Args:
            X: The rows (rows, features), as an array or a data frame.
            y: Their labels.

        Returns:
            This model.
        """
        options, _, batches = self._to_learn(afresh=True)
        state, predictions = options._taught(None, X, y, is_fit=True)
        if len(predictions) == 0:
            raise ValueError("X has 0 rows, and fit needs at least one")
        return self._commit(state, batches)

    @update
    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, batch_id: Any = None) -> Self:
        """Learn the next rows of the stream.

        Args:
            X: The rows (rows, features). A data frame's columns are matched by name.
            y: Their labels.
            classes: Labels to list in `classes_` before their rows come.
            batch_id: An id for this batch. If it was learned before, the batch is skipped with a
                warning.

        Returns:
            This model.
        """
        if self._is_repeat(batch_id):
            return self
        options, state, batches = self._to_learn()
        state, predictions = options._taught(state, X, y, classes=classes)
        return self._commit_batch(state, batches, batch_id, [None] if len(predictions) else [])

    @update
    def predict_then_learn(self, X: Any, y: Any, delay: int = 0) -> np.ma.MaskedArray:
        """Learn the next rows, and return what was predicted for each just before it was learned.

        Args:
            X: The rows, as in `partial_fit`.
            y: Their labels.
            delay: Each row is predicted without the labels of this many rows before it. The option
                `delay` is used instead if it is larger. Several calls with the same delay give
                what one long call would.

        Returns:
            The predicted labels (rows,). The stream's first rows, which came before any label had
            arrived, are masked.
        """
        options, state, batches = self._to_learn()
        state, predictions = options._taught(state, X, y, whole(0).check("delay", delay))
        labels = ids.as_array(state.numbers if state else [])
        predicted = labels[predictions]
        # What lies under the mask must not give a label away.
        predicted[predictions < 0] = "" if any(isinstance(x, str) for x in labels) else 0
        self._commit(state, batches)
        return np.ma.masked_array(predicted, predictions < 0, shrink=True)

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's label as if it were the stream's next row. This changes nothing.

        Args:
            X: The rows (rows, features). A data frame's columns are matched by name.

        Returns:
            The labels (rows,).
        """
        classes, logits = self._logits(X)
        return ids.as_array(classes)[logits.argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give each class a probability, for each row of `X` as if it were the stream's next row.

        Returns:
            Probabilities (rows, classes), in the order of `classes_`. The largest in a row is
            `predict`'s answer.
        """
        return softmax(self._logits(X)[1], axis=1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict` on some rows, which are not learned.

        Args:
            X: The rows.
            y: Their true labels.
            sample_weight: How much each row counts. By default all count equally.
        """
        return self._accuracy(self.predict(X), y, sample_weight)

    @update
    def learn_one(self, x: Mapping[Any, Any], y: Any, w: float | None = None) -> None:
        """Learn the next row of the stream.

        Args:
            x: A dict from the columns' names to their values. A new name adds a column.
            y: The row's label.
            w: The row's weight, from 0 to 1,000. By default it is 1. At 0 the row is passed over.
        """
        options, state, batches = self._to_learn()
        y, labels = ids.plain(y, "y"), state.numbers if state else {}
        if y not in labels or type(y) is not type(next(iter(labels))):
            read_batch(self, 1, [y], known_classes=labels)  # Only a new label needs its checks.
        row = read_dict(x, *_known_columns(state), options, sparse=options.sparse, grow=True)
        if weight := 1 if w is None else WEIGHT.check("w", w):
            row, sums = without_fill_codes(row, state.sums if state else NO_SUMS, learn=True)
            self._commit(options._ready(state, row, [y]).with_row(row.X, y, weight, sums), batches)

    def predict_one(self, x: Mapping[Any, Any]) -> Id:
        """Return the label of one row, given as a dict, or None if nothing has been learned."""
        logits = self._logits_of_one(x)
        return max(logits, key=logits.__getitem__) if logits else None

    def predict_proba_one(self, x: Mapping[Any, Any]) -> dict[Id, float]:
        """Return each label's probability for one row, given as a dict.

        Names and categories that were never learned are passed over. If nothing has been learned,
        the result is empty.
        """
        odds = {label: math.exp(logit) for label, logit in self._logits_of_one(x).items()}
        total = sum(odds.values())
        return {label: each / total for label, each in odds.items()}

    def running_error(self) -> RunningError:
        """Measure the error of predicting the last 1,000 rows, each just before it was learned.

        Returns:
            The `error`, the number of `rows`, and a 90% interval from `low` to `high`. The interval
            is wider where mistakes come in bunches, since the rows then tell less.
        """
        log = self.state_.stream.log
        wrong = np.frombuffer(log.recent, np.uint8)
        if len(wrong) == 0:
            raise ValueError("no row has been learned, so there is no running error")
        pieces = [piece.mean() for piece in np.array_split(wrong, min(PIECES, len(wrong)))]
        error = float(wrong.mean())
        low, high = interval(error, len(wrong), np.array(pieces), 0)
        changes = log.changes.count(1) / len(wrong) if len(log.changes) == len(wrong) else None
        return RunningError(error, low, high, len(wrong), changes)

    def history(self) -> pd.DataFrame:
        """Measure the same error as `running_error` along the whole stream.

        Returns:
            A table of up to 201 spans, with each one's `start`, number of `rows`, and `error`.
        """
        log = self.state_.stream.log
        starts = np.arange(0, log.rows, log.span)
        rows = np.diff([*starts, log.rows])
        mistakes = np.diff([0, *log.totals, log.mistakes])[: len(rows)]
        return pd.DataFrame({"start": starts, "rows": rows, "error": mistakes / rows})

    @property
    def drifts_(self) -> list[int]:
        """The rows at which a drift became clear, counted from 0. The latest 1,000 are kept."""
        return list(self.state_.stream.log.drifts)

    def _ready(self, state: Any, rows: Rows, labels: list[Id], delay: int = 0) -> OnlineState:
        """Return a state that has room for these rows and labels."""
        delay = max(delay, self.delay)
        if state is not None:
            return state.with_room(rows, labels, delay, self.sparse)
        settings = self.settings or SETTINGS.check("settings", {})
        return OnlineState.first(settings, rows, labels, delay)

    def _taught(
        self, state: Any, X: Any, y: Any, delay: int = 0, classes: Any = None, is_fit: bool = False
    ) -> tuple[OnlineState | None, np.ndarray]:
        """Return the state after these rows, and each one's predicted class number, or -1."""
        rows = read_rows(X, *_known_columns(state), self, type(self).__name__)
        known = state.numbers if state else ()
        batch = read_batch(self, len(rows.X), y, classes=classes, known_classes=known)
        check_no_totals(rows, batch, known)
        if not batch.labels and not batch.declared:
            return state, np.zeros(0, int)
        rows, sums = without_fill_codes(rows, state.sums if state else NO_SUMS, learn=True)
        order: Any = slice(None)
        if state is None and is_sorted_by_class(batch.label_codes):
            advice = "If they are not in time order, shuffle them, as fit does."
            if is_fit:
                order = np.random.RandomState(0).permutation(len(rows.X))
                advice = "So fit has shuffled them. To keep their order, use partial_fit."
            warn(SortedRowsWarning(f"{SORTED} {advice}"))
        state = self._ready(state, rows, batch.labels + batch.declared, delay)
        y = np.array([state.numbers[label] for label in batch.labels], int)[batch.label_codes]
        state, predictions = state.with_rows(rows.X[order], y[order])
        return quick_replace(state, sums=sums), predictions

    def _logits(self, X: Any) -> tuple[list[Id], np.ndarray]:
        """Return the sorted labels, and each row's logits for them."""
        options, learned = self._to_predict()
        state, classes = learned.state, learned.state.classes
        rows = read_rows_to_predict(X, state.columns, state.encoding, options, type(self).__name__)
        rows, _ = without_fill_codes(rows, state.sums, learn=False)
        return classes, state.stream.logits(state.centred(rows.X))[:, state.numbers_of(classes)]

    def _logits_of_one(self, x: Mapping[Any, Any]) -> dict[Id, float]:
        if (learned := self._learned) is None:
            return {}
        state = learned.state  # Checking the options again would add a twentieth to the time.
        row = read_dict(x, state.columns, state.encoding, self, sparse=self.sparse, grow=False)
        row, _ = without_fill_codes(row, state.sums, learn=False)
        logits = state.stream.logits_of_one(state.centred(row.X)[0])
        return dict(zip(state.numbers, logits, strict=False))  # There is room for more classes.


def _known_columns(state: OnlineState | None) -> tuple[Any, Any]:
    """Return the schema and the encoding that new rows must agree with."""
    return (state.columns, state.known_encoding) if state else (None, None)
