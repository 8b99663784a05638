"""The estimator for streams that drift."""

import math
import pickle
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxcl._core.checks import check_choice
from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.notices import warn
from jaxcl.estimators import _online_growth as _growth
from jaxcl.estimators import _online_options as _options
from jaxcl.estimators._base import TableClassifier, update
from jaxcl.estimators._batches import is_repeat
from jaxcl.estimators._online_layout import Layout
from jaxcl.estimators._online_record import RunningError
from jaxcl.estimators._online_river import RiverClassifier
from jaxcl.estimators.online_state import Learned, check_sizes
from jaxcl.features.encoding import Encoding
from jaxcl.tables.dicts import read_dict
from jaxcl.tables.rows import Rows, read_rows, read_rows_to_predict
from jaxcl.tables.schema import Names, Schema, column_names
from jaxcl.tables.sentences import DEFAULT_MODEL

ROWS_TO_SUSPECT = 50


class OnlineClassifier(RiverClassifier, TableClassifier):
    """Follows a stream whose rule may drift, a row or a batch at a time, with no tuning.

    >>> X = np.random.default_rng(0).normal(size=(900, 2))
    >>> y = np.where((X[:, 0] > 0) ^ (np.arange(900) >= 600), "up", "down")  # It turns at 600.
    >>> stream = OnlineClassifier()
    >>> predictions = stream.predict_then_learn(X, y)
    >>> bool((predictions == y)[700:].mean() > 0.9), [row // 100 for row in stream.drifts_]
    (True, [6])

    The order of the rows is taken for time, and every prediction is for the row that comes next.
    So rows that are sorted by class teach it that the last class goes on. New classes may come at
    any time. Any threads may learn and predict.

    Args:
        delay: How many rows are usually predicted while a label is on its way. The model learns
            each label when it is given, but trusts the latest only as far as is right at that
            distance. It then keeps that many rows, and takes twice as long.
        sparse: In a dict, a name that is left out stands for zero. Otherwise that is an error.
        settings: An `online.Settings`, or a dict of some of them. Only `fit` can change those of a
            model that has learned.
        missing: A gap is an `"error"`, or `"impute"` fills it with its running mean and flags it.
        categorical: As in `ContinualClassifier`.
        text: Likewise.
        text_model: Likewise.
    """

    def __init__(
        self,
        *,
        delay: int = 0,
        sparse: bool = False,
        settings: Any = None,
        missing: str = "error",
        categorical: Names = None,
        text: Names = None,
        text_model: str = DEFAULT_MODEL,
    ) -> None:
        self.delay = delay
        self.sparse = sparse
        self.settings = settings
        self.missing = missing
        self.categorical = categorical
        self.text = text
        self.text_model = text_model

    @update
    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and learn these rows in their order."""
        learned, predictions = self._taught(None, X, y)
        if len(predictions) == 0:
            raise ValueError("X has 0 rows, and fit needs at least one")
        self._learned = learned
        return self

    @update
    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, batch_id: Any = None) -> Self:
        """Learn the next rows.

        Args:
            X: (rows, features). A data frame's columns are matched by name.
            y: Their labels.
            classes: Labels to list in `classes_` before their rows come.
            batch_id: A batch with an id that was learned before is skipped, with a warning.
        """
        if is_repeat(batch_id, self._learned.batches if self._learned else ()):
            return self
        learned, predictions = self._taught(self._learned, X, y, classes=classes)
        if learned and batch_id is not None and len(predictions):
            learned = learned._replace(batches=learned.batches | {ids.plain(batch_id, "batch_id")})
        self._learned = learned
        return self

    @update
    def predict_then_learn(self, X: Any, y: Any, delay: int = 0) -> np.ma.MaskedArray:
        """Learn the next rows, and return what was predicted for each before it was learned.

        Args:
            X: As in `partial_fit`.
            y: As in `partial_fit`.
            delay: Each row is predicted without the labels of this many rows before it, or of the
                option's if that is more. Calls with one delay go on as if they were one call.

        Returns:
            The labels, masked for the stream's first rows, before any label had arrived.
        """
        learned, predictions = self._taught(self._learned, X, y, delay)
        labels = ids.as_array(learned.numbers if learned else [])
        predicted = labels[predictions]
        # What lies under the mask must not give a label away.
        predicted[predictions < 0] = "" if any(isinstance(x, str) for x in labels) else 0
        self._learned = learned
        return np.ma.masked_array(predicted, predictions < 0, shrink=True)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row, if it were the next."""
        learned = self._fitted()
        return ids.as_array(learned.classes)[self._logits(learned, X).argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities (rows, `classes_`). The largest is `predict`'s answer."""
        return softmax(self._logits(self._fitted(), X), axis=1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on these rows, which are not learned."""
        return self._accuracy(self.predict(X), y, sample_weight)

    @update
    def learn_one(self, x: Mapping[Any, Any], y: Any) -> None:
        """Learn a row that is a dict. A new name is a new column."""
        learned = self._learned
        y = ids.plain(y, "y")
        is_routine = self._is_routine(learned, x, y)
        row = read_dict(x, *self._known(learned), self, sparse=self.sparse, grow=True)
        if not is_routine or row.categories or row.has_gaps or learned.encoding.blank:
            learned = self._ready(learned, ids.encode_labels([y], 1, self)[0], row, 0)
        layout, X = learned.layout.centring(row.X)
        stream = learned.stream.with_row(X[0], learned.numbers[y])
        self._learned = learned._replace(layout=layout, stream=stream)

    def predict_one(self, x: Mapping[Any, Any]) -> Id:
        """The label of a row that is a dict, or None before anything is learned."""
        logits = self._logits_of_one(x)
        return max(logits, key=logits.__getitem__, default=None)

    def predict_proba_one(self, x: Mapping[Any, Any]) -> dict[Id, float]:
        """Each label's probability. Names and categories that are new are passed over."""
        odds = {label: math.exp(logit) for label, logit in self._logits_of_one(x).items()}
        total = sum(odds.values())
        return {label: each / total for label, each in odds.items()}

    def running_error(self) -> RunningError:
        """The `error` of predicting the last 1,000 `rows` before they were learned.

        `low` to `high` is a 90% interval, which is wider where mistakes come in bunches.
        """
        return self._fitted().stream.record.running_error()

    def history(self) -> pd.DataFrame:
        """That `error` along the whole stream, in up to 201 spans with a `start` and `rows`."""
        return self._fitted().stream.record.history()

    @property
    def drifts_(self) -> list[int]:
        """The rows, counted from 0, at which a drift became clear: the latest 1,000 of them."""
        return list(self._fitted().stream.record.drifts)

    @property
    def _raw_memory_usage(self) -> int:
        """What river's `measure_memory` reports."""
        return len(pickle.dumps(self))

    def _check(self) -> None:
        _options.read_delay(self.delay)
        check_choice("missing", self.missing, ("error", "impute"))
        column_names("categorical", self.categorical)
        column_names("text", self.text)
        if self._learned:
            _options.check_unchanged(self.settings, self._learned.settings)

    def _is_routine(self, learned: Learned | None, x: Any, y: Any) -> bool:
        """Whether there is nothing new to make room for or to check. It saves a row much time."""
        return (
            learned is not None
            and type(x) is dict
            and len(x) == learned.columns.count
            and not self.sparse
            and type(y) is type(next(iter(learned.numbers)))
            and y in learned.numbers
            and self.delay == learned.stream.delay
            and self.settings is learned.settings
        )

    def _ready(self, learned: Learned | None, labels: list[Id], rows: Rows, delay: int) -> Learned:
        """A state with room for what comes."""
        delay = _options.read_delay(self.delay, delay)
        if learned is not None:
            _options.check_unchanged(self.settings, learned.settings)
            layout = learned.layout
            if len(rows.X):
                layout = layout.with_room(rows.schema, rows.encoding(layout.encoding), self.sparse)
            return learned.knowing(labels, layout, delay)
        settings = _options.read_settings(self.settings)
        layout = Layout.first(rows.schema, rows.encoding(None), not settings.fixed_scales)
        check_sizes(len(layout.places), len(labels))
        stream = _growth.started(settings, len(layout.places), len(labels), delay)
        return Learned(layout, positions(labels), stream, self.settings)

    def _known(self, learned: Learned | None) -> tuple[Schema | None, Encoding | None]:
        if learned is None:
            return None, None
        return learned.columns, None if learned.layout.is_unused else learned.encoding

    def _taught(
        self, learned: Learned | None, X: Any, y: Any, delay: int = 0, classes: Any = None
    ) -> tuple[Learned | None, np.ndarray]:
        """The state after these rows, and each one's predicted class number, or -1."""
        rows = read_rows(X, *self._known(learned), self, type(self).__name__)
        labels, codes = ids.encode_labels(y, len(rows.X), self)
        declared = [] if classes is None else ids.encode_labels(classes, len(classes), self)[0]
        ids.check_kinds("y and classes", labels, declared)
        if not labels and not declared:
            return learned, np.zeros(0, int)
        if learned is None and len(codes) >= ROWS_TO_SUSPECT and 1 < len(labels) < len(codes) / 2:
            _warn_if_sorted(codes)
        learned = self._ready(learned, [*dict.fromkeys(labels + declared)], rows, delay)
        layout, X = learned.layout.centring(rows.X)
        numbers = np.array([learned.numbers[label] for label in labels], int)[codes]
        stream, predictions = learned.stream.with_rows(X, numbers)
        return learned._replace(layout=layout, stream=stream), predictions

    def _logits(self, learned: Learned, X: Any) -> np.ndarray:
        known = learned.columns, learned.encoding, self, type(self).__name__
        return learned.logits(read_rows_to_predict(X, *known).X)

    def _logits_of_one(self, x: Mapping[Any, Any]) -> dict[Id, float]:
        if (learned := self._learned) is None:
            return {}
        rows = read_dict(x, *self._known(learned), self, sparse=self.sparse, grow=False)
        row = learned.layout.centred(rows.X)[0]
        return dict(zip(learned.numbers, learned.stream.logits_of_one(row), strict=False))


def _warn_if_sorted(codes: np.ndarray) -> None:
    if (np.diff(codes) >= 0).all():
        warn(
            "The rows are sorted by class. Their order is taken for time, so the model will expect "
            "the last class to go on. If they are not in time order, shuffle them."
        )
