"""Kept rows: the sample, and the forecasts, probabilities and sets that are measured on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_score

import jaxcl
from jaxcl import ContinualClassifier
from jaxcl.selection import calibration
from tests.estimators.samples import blobs

X, Y, TASK = blobs(1500)


def heavy(rows, seed):
    """Tails that no Gaussian has, and one class ten times as common as each other."""
    random = np.random.default_rng(seed)
    y = random.choice(3, rows, p=[10 / 12, 1 / 12, 1 / 12])
    return 3 * np.eye(6)[y] + random.standard_t(2.5, (rows, 1)) * random.normal(size=(rows, 6)), y


def kept(model):
    return model.state_.kept.as_batch().X


def test_order_merging_forgetting_and_lowering_give_the_same_rows(tmp_path):
    whole, pieces, other = (ContinualClassifier(keep_rows=x) for x in (50, 50, 80))
    for rows in np.array_split(np.arange(1000)[::-1], 7):
        pieces.partial_fit(X[rows], Y[rows], task=TASK[rows])
    other.fit(X[1000:], Y[1000:], TASK[1000:]).partial_fit(X, Y, task=5)
    jaxcl.save(pieces.merge(other).forget(5), tmp_path / "model")
    pieces, whole = jaxcl.load(tmp_path / "model"), whole.fit(X, Y, TASK)
    assert_array_equal(kept(pieces), kept(whole))
    assert len(kept(whole)) == 6 * 50
    assert_allclose(pieces.predict_proba(X), whole.predict_proba(X), atol=1e-3)

    with pytest.raises(ValueError, match="keep_rows=50, so this one"):
        other.merge(whole)
    with pytest.raises(ValueError, match="only fit can raise"):
        whole.set_params(keep_rows=51).predict(X)
    jaxcl.save(whole.set_params(keep_rows=0), tmp_path / "model")
    assert kept(whole)[0].tobytes() not in (tmp_path / "model").read_bytes()
    assert_array_equal(
        whole.predict_proba(X), ContinualClassifier().fit(X, Y, TASK).predict_proba(X)
    )


def test_equal_rows_are_kept_once_and_left_out_together():
    rows, y = np.random.default_rng(0).normal(size=(120, 60)), np.arange(120) % 2
    model = ContinualClassifier(keep_rows=100).fit(np.tile(rows, (9, 1)), np.tile(y, 9))
    assert (len(kept(model)), model.forecast().rows) == (120, 120)
    assert model.forecast().high > 0.45


def test_groups_are_left_out_whole():
    random, groups = np.random.default_rng(0), np.arange(1200) // 20
    rows = random.normal(size=(60, 40))[groups] + 0.1 * random.normal(size=(1200, 40))
    for rule in ("auto", "kernel"):
        model = ContinualClassifier(rule, keep_rows=100, random_features=120 * (rule == "kernel"))
        assert model.fit(rows, groups % 2).forecast().error < 0.1
        assert model.fit(rows, groups % 2, groups=groups).forecast().error > 0.3


def test_with_twenty_rows_the_forecast_is_leaving_one_out():
    rows, y = np.random.default_rng(3).normal(size=(20, 3)), np.arange(20) % 2
    rows += 0.8 * y[:, None]
    model = ContinualClassifier("discriminant", shrinkage=1e-6, keep_rows=10).fit(rows, y)
    expected = 1 - cross_val_score(LinearDiscriminantAnalysis(), rows, y, cv=LeaveOneOut()).mean()
    assert 0 < expected == pytest.approx(model.forecast().error)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": "low_rank", "rank": 2},
        {"class_weight": "balanced"},
        {"rule": "kernel", "random_features": 96},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_forecasts_and_sets_hold_where_rows_are_not_gaussian(options):
    model, (rows, y) = (
        ContinualClassifier(keep_rows=1500, **options).fit(*heavy(6000, 0)),
        heavy(20_000, 1),
    )
    forecast = model.forecast()
    assert str(forecast).endswith("measured)")
    assert forecast.error == pytest.approx(1 - model.score(rows, y), abs=0.015)
    for coverage in (0.8, 0.98):
        covered = model.predict_set(rows, coverage)[np.arange(len(y)), y].mean()
        assert covered == pytest.approx(coverage, abs=3 * (coverage * (1 - coverage) / 2000) ** 0.5)


@pytest.mark.filterwarnings("ignore:.*lies far outside")
def test_probabilities_gain_from_real_rows():
    model, (rows, y) = (
        ContinualClassifier("discriminant", keep_rows=300).fit(*heavy(6000, 0)),
        heavy(9000, 1),
    )
    measured = model.predict_proba(rows)
    assert_array_equal(measured.argmax(1), model.predict(rows))
    assert log_loss(y, measured) < 0.97 * log_loss(
        y, model.set_params(keep_rows=0).predict_proba(rows)
    )
    assert not model.forecast().measured


@pytest.mark.parametrize("rule", ["auto", "spca"])
def test_a_known_tasks_sets_keep_to_its_classes(rule):
    task, (rows, y, _) = Y // 2, blobs(4000, 1)
    model = ContinualClassifier(rule, keep_rows=500).fit(X, Y, task)
    members = model.predict_set(rows, 0.95, y // 2)
    assert not members[y < 2, 2].any()
    assert members[np.arange(len(y)), y].mean() > 0.93
    assert model.predict_set(rows[:0]).shape == (0, 3)


def test_too_few_rows_give_every_class_and_none_a_refusal():
    assert ContinualClassifier(keep_rows=9).fit(X[:15], Y[:15]).predict_set(X, 0.99).all()
    with pytest.raises(ValueError, match="keep_rows"):
        ContinualClassifier().fit(X, Y).predict_set(X)
    with pytest.raises(ValueError, match=r"coverage must be .*\(0, 1\), not 90"):
        ContinualClassifier(keep_rows=9).fit(X, Y).predict_set(X, 90)


@pytest.mark.parametrize(("share", "expected"), [(0.04, -np.inf), (0.05, 1), (0.1, 2), (0.149, 2)])
def test_the_threshold_is_the_conformal_order_statistic(share, expected):
    assert calibration.least(np.arange(19.0, 0, -1), np.ones(19), share) == expected
