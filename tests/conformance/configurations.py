"""The estimators under test: their options, rows to teach them, and what they promise."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest

from jaxcl import (
    ContinualClassifier,
    OnlineClassifier,
    PersonalizedClassifier,
    PersonalizedEnsemble,
    QuantileEnsemble,
)
from tests.answers import ROUNDING, answers
from tests.estimators.samples import forecasts, uneven_table
from tests.releases.programs import GATED, KERNEL, ballots, blobs, stream, table

ROWS = 240
EVERY_ROW = np.arange(ROWS)


@dataclass(frozen=True, eq=False)
class Configuration:
    """One estimator with one set of options.

    Attributes:
        start: The model before any of these rows. Tests work on copies of it.
        X: `ROWS` inputs.
        y: Their labels or outcomes.
        owners: Each row's task, user or series, if any: small integers, among them 0 and 1.
        rows_learned: Returns the number of rows that a model says it has learned.
        role: The keyword by which `partial_fit` takes the `owners`, such as `"user"`.
        extras: More arguments of `partial_fit`, each with a value for every row.
        given: Arguments that `predict` needs too, each with a value for every row.
        labels_may_lack: Whether a row may come with no label.
        order_matters: Whether the order of one owner's rows changes the model.
        batching_matters: Whether the model depends on how the rows are cut into batches.
        can_forget: Whether `forget`, if the estimator has it, works with these options.
        forgets_to_the_last_bit: Whether `forget` restores the earlier file with no rounding.
        takes_new_classes: Whether a class may come after the first batch.
        tolerance: How far rounding may move an answer when rows are batched differently.
        fixed_options: New values for options that only `fit` can change.
        free_options: New values for options that may change after learning.
    """

    start: Any
    X: Any
    y: np.ndarray
    owners: np.ndarray | None = None
    rows_learned: Callable[[Any], int] = field(kw_only=True)
    role: str | None = None
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    given: dict[str, np.ndarray] = field(default_factory=dict)
    labels_may_lack: bool = False
    order_matters: bool = True
    batching_matters: bool = False
    can_forget: bool = True
    forgets_to_the_last_bit: bool = True
    takes_new_classes: bool = True
    tolerance: float = ROUNDING
    fixed_options: dict[str, Any] = field(default_factory=dict)
    free_options: dict[str, Any] = field(default_factory=dict)

    def new_model(self):
        return copy.deepcopy(self.start)

    def inputs(self, rows):
        return self.X.iloc[rows] if hasattr(self.X, "iloc") else self.X[rows]

    def teach(self, model, rows=EVERY_ROW, **arguments):
        """Call `partial_fit` on these rows. The `arguments` add to its own, or replace them."""
        own = {name: values[rows] for name, values in (self.extras | self.given).items()}
        own |= {self.role: self.owners[rows]} if self.role else {}
        own |= {"X": self.inputs(rows), "y": self.y[rows]} | arguments
        return model.partial_fit(own.pop("X"), own.pop("y"), **own)

    def taught(self, rows=EVERY_ROW, **arguments):
        """A new model that has learned these rows in one batch."""
        return self.teach(self.new_model(), rows, **arguments)

    def ask(self, model):
        """The model's answers about some rows of every owner, as if they were owner 0's."""
        given = {name: values[::6] for name, values in self.given.items()}
        return answers(model, self.inputs(EVERY_ROW[::6]), 0 if self.role else None, **given)

    @functools.cached_property
    def expected(self):
        """The answers after every row has been learned in one batch."""
        return self.ask(self.taught())


def continual(data=None, **options):
    return Configuration(
        ContinualClassifier(**options),
        *(data or blobs(ROWS, 0)),
        rows_learned=lambda model: model.counts_.sum(),
        role="task",
        order_matters=False,
        fixed_options={"folds": 3, "seed": 1},
        free_options={"shrinkage": 0.5, "task_weights": {0: 2.0}},
    )


def online(data=None, **options):
    return Configuration(
        OnlineClassifier(**options),
        *(data or stream(ROWS, 0, turn=150)),
        rows_learned=lambda model: model.history()["rows"].sum(),
        tolerance=5e-3,
        fixed_options={"settings": {"rate": 1.0}},
    )


def ensemble(soft=False, offline=False, **options):
    model = PersonalizedEnsemble(vote_classes=[0, 1, 2] if soft else None, **options)
    return Configuration(
        model.fit(*ballots(60, 1, soft)[:2]) if offline else model,
        *ballots(ROWS, 0, soft),
        rows_learned=lambda model: model.summary()["rows"].sum(),
        role="user",
        takes_new_classes=model.contrasts != "tree",
        tolerance=0,
        fixed_options={"window": 9, "signed": True},
    )


def quantile(data=None, **options):
    return Configuration(
        QuantileEnsemble(**options),
        *(data or forecasts(ROWS)),
        rows_learned=lambda model: model.summary()["rows"].sum(),
        role="series",
        fixed_options={"window": 9, "quantiles": [0.5], "settings": {"memory": 3}},
    )


def personalized(fitted):
    """The shipped model knows the classes 0 and 1, and people add the class 2."""
    X, y, user = blobs(ROWS, 0)
    model = PersonalizedClassifier([0, 1], settings={"budget": 16})
    return Configuration(
        model.fit(X) if fitted else model,
        *(X, y, user),
        rows_learned=lambda model: model.summary()["rows"].sum(),
        role="user",
        given={"shipped": np.random.default_rng(0).dirichlet([1, 1], ROWS)},
        labels_may_lack=True,
        fixed_options={"classes": [1, 0], "settings": {"budget": 8}},
    )


def with_a_wild_row(X, y, task):
    return np.where(EVERY_ROW[:, None] == 0, -5000, X), y, task


def with_fill_codes(X, y, task):
    """Column 0 has gaps, and codes that stand for gaps. In column 1, 999 is a number."""
    X = X * np.r_[1, 200, np.ones(X.shape[1] - 2)]
    X[::7, 0], X[3::20, 0], X[5::30, 0], X[::9, 1] = -9999, 32767, np.nan, 999
    return X, y, task


def continual_with_fill_codes(**options):
    case = continual(with_fill_codes(*blobs(ROWS, 0)), missing="impute", **options)
    return replace(case, forgets_to_the_last_bit=False)


def with_few_distinct_rows(X, *labels_and_tasks):
    """Nine different rows: two columns of three values each. The other columns are dead."""
    return np.where(np.arange(X.shape[1]) < 2, X.round().clip(-1, 1), 0.37), *labels_and_tasks


def with_a_class_of_one_row(X, y, *tasks):
    """The last column is dead, and the one before it nearly so."""
    X = np.c_[X[:, :-2], np.where(EVERY_ROW % 100 == 9, X[:, -2], -1), np.zeros(ROWS)]
    return X, np.where(EVERY_ROW == 100, 2, y % 2), *tasks


def ensemble_with_a_user_of_one_row():
    """Expert 3 never changes its vote, and user 2 has one row. Votes often repeat anyway."""
    case = ensemble()
    X = np.where(np.arange(case.X.shape[1]) == 3, 0, case.X)
    return replace(case, X=X, owners=np.where(EVERY_ROW == 100, 2, case.owners % 2))


def quantile_with_a_series_of_one_row():
    """Forecast 0 has fill codes and gaps, 2 never comes, and 3 is dead. Series 2 has one row."""
    X, y, series = forecasts(ROWS)
    X[::7, 0], X[5::30, 0], X[:, 2], X[:, 3] = -9999, np.nan, np.nan, 0.37
    return quantile((X, y, np.where(EVERY_ROW == 100, 2, series % 2)))


def with_a_shared_map():
    feature_map = ContinualClassifier(**KERNEL).fit(*blobs(50, 3)).feature_map_
    return continual(feature_map=feature_map, **KERNEL)


def continual_on_a_table(**options):
    # Gaps take their column's mean, so forgetting moves the statistics that stay.
    case = continual(uneven_table(ROWS), missing="impute", **options)
    return replace(case, forgets_to_the_last_bit=False)


# Each is made when a test first needs it, so that collecting the tests takes no time. An
# estimator's first configuration also gets the slow tests of threads and Ctrl-C.
CONFIGURATIONS = {
    ContinualClassifier: {
        "default": continual,
        "task covariances": lambda: continual(covariance="task"),
        "shared covariance": lambda: replace(
            continual(covariance="shared", forgettable=False), can_forget=False
        ),
        "diagonal covariances": lambda: continual(covariance="diagonal"),
        "low rank": lambda: replace(
            continual(covariance="low_rank", rank=np.int64(2)), batching_matters=True
        ),
        "row weights": lambda: replace(
            continual(), extras={"sample_weight": 1e-6 * (EVERY_ROW % 4)}
        ),
        "groups": lambda: replace(
            continual(rule="discriminant"), extras={"groups": EVERY_ROW // 4}
        ),
        "kept rows": lambda: continual(keep_rows=25),
        "random features": lambda: continual(rule="ridge", random_features=8),
        "a wild row": lambda: continual(with_a_wild_row(*blobs(ROWS, 0))),
        "fill codes": continual_with_fill_codes,
        "few distinct rows": lambda: continual(with_few_distinct_rows(*blobs(ROWS, 0))),
        "dead columns, one row": lambda: continual(with_a_class_of_one_row(*blobs(ROWS, 0))),
        "kernel with a shared map": with_a_shared_map,
        "table": continual_on_a_table,
        "table and task covariances": lambda: continual_on_a_table(covariance="task"),
        "table and diagonal covariances": lambda: continual_on_a_table(covariance="diagonal"),
        "table and kept rows": lambda: continual_on_a_table(keep_rows=200),
        "table and kernel": lambda: continual_on_a_table(**KERNEL),
    },
    OnlineClassifier: {
        "default": online,
        "few distinct rows, dead columns, one row": lambda: online(
            with_a_class_of_one_row(*with_few_distinct_rows(*stream(ROWS, 0)))
        ),
        "settings and late labels": lambda: online(delay=10, settings={"memory": 0.99}),
        "table": lambda: replace(
            online(table(ROWS, 0)[:2], missing="impute", categorical="zone"), batching_matters=True
        ),
    },
    PersonalizedClassifier: {
        "never fitted": lambda: personalized(fitted=False),
        "fitted": lambda: personalized(fitted=True),
    },
    PersonalizedEnsemble: {
        "default": ensemble,
        "a dead expert, one row": ensemble_with_a_user_of_one_row,
        "offline rows": lambda: ensemble(offline=True),
        "signed": lambda: ensemble(soft=True, offline=True, signed=True),
        "tree": lambda: ensemble(soft=True, offline=True, contrasts="tree"),
        "gated": lambda: ensemble(soft=True, offline=True, **GATED),
    },
    QuantileEnsemble: {
        "default": quantile,
        "fill codes, dead columns, one row": quantile_with_a_series_of_one_row,
    },
}


def for_each_configuration(having=None, only_the_first=False):
    """Give a test each configuration as `case`, if its estimator has the method `having`."""
    chosen = [
        pytest.param(make, id=f"{estimator.__name__}, {name}")
        for estimator, configurations in CONFIGURATIONS.items()
        if having is None or hasattr(estimator, having)
        for name, make in list(configurations.items())[: 1 if only_the_first else None]
    ]
    return pytest.mark.parametrize("case", chosen, indirect=True)
