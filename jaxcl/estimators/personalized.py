"""`PersonalizedClassifier`, the estimator that learns each person's corrections of any model."""

from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from jaxcl import corrections
from jaxcl._core.checks import NONE, one_of, require, settings_of
from jaxcl._core.codes import rows_by_code
from jaxcl._core.padding import bucket, thinned
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.notices import warn
from jaxcl.estimators.base import BaseClassifier, update
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.options import checked_options, option, with_options
from jaxcl.estimators.per_id import PerIdEstimator
from jaxcl.estimators.personalized_state import People
from jaxcl.tables.answers import CLASS_NAMES, class_numbers, filled, read_labels, read_shipped
from jaxcl.tables.rows import read_numbers

SETTINGS = settings_of(corrections.Settings)
MOST_PEOPLE, MOST_ROWS = 128, 256  # `fit` takes an even sample of the people, and of their rows.
FEWEST_MISTAKES = 10  # With fewer, the best settings would be those that ignore corrections.
TOO_GOOD = (
    "shipped makes almost no mistakes on these rows, so only the columns' scales were set. Was it "
    "trained on these people? Get their probabilities from cross_val_predict, grouped by person."
)


@with_options
class PersonalizedClassifier(BaseClassifier, PerIdEstimator):
    """Personalises any shipped model from each person's corrections, row by row.

    It takes the model's probabilities beside the features, and learns where they are wrong for each
    person. It also learns from answers that were let pass, and from classes that a person adds. A
    person's state has a fixed size, and holds some of their rows. Any threads may use it.

    `summary()` has these columns for each user: their number of `rows`; how many were `labelled`;
    how many of those labels showed `mistakes` in the answer just before, and `shipped_mistakes` in
    the shipped model's; and the classes that they `added`.

    Args:
        classes: The labels of the columns of `shipped`, such as the shipped model's `classes_`.
        settings: A `corrections.Settings`, or a dict of some of its fields, such as `budget` and
            `new_classes`. `fit` starts from these.
        missing: By default a gap in X is an `"error"`. With `"impute"`, it is filled with the mean
            that its column had in `fit`.

    Example:
        The shipped model takes Ann's brisk walk for a run, until she corrects it.

        >>> users = PersonalizedClassifier(["run", "walk"])
        >>> users = users.partial_fit([[7.0, 2.0]], ["walk"], shipped=[[0.8, 0.2]], user="ann")
        >>> users.predict([[7.1, 2.0]] * 2, shipped=[[0.8, 0.2]] * 2, user=["ann", "bo"]).tolist()
        ['walk', 'run']
    """

    classes: Any = option(None, CLASS_NAMES, kw_only=False)
    settings: Any = option(None, SETTINGS | NONE)
    missing: str = option("error", one_of("error", "impute"))

    _free_options = ("missing",)
    _summary = ("rows", "labelled", "mistakes", "shipped_mistakes", "added")

    @update
    def fit(self, X: Any, y: Any = None, shipped: Any = None, user: Any = None) -> Self:
        """Start afresh, and learn the settings from offline people. None of their rows is kept.

        Args:
            X: The features, as in `partial_fit`, with each person's rows in time order.
            y: The true labels.
            shipped: The probabilities of a model that was not trained on that row's person, as
                `cross_val_predict` gives them. Otherwise its errors look too small.
            user: Each row's person. Without it, `fit` needs only X, and only sets its scales.

        Returns:
            This model, with no users.
        """
        options, _, batches = self._to_learn(afresh=True)
        rows, classes = read_numbers(X, None, type(self).__name__), options.classes
        state, count = options._empty(rows.schema), len(rows.X)
        require(count, "X has 0 rows, and fit needs at least one")
        means = rows.sums() / np.isfinite(rows.X).sum(0).clip(1)
        X = filled(rows, means if options.missing == "impute" else None)
        is_given = shipped is not None or user is not None
        shipped = read_shipped(shipped, classes, count) if is_given else np.ones((count, 1))
        labels, y = read_labels(y, count, classes), np.full(count, -1)
        if user is not None:
            require(labels[0], "with user=, fit needs the true labels as y")
            y = class_numbers(labels, np.arange(count), classes, (), state.settings.new_classes)[0]
        learns = np.count_nonzero((y >= 0) & (y != shipped.argmax(1))) >= FEWEST_MISTAKES
        if user is not None and not learns:
            warn(TOO_GOOD)
        _, people = self._read_ids(state, user, count)
        at = _sample(people if learns else np.zeros_like(people))
        arrays = X[at].astype(np.float32), shipped[at].astype(np.float32), y[at]
        steps = {} if learns else {"steps": 0}
        settings = corrections.learn_settings(*arrays, state.settings, at >= 0, **steps)
        settings = SETTINGS.check("settings", jax.device_get(settings))
        return self._commit(replace(state, settings=settings, was_fitted=True), batches)

    @update
    def partial_fit(
        self, X: Any, y: Any, shipped: Any, user: Any = None, *, batch_id: Any = None
    ) -> Self:
        """Learn rows of any people. Each person's rows are learned in the order given.

        Args:
            X: Numbers (rows, features). A data frame's columns are matched by name.
            y: Each row's label, or None where the person let the answer pass. A label that is not
                in `classes` becomes a class of that person alone.
            shipped: The shipped model's probabilities (rows, classes), in the order of `classes`.
                A data frame's columns are matched by name.
            user: One id for all the rows, or one for each.
            batch_id: An id for this batch. If it was learned before, the batch is skipped with a
                warning.

        Returns:
            This model.
        """
        if self._is_repeat(batch_id):
            return self
        options, state, batches = self._to_learn()
        state, names, codes, X, shipped = options._read(state, X, shipped, user)
        labels = read_labels(y, len(X), options.classes)
        self._check_room(state, names)
        if not (taught := state.taught(names, codes, X, shipped, labels)):
            return self
        state = state.with_added(taught.values(), state.added)
        return self._commit_members(state, taught, batches, batch_id)

    def predict(self, X: Any, shipped: Any, user: Any = None) -> np.ndarray:
        """Predict each row's label for its person. This changes nothing.

        Args:
            X: The features, as in `partial_fit`.
            shipped: The shipped model's probabilities, as in `partial_fit`.
            user: One id, or one for each row. An unknown person gets the shipped model's answer.

        Returns:
            The labels (rows,).
        """
        classes, probabilities = self._predicted(X, shipped, user)
        return ids.as_array(classes)[probabilities.argmax(1)]

    def predict_proba(self, X: Any, shipped: Any, user: Any = None) -> np.ndarray:
        """Give each class a probability. The arguments are `predict`'s.

        Returns:
            Probabilities (rows, classes), in the order of `classes_`. A class that only other
            people have added has 0.
        """
        return self._predicted(X, shipped, user)[1]

    def score(
        self, X: Any, y: Any, shipped: Any, user: Any = None, sample_weight: Any = None
    ) -> float:
        """Return the accuracy of `predict` on rows with the labels `y`. They are not learned."""
        return self._accuracy(self.predict(X, shipped, user), y, sample_weight)

    @property
    def classes_(self) -> np.ndarray:
        """The columns of `predict_proba`: `classes`, and then those that people added, sorted."""
        state = self._learned and self._learned.state
        return ids.as_array(state.classes if state else checked_options(self, None).classes)

    @property
    def settings_(self) -> corrections.Settings:
        """The settings that every person's learner has, as `corrections.simulate` takes them."""
        return self.state_.settings

    @property
    def users_(self) -> list[Id]:
        """The people whose rows have been learned, in their order of arrival."""
        return list(self.state_.members)

    def _empty(self, columns: Any) -> People:
        settings = self.settings or corrections.Settings()
        return People(self._fixed_options(), columns, ById(), settings)

    def _read(self, state: Any, X: Any, shipped: Any, user: Any) -> tuple[Any, ...]:
        """Return a state that suits some rows, their people and codes, and the two matrices."""
        rows = read_numbers(X, state and state.columns, type(self).__name__)
        state = state or self._empty(rows.schema)
        X = filled(rows, state.fillers(self.missing))
        shipped = read_shipped(shipped, self.classes, len(X))
        return state, *self._read_ids(state, user, len(X)), X, shipped

    def _predicted(self, X: Any, shipped: Any, user: Any) -> tuple[list[Id], np.ndarray]:
        now = vars(self).copy()
        state = getattr(now.get("_learned"), "state", None)
        state, *rows = checked_options(self, state, now)._read(state, X, shipped, user)
        return state.classes, state.predicted(*rows)

    def _after_forgetting(self, state: People) -> People | None:
        if not state.members and not state.was_fitted:
            return None
        return state.with_added(state.members.values()) if state.added else state

    def _aligned(self, ours: People, theirs: People) -> tuple[People, People]:
        super()._aligned(ours, theirs)
        require(ours.settings == theirs.settings, "the models were not fitted to the same rows")
        return ours.with_added(theirs.members.values(), ours.added), theirs


def _sample(codes: np.ndarray) -> np.ndarray:
    """Return the positions (people, rows) of some people's rows, in order, with -1 for none."""
    rows_of = dict(rows_by_code(codes))
    chosen = thinned(np.array(list(rows_of)), MOST_PEOPLE)
    people = [thinned(rows_of[code], MOST_ROWS * MOST_PEOPLE // len(chosen)) for code in chosen]
    at = np.full((bucket(len(people)), bucket(max(map(len, people)))), -1)
    for place, own in zip(at, people, strict=False):
        place[: len(own)] = own
    return at
