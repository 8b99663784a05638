import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble, load, save
from jaxcl.cli import scoring
from jaxcl.cli.commands import evaluate
from tests.estimators.samples import ballots, blobs

NAMES = np.array(["<b>cat", r"$\dog$", "[red]eel"], object)
COMMAND = "evaluate model test.csv --label kind"


def table_of(seed):
    X, y, task = blobs(seed=seed)
    return pd.DataFrame(X, columns=list("abcdef")).assign(kind=NAMES[y], day=task)


TRAIN, TEST = table_of(0), table_of(1)
X, Y, DAY = TEST.iloc[:, :6], TEST["kind"].to_numpy(object), TEST["day"].to_numpy()


@pytest.fixture(scope="module")
def model():
    model = ContinualClassifier().fit(TRAIN.iloc[:, :6], TRAIN["kind"], TRAIN["day"])
    for known_task in (False, True):
        model.forecast(known_task=known_task)
    return model


@pytest.fixture(autouse=True)
def _files(jaxcl, model):
    save(model, "model")
    TEST.to_csv("test.csv", index=False)


def facts_of(jaxcl, command=COMMAND):
    return json.loads(jaxcl(f"{command} --json").out, parse_constant=pytest.fail)


def column(groups, key):
    return [group[key] for group in groups]


@pytest.mark.parametrize("task", [None, DAY])
def test_the_figures_are_scikit_learns_however_the_table_is_cut(jaxcl, model, task, monkeypatch):
    monkeypatch.setattr(evaluate, "PROBABILITIES_PER_CHUNK", 500)
    before, known_task = Path("model").read_bytes(), task is not None
    facts = facts_of(jaxcl, COMMAND + " --task day" * known_task)
    assert Path("model").read_bytes() == before

    shares, predicted = model.predict_proba(X, task), model.predict(X, task)
    wrong = predicted != Y
    ends = binomtest(int(wrong.sum()), len(Y)).proportion_ci(0.9)
    assert_allclose([facts[x] for x in ("error", "low", "high")], [wrong.mean(), *ends])
    assert facts["log_loss"] == pytest.approx(metrics.log_loss(Y, shares), 1e-5)
    precision, recall, _, rows = metrics.precision_recall_fscore_support(Y, predicted)
    for key, expected in {"precision": precision, "error": 1 - recall, "rows": rows}.items():
        assert_allclose(column(facts["classes"], key), expected)
    counts = metrics.confusion_matrix(Y, predicted)
    assert column(facts["confusion"], "rows") == counts[counts > 0].tolist()

    right, confidence = calibration_curve(~wrong, shares.max(1), n_bins=10)
    bins = facts["calibration"]["bins"]
    assert_allclose(column(bins, "error"), 1 - right)
    assert_allclose(column(bins, "confidence"), confidence, 1e-5)
    gap = np.average(abs(right - confidence), weights=column(bins, "rows"))
    assert facts["calibration"]["error"] == pytest.approx(gap, abs=1e-5)

    forecast = model.forecast(known_task=known_task)
    assert facts["forecast"]["text"] == str(forecast)
    assert (facts["agrees"], facts["warnings"]) == (True, [])
    if known_task:
        assert_allclose(column(facts["tasks"], "error"), [wrong[task == x].mean() for x in (0, 1)])
        assert_allclose(column(facts["tasks"], "forecast"), list(forecast.per_task.values()))


def test_one_task_is_judged_by_its_own_forecast(jaxcl, model):
    TEST[DAY == 1].to_csv("test.csv", index=False)
    own = facts_of(jaxcl, f"{COMMAND} --task-name 1")["forecast"]["for_these_tasks"]
    assert own["error"] == pytest.approx(model.forecast(known_task=True).per_task[1])
    assert "just these tasks" in jaxcl(f"{COMMAND} --task day").out


def test_it_says_when_the_forecast_was_wrong_or_cannot_tell(jaxcl):
    TEST.assign(kind=Y[::-1]).to_csv("test.csv", index=False)
    assert "They disagree: the error is clearly higher" in jaxcl(COMMAND).out
    save(ContinualClassifier().fit(X[:3], NAMES), "model")
    assert facts_of(jaxcl)["agrees"] is None
    assert "cannot tell" in jaxcl(COMMAND).out


def test_a_slip_is_taken_for_its_class_and_a_new_label_is_an_error(jaxcl, model):
    labels = np.r_[["fox"] * 100, [f"{label.upper()}." for label in Y[100:]]]
    TEST.assign(kind=labels).to_csv("test.csv", index=False)
    facts = facts_of(jaxcl)
    assert facts["mistakes"] == 100 + (model.predict(X) != Y)[100:].sum()
    loss = metrics.log_loss(Y[100:], model.predict_proba(X[100:]))
    assert facts["log_loss"] == pytest.approx(loss, 1e-5)
    taken, unknown = jaxcl(COMMAND).err.splitlines()
    assert "'<B>CAT.'" in taken
    assert "in 100 rows: 'fox'" in unknown


def test_a_label_like_two_classes_is_neither(jaxcl):
    save(ContinualClassifier().fit(X[:2], ["cat", "Cat"]), "model")
    TEST.assign(kind="CAT").to_csv("test.csv", index=False)
    facts = facts_of(jaxcl)
    assert (facts["error"], facts["log_loss"]) == (1, None)
    jaxcl(f"{COMMAND} --html page.html")


def test_a_column_of_ids_as_labels_takes_bounded_memory(jaxcl, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_NEW_IDS", 100)
    facts = facts_of(jaxcl, "evaluate model test.csv --label a")
    assert column(facts["classes"], "rows") == [0] * 3 + [1] * 100 + [500]
    jaxcl("evaluate model test.csv --label a --html page.html")
    assert "the 80 most confused of 104" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize("role", ["--task day", "--task-name x --ignore day"])
def test_it_warns_of_a_table_that_was_learned(jaxcl, role):
    jaxcl(f"learn new test.csv --label kind {role}")
    assert "has learned test.csv" in jaxcl("evaluate new test.csv --label kind").err
    TRAIN.to_csv("test.csv", index=False)
    assert jaxcl("evaluate new test.csv --label kind").err == ""


def test_names_stay_text(jaxcl):
    assert all(name in jaxcl(COMMAND).out for name in NAMES)
    jaxcl(f"{COMMAND} --html page.html")
    page = Path("page.html").read_text("utf-8")
    assert ("&lt;b&gt;cat" in page, "<b>" in page, "<img" in page) == (True, False, True)


def test_an_online_model_stands_beside_its_running_error(jaxcl):
    stream = OnlineClassifier().fit(TRAIN.iloc[:, :6], TRAIN["kind"])
    save(stream, "model")
    assert facts_of(jaxcl)["error"] == pytest.approx(1 - stream.score(X, Y))
    assert str(stream.running_error()) in jaxcl(COMMAND).out
    assert "--task needs" in jaxcl(f"{COMMAND} --task day", fails=True).err


def test_an_ensemble_is_scored_by_user_beside_its_offline_model(jaxcl):
    for name, users in (("train.csv", 3), ("test.csv", 4)):
        votes, y, user = ballots(users=users)
        table = pd.DataFrame(votes, columns=list("abcde")).assign(kind=y, who=user)
        table.to_csv(name, index=False)
    jaxcl("adapt users train.csv --label kind --user who")
    facts = facts_of(jaxcl, "evaluate users test.csv --label kind --user who")
    text, users = table.astype(str), load("users")
    wrong = users.predict(text.iloc[:, :5], text["who"]) != text["kind"]
    errors = {each["user"]: each["error"] for each in facts["users"]}
    assert errors == pytest.approx(wrong.groupby(text["who"]).mean().to_dict())
    assert column(facts["users"], "known") == [True, True, True, False]
    assert facts["offline_error"] == pytest.approx(1 - users.score(text.iloc[:, :5], text["kind"]))
    assert "offline error" in jaxcl("evaluate users test.csv --label kind --user who").out
    without_user, learned = jaxcl("evaluate users train.csv --label kind").err.splitlines()
    assert ("without --user" in without_user, "has learned" in learned) == (True, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{COMMAND} --html model", "would be lost"),
        (f"{COMMAND} --html test.csv", "would be lost"),
        (f"{COMMAND} --html page.html --json", "cannot be used together"),
        (f"{COMMAND} --user day", "--user needs a PersonalizedEnsemble"),
        (f"{COMMAND} --task-name 9", "unknown task 9"),
        ("evaluate model test.csv --label colour", "no column 'colour'"),
        ("evaluate model empty.csv --label kind", "error: empty.csv has no rows"),
        ("evaluate blank test.csv --label kind", "has learned nothing"),
    ],
)
def test_mistakes_get_one_plain_message(jaxcl, command, message):
    TEST[:0].to_csv("empty.csv", index=False)
    save(PersonalizedEnsemble(), "blank")
    assert message in jaxcl(command, fails=True).err
