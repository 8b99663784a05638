"""Weights of rows, classes and tasks, and tuning the last, for every rule."""

import copy
from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxcl
from jaxcl import ContinualClassifier
from jaxcl._core import empirical
from jaxcl.rules.registry import FAMILIES
from jaxcl.selection.weighting import Descent, _evaluate
from tests.estimators.samples import blobs

every_rule = pytest.mark.parametrize("rule", FAMILIES)
X, Y, TASK = blobs(1500)
WEIGHTS = np.random.default_rng(7).integers(0, 4, len(X))


def unequal(rows, seed=0):
    """Two tasks that want different rules. The second has an eighth of the training rows."""
    X, y, task = blobs(rows, seed, shift=1.5)
    kept = (task == 0) | (np.arange(rows) % 7 == 0) | (seed > 0)
    return X[kept], y[kept], task[kept]


def narrow(rule):
    return ContinualClassifier(rule, random_features=240 * (rule == "kernel"))


def task_errors(model, known=False):
    X, y, task = unequal(20_000, 1)
    wrong = model.predict(X, task if known else None) != y
    return np.array([wrong[task == each].mean() for each in (0, 1)])


def test_weighted_rows_give_lda_on_repeated_rows():
    oracle = LinearDiscriminantAnalysis().fit(X.repeat(WEIGHTS, 0), Y.repeat(WEIGHTS))
    for form in ("cell", "low_rank", "task", "shared"):
        model = ContinualClassifier("discriminant", shrinkage=1e-6, covariance=form)
        logs = np.log(model.fit(X, Y, TASK, sample_weight=WEIGHTS).predict_proba(X))
        ours, theirs = (x - x.mean(1, keepdims=True) for x in (logs, oracle.decision_function(X)))
        assert_allclose(ours * theirs.std() / ours.std(), theirs, atol=0.002)


def test_only_the_ratios_of_weights_matter():
    whole = ContinualClassifier().fit(X, Y, TASK, sample_weight=WEIGHTS)
    scaled = ContinualClassifier().fit(X, Y, TASK, sample_weight=1e-6 * WEIGHTS)
    assert_allclose(scaled.predict_proba(X), whole.predict_proba(X), atol=2e-3)
    assert whole.counts_.sum() == np.count_nonzero(WEIGHTS)


def test_a_row_or_a_task_with_no_weight_leaves_no_mark():
    expected = ContinualClassifier().fit(X, Y, TASK).predict_proba(X)
    rows = np.vstack([X, 1e4 * X]), np.r_[Y, (Y + 1) % 3], np.r_[TASK, 2 + 0 * TASK]
    by_rows = ContinualClassifier().fit(*rows, sample_weight=rows[2] < 2)
    assert by_rows.tasks_ == [0, 1]
    assert_allclose(by_rows.predict_proba(X), expected, atol=1e-4)
    by_task = ContinualClassifier(task_weights={2: 0}).fit(*rows)
    assert_allclose(by_task.predict_proba(X), expected, atol=2e-3)
    assert by_task.forecast().per_task[2] > 0.5


@every_rule
def test_row_weights_choose_which_labels_to_believe(rule):
    both = np.vstack([X, X + 0.01]), np.r_[Y, (Y + 1) % 3], np.r_[TASK, TASK]
    weights = np.repeat([1, 0.01], len(X))
    assert narrow(rule).fit(*both, sample_weight=weights).score(X, Y) > 0.75
    assert narrow(rule).fit(*both, sample_weight=1 / weights).score(X, Y) < 0.2


@every_rule
def test_a_heavier_class_is_named_more_often(rule):
    model = narrow(rule).fit(X, Y, TASK)
    plain = (model.predict(X) == 1).mean()
    assert (model.set_params(class_weight={1: 10}).predict(X) == 1).mean() > plain + 0.03
    assert 1 not in model.set_params(class_weight={1: 0}).predict(X)


def test_task_and_class_weights_multiply_the_rows_weights():
    kept = (Y > 0) | (np.arange(len(Y)) % 10 == 0)
    rows, by_task = (X[kept], Y[kept], TASK[kept]), np.array([3.0, 1])[TASK[kept]]
    weights = by_task / np.bincount(Y[kept], by_task)[Y[kept]]
    model = ContinualClassifier(task_weights={0: 3}, class_weight="balanced").fit(*rows)
    by_rows = ContinualClassifier().fit(*rows, sample_weight=weights)
    assert_allclose(model.predict_proba(X), by_rows.predict_proba(X), atol=2e-3)

    # The forecast is for rows as they come, in which class 0 is rare.
    X_new, y_new, _ = blobs(20_000, 1)
    model.class_weight = {0: 200}
    error = 1 - model.score(X_new, y_new, sample_weight=np.where(y_new == 0, 0.1, 1))
    assert model.forecast().error == pytest.approx(error, abs=0.04)


def test_class_weights_for_classes_yet_to_come_get_a_warning():
    with pytest.warns(UserWarning, match="were not learned: 7"):
        ContinualClassifier("ridge", class_weight={7: 2}).fit(X, Y).predict(X)


@pytest.mark.parametrize("rule", ["discriminant", "ridge", "oscl", "spca"])
def test_tuning_helps_the_worst_task_and_reports_errors_over_all_classes(rule):
    # OSCL heeds a small task as much as a large one, until it is told otherwise.
    model = ContinualClassifier(rule, task_weights={0: 7 if rule == "oscl" else 1})
    model.fit(*unequal(8000))
    before = task_errors(model)
    reported = model.tune_task_weights("worst", errors="classes")
    after = task_errors(model)
    assert after.max() < 0.95 * before.max()
    assert np.ptp(after) < np.ptp(before) / 2
    assert_allclose(list(reported.values()), after, atol=0.04)


def test_the_report_holds_the_test_errors_and_lasts_until_the_model_learns(tmp_path):
    model = ContinualClassifier("discriminant").fit(*unequal(8000))
    before, returned = task_errors(model), model.tune_task_weights("worst")
    report = model.tuning_
    assert report["taken"].all()
    assert report["after"].to_dict() == returned
    for name, errors in {"before": before, "after": task_errors(model)}.items():
        assert (report[f"{name}_low"] < errors).all()
        assert (errors < report[f"{name}_high"]).all()
    assert report["after_high"][1] < before[1]
    jaxcl.save(model, tmp_path / "model")
    assert not hasattr(jaxcl.load(tmp_path / "model"), "tuning_")
    assert not hasattr(model.partial_fit(X, Y, task=TASK), "tuning_")


def test_weights_that_are_good_already_stay():
    model = ContinualClassifier("discriminant", task_weights={1: 8}).fit(*unequal(8000))
    returned = model.tune_task_weights("worst")
    assert model.task_weights == {0: 1, 1: 8}
    assert not model.tuning_["taken"].any()
    assert model.tuning_["before"].to_dict() == returned


def test_weights_that_only_fit_the_noise_are_refused(monkeypatch):
    monkeypatch.setattr(empirical, "WEIGHT_PULL", 0)  # Let them overfit all they can.
    changes = []  # No other test has twelve tasks, so the descent is compiled with that pull.
    for seed, goal in enumerate(["mean", "worst"] * 2):
        model = ContinualClassifier("discriminant").fit(*blobs(240, seed, tasks=12, shift=0))
        model.tune_task_weights(goal)
        assert set(model.task_weights.values()) == {1}
        changes.append(model.tuning_["after"] - model.tuning_["before"])
    assert np.mean(changes) > 0  # On the rows that they descended on, they would seem to help.


def test_the_default_rule_gains_where_a_small_tasks_columns_are_shuffled():
    def shuffled(X, y, task):
        return np.where(task[:, None], X[:, ::-1], X), y, task

    X, y, _ = blobs(2200, classes=5, shift=0)
    model = ContinualClassifier().fit(*shuffled(X, y, 1 * (np.arange(len(y)) < 200)))
    X, y, task = shuffled(*blobs(10_000, 1, classes=5, shift=0))
    before = max(1 - model.score(X[task == each], y[task == each]) for each in (0, 1))
    model.tune_task_weights("worst")
    assert max(1 - model.score(X[task == x], y[task == x]) for x in (0, 1)) < 0.9 * before


@pytest.mark.parametrize("held_out", [False, True])
def test_a_descent_does_not_see_the_share_that_judges_it(held_out, monkeypatch):
    descents = []
    monkeypatch.setattr(Descent, "run", lambda self, start, *_: descents.append(self) or start)
    fitted().tune_task_weights("mean", held_out=fitted() if held_out else None)
    assert_array_equal([each.seen for each in descents], 1 - np.eye(6, 5))
    proxy, logits = jax.tree.map(np.array, descents[0].proxy), np.float32([-1, 1])
    descent = replace(descents[0], proxy=proxy)
    arguments = logits, np.ones(2, bool), descent.errors, descent
    _, expected = jax.device_get(_evaluate(*arguments))
    proxy.X.reshape(len(proxy.share), -1)[proxy.share == 0] += 1
    proxy.sums[:, 0] *= 1 if held_out else 2
    assert expected.all()
    assert_allclose(_evaluate(*arguments)[1], expected, rtol=1e-6)


def test_caps_are_met_or_refused():
    model = ContinualClassifier("discriminant").fit(*unequal(8000))
    free = model.tune_task_weights("mean")
    cap = 0.7 * free[0]
    capped = model.tune_task_weights("mean", caps={0: cap})
    assert 0.8 * cap < capped[0] <= cap
    assert task_errors(model)[0] < cap + 0.01
    weights = dict(model.task_weights)
    with pytest.raises(ValueError, match="caps cannot be met"):
        model.tune_task_weights("mean", caps={0: 1e-4, 1: 1e-4})
    assert model.task_weights == weights


@pytest.mark.parametrize("rule", ["auto", "discriminant", "mixture", "transfer", "spca"])
def test_a_trade_off_gives_the_errors_that_its_weights_do(rule):
    model = ContinualClassifier(rule).fit(*unequal(8000))
    held_out, shares = ContinualClassifier().fit(*unequal(20_000, 1)), [0.0, 0.2, 1.0]
    curve = model.trade_off(0, 1, shares, held_out=held_out)
    assert model.task_weights is None
    for share, point in zip(shares, curve, strict=True):
        weighted = copy.copy(model).set_params(task_weights={0: share, 1: 1 - share})
        assert_allclose(point, task_errors(weighted), atol=0.04)
    assert (np.sign(curve[-1] - curve[0]) == [-1, 1]).all()


def test_known_tasks_are_judged_by_the_rules_that_they_get():
    model = ContinualClassifier().fit(*unequal(8000))
    reported = model.tune_task_weights("worst", known_task=True)
    assert_allclose(list(reported.values()), task_errors(model, known=True), atol=0.03)


def test_a_known_task_whose_classes_have_no_weight_is_always_wrong():
    X, y, _ = blobs(600, classes=4)
    curve = ContinualClassifier().fit(X, y, y // 2).trade_off(0, 1, [0, 1], known_task=True)
    assert curve.diagonal().tolist() == [1, 1]


def test_oscl_keeps_its_errors_over_pairs():
    model = ContinualClassifier("oscl").fit(*unequal(8000))
    pairs, classes = (model.trade_off(0, 1, [0.5], errors=x)[0] for x in ("pairs", "classes"))
    assert_array_equal(model.trade_off(0, 1, [0.5])[0], pairs)
    assert (pairs < 0.75 * classes).all()
    model.set_params(task_weights={0: 1}).tune_task_weights()
    assert_allclose(model.tuning_["before"], pairs, atol=0.015)


@pytest.mark.parametrize("folds", [5, 1])
def test_a_few_trusted_rows_find_the_tasks_that_do_harm(folds):
    X, y, task = blobs(6000, tasks=6, shift=0.3)
    spoiled = np.where(task < 2, (y + 1) % 3, y)
    model = ContinualClassifier().fit(X[200:], spoiled[200:], task[200:])
    trusted = ContinualClassifier(folds=folds).fit(X[:200], y[:200], "trusted")
    assert list(model.tune_task_weights("mean", held_out=trusted)) == ["trusted"]
    weights = np.array(list(model.task_weights.values()))
    assert weights[:2].max() < weights[2:].min() / 5


def test_the_mean_over_several_held_out_tasks_falls_and_does_not_overshoot():
    model = ContinualClassifier("discriminant").fit(*unequal(4000))
    before = task_errors(model).mean()
    model.tune_task_weights("mean", held_out=ContinualClassifier().fit(*unequal(600, 3)))
    assert task_errors(model).mean() < 0.7 * before


def test_tuning_never_drops_a_class_that_the_trusted_rows_lack():
    X, y, _ = blobs(6000, tasks=6, shift=0.3)
    task = 2 * y + np.arange(len(y)) % 2
    model = ContinualClassifier("discriminant").fit(X, y, task)
    model.tune_task_weights("mean", held_out=ContinualClassifier().fit(X[y < 2], y[y < 2]))
    assert model.predict([3 * X[y == 2].mean(0) - 2 * X.mean(0)]) == 2


def fitted(**options):
    return ContinualClassifier("discriminant", **options).fit(X, Y, TASK)


def predicted():
    model = fitted()
    model.predict(X)
    return model


REFUSALS = {
    "holds -1 in row 2": lambda: fitted().partial_fit(X[:3], Y[:3], sample_weight=[1, 1, -1]),
    "holds nan in row 0": lambda: fitted().partial_fit(X[:1], Y[:1], sample_weight=[np.nan]),
    "each of 3 rows": lambda: fitted().partial_fit(X[:3], Y[:3], sample_weight=[1, 1]),
    "must hold numbers": lambda: fitted().partial_fit(X[:1], Y[:1], sample_weight=["a"]),
    "too large for the values": lambda: fitted().fit(1e12 * X, Y, sample_weight=1e12),
    "zero for every row": lambda: fitted().fit(X, Y, sample_weight=0 * Y),
    "class_weight must be .*'balanced'": lambda: fitted(class_weight="even"),
    r"class_weight\[1\] must be .* not -2": lambda: fitted(class_weight={1: -2}),
    "would mix": lambda: fitted(class_weight={"1": 2}).predict(X),
    "are all zero": lambda: fitted(class_weight=dict.fromkeys(range(3), 0)).predict(X),
    "no class of task 0": lambda: fitted(task_weights={0: 0}).fit(X, Y, Y).predict(X, task=0),
    "None or a dict": lambda: predicted().set_params(task_weights=np.ones(2)).predict(X),
    "retune must be": lambda: fitted(retune=-1),
    "goal must be": lambda: fitted().tune_task_weights("best"),
    "needs rule='oscl'": lambda: fitted().tune_task_weights(errors="pairs"),
    "task in caps: 5": lambda: fitted().tune_task_weights(caps={5: 0.1}),
    "class in held_out: 3": lambda: fitted().tune_task_weights(held_out=fitted().fit(X, Y + 1)),
    "too few rows": lambda: fitted().fit(X[:8], Y[:8], TASK[:8]).tune_task_weights(),
    "two tasks": lambda: fitted().trade_off(0, 0, [0.5]),
    "shares must": lambda: fitted().trade_off(0, 1, [1.5]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_weights_are_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_tuning_in_a_forked_worker_is_refused_and_does_not_hang(monkeypatch):
    monkeypatch.setattr("jaxcl._core.hosting._jax_is_lost", True)
    with pytest.raises(RuntimeError, match="spawn"):
        fitted().tune_task_weights()


def test_a_mask_of_booleans_weights_as_ones_and_zeros_do():
    X, y, task = blobs()
    by_mask, by_numbers = (
        ContinualClassifier(task_weights=weights).fit(X, y, task).predict_proba(X)
        for weights in ({0: True, 1: False}, {0: 1.0, 1: 0.0})
    )
    assert_allclose(by_mask, by_numbers)
