"""Every learner with feature columns takes a fill code such as -9999 as a gap, and says so."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcl import ContinualClassifier, OnlineClassifier
from jaxcl._host.notices import FillCodeWarning
from tests.conformance.configurations import CONFIGURATIONS, EVERY_ROW

LEARNERS = [ContinualClassifier, OnlineClassifier]
for_each_learner = pytest.mark.parametrize(
    "case",
    [pytest.param(CONFIGURATIONS[x]["default"], id=x.__name__) for x in LEARNERS],
    indirect=True,
)


def with_some(value, X):
    """The rows, with this value in a seventh of the first column."""
    return np.where((EVERY_ROW[:, None] % 7 == 6) & (np.arange(X.shape[1]) == 0), value, X)


@for_each_learner
def test_codes_in_learning_are_gaps(case):
    with pytest.warns(FillCodeWarning):
        model = case.taught(X=with_some(-9999, case.X))
    gappy = case.teach(case.new_model().set_params(missing="impute"), X=with_some(np.nan, case.X))
    assert_allclose(model.predict_proba(case.X), gappy.predict_proba(case.X), atol=case.tolerance)


@for_each_learner
@pytest.mark.parametrize("code", [-9999, 65535, 9.97e36])
def test_codes_at_prediction_are_gaps(case, code):
    model, rows = case.taught(), with_some(code, case.X)
    with pytest.warns(FillCodeWarning):
        found = model.predict_proba(rows)
    assert np.count_nonzero(rows == code) == len(rows) // 7
    expected = model.set_params(missing="impute").predict_proba(with_some(np.nan, case.X))
    assert_allclose(found, expected, atol=case.tolerance)
