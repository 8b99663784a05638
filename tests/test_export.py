"""Exported files, run by onnxruntime, against the models' own `predict_proba`."""

import copy
import functools
import json
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble
from jaxcl._export.builder import Graph
from jaxcl._export.lowering import call
from jaxcl.rules.registry import FAMILIES
from jaxcl.tables import sentences
from tests.estimators.samples import EXPERTS, ballots, blobs
from tests.runtime import session_of

TOLERANCE = 1e-4
X, Y, TASK = blobs(classes=4, tasks=3, shift=1.5)
X = X * (1 + Y[:, None] / 2)  # Unlike spreads give a mixture something to find.
Y = np.where((TASK == 2) & (Y == 3), 0, Y)  # The last task lacks the last class.
ASKED = (2 * blobs(100, seed=1)[0]).astype(np.float32)

pytestmark = pytest.mark.filterwarnings("ignore:Categories that were never learned")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def check(path):
    """Export a model, compare its answers for some rows, and return the session."""

    def compare(model, rows, inputs=None, **whose):
        jaxcl.export(model, path, **whose)
        onnx.checker.check_model(path, full_check=True)
        session = session_of(path)
        inputs = inputs or {"X": np.float32(rows)}
        label, probabilities = session.run(["label", "probabilities"], inputs)
        assert_allclose(probabilities, model.predict_proba(rows, **whose), 0, TOLERANCE)
        assert_array_equal(label, model.predict(rows, **whose), strict=True)
        nothing = session.run(None, {name: own[:0] for name, own in inputs.items()})
        assert [each.shape for each in nothing] == [(0,), (0, len(model.classes_))]
        return session

    return compare


def metadata(session):
    found = session.get_modelmeta().custom_metadata_map
    return {name: json.loads(value) for name, value in found.items()}


def holds(path, numbers):
    """Whether a file has any of these numbers."""
    numbers = np.float32(numbers)
    return any(each.tobytes() in path.read_bytes() for each in numbers[numbers % 1 != 0])


@functools.cache
def fitted(rule, **options):
    return ContinualClassifier(rule, **options).fit(X, Y, TASK)


@pytest.mark.parametrize("task", [None, 0, 2])
@pytest.mark.parametrize("rule", [x for x in FAMILIES if FAMILIES[x].learns_from == "moments"])
def test_every_rule(check, rule, task):
    check(fitted(rule), ASKED, task=task)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("kernel", {"random_features": 200}),
        ("ridge", {"random_features": 20}),
        ("mixture", {"covariance": "low_rank", "rank": 3}),
        ("mixture", {"task_classes": "all", "keep_rows": 50}),
        ("transfer", {"task_classes": "all"}),
    ],
)
def test_options(check, rule, options):
    for task in (None, 2):
        check(fitted(rule, **options), ASKED, task=task)


def test_the_kernel_rule_with_waiting_rows(check, path):
    rows = np.random.default_rng(0).uniform(-1, 1, (400, 2)).astype(np.float32)
    model = ContinualClassifier("kernel", random_features=200).fit(rows, np.sin(6 * rows[:, 0]) > 0)
    check(model, rows)
    assert model.describe_rule().startswith("kernel")
    assert not holds(path, rows)


@pytest.mark.parametrize(
    ("rule", "contrasts"), [("oscl", "one-vs-one"), ("spca", "one-vs-one"), ("spca", "one-vs-all")]
)
def test_votes(check, rule, contrasts):
    rows, y, task = blobs()
    model = ContinualClassifier(rule, contrasts=contrasts).fit(rows, y, task * (y > 0))
    for task in (None, 1):
        check(model, ASKED, task=task)


def test_tasks_are_taken_as_predict_takes_them(check, path):
    model = copy.copy(fitted("discriminant"))
    for task, message in [(7, "unknown task 7"), ("0", "would mix"), ([0, 1], "not list")]:
        with pytest.raises(ValueError, match=message):
            jaxcl.export(model, path, task)
    check(model.set_params(unknown_task="shared"), ASKED, task=7)


@pytest.mark.parametrize("rule", ["discriminant", "mixture", "transfer"])
@pytest.mark.parametrize("task_classes", ["own", "all"])
def test_a_file_has_only_what_its_task_needs(path, rule, task_classes):
    model = ContinualClassifier(rule, task_classes=task_classes).fit(X, Y, TASK)
    jaxcl.export(model, path, task=2)
    before, scorer = path.read_bytes(), model.predictor().rule_for(2)[0].scorer
    if rule == "mixture":
        scorer.centres[scorer.tasks != 2] += 1
    elif rule == "transfer":
        scorer.class_means[3] += 1
        scorer.cell_means[scorer.codes // 4 != 2] += 1
    else:
        scorer.directions[3] += 1
    jaxcl.export(model, path, task=2)
    assert (path.read_bytes() == before) == (task_classes == "own")


@pytest.mark.parametrize(
    "labels", [["é", "a b", ""], [7, -1, 2**40], [True, False, True], [1.0, 2.0, 5.0], ["one"] * 3]
)
def test_labels_keep_their_kind(check, labels):
    model = ContinualClassifier("discriminant").fit(X, np.array(labels)[Y % 3])
    assert metadata(check(model, ASKED))["classes"] == model.classes_.tolist()


@pytest.mark.parametrize("rule", ["ridge", "mixture", "transfer"])
def test_classes_without_rows_and_a_task_of_one_class(check, rule):
    model = ContinualClassifier(rule).partial_fit(X, Y + 1, [0, 9], TASK)
    model.partial_fit(X[:9] + 5, [6] * 9, task=3)
    for task in (None, 0, 3):
        check(model, ASKED, task=task)


@pytest.mark.parametrize("rule", ["auto", "mixture", "transfer", "kernel", "online"])
def test_timestamps_keep_their_digits(check, rule):
    rows, asked = (each[:, :2].astype(float) * [30, 1] + [1.7e9, 0] for each in (X, ASKED))
    asked[::3, 0] = np.nan
    options = {"kernel": {"random_features": 100}}.get(rule, {})
    model = OnlineClassifier() if rule == "online" else ContinualClassifier(rule, **options)
    check(model.set_params(missing="impute").fit(rows, Y), asked, {"X": asked})


def test_every_spelling_that_was_learned_is_known_and_leaves_with_its_rows(check, path):
    words = np.array(["Ely".ljust(10), "Bath".ljust(60), "\t5 \u2126", "1.7999999523162842"])
    rows = pd.DataFrame({"a": X[:, 0], "word": words[Y]})
    inputs = {"X": np.float32(rows[["a"]]), "categories": rows[["word"]].to_numpy(object)}
    check(OnlineClassifier().fit(rows, Y), rows, inputs)
    model = ContinualClassifier("ridge").fit(rows[Y < 2], Y[Y < 2], "early")
    model.merge(ContinualClassifier("ridge").fit(rows[Y > 1].iloc[:, ::-1], Y[Y > 1], "late"))
    jaxcl.save(model, saved := path.with_name("saved"))
    check(jaxcl.load(saved), rows, inputs)
    jaxcl.save(model.forget("early"), saved)
    assert b"Bath" not in saved.read_bytes()
    odd = rows[:1].assign(word="\t\t1.8")
    for remove in (
        lambda: model.forget("odd"),
        lambda: model.rename_classes({7: 8}).forget_classes(8),
        lambda: model.unlearn(odd, [7], "odd"),
    ):
        spellings = model.state_.spellings
        assert model.partial_fit(odd, [7], task="odd").state_.spellings != spellings
        assert remove().state_.spellings == spellings


def test_years_need_no_float64(check):
    rows = np.c_[X[:, 0], 2023 + (X[:, 1] > 1)]
    check(ContinualClassifier("ridge").fit(rows, Y), rows)


def table(rows=300):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "town": random.choice(["Orléans", "Ely", "?"], rows),
            "age": np.where(random.random(rows) < 0.2, np.nan, X[:rows, 0]),
            "paid": random.choice(["yes", "no"], rows),
            "size": X[:rows, 1],
            "floor": pd.Categorical(random.choice(["1", "2", "3"], rows)),
            "blank": np.nan,
        }
    )
    signs = (
        (frame.town == "Ely") + 1 * (frame.paid == "yes") + (frame.floor == "2") + frame.age.isna()
    )
    return frame, np.where(signs + frame["size"] / 3 > 1.5, "high", "low")


def odd_rows():
    """Other spellings, gaps of every kind, and categories that were never learned."""
    frame = table(8)[0].assign(
        town=["Orle\u0301ans", " Ely", "Ely ", "ely", "", "NA", "Oslo", "Orléans"],
        paid=["Yes", "TRUE", "tRuE", " no", "False", "", "maybe", "y"],
        floor=["1", "2.0", "2.00", "3", "4", "", "2.5", "02"],
    )
    frame.loc[0, "size"], frame.loc[1, "blank"] = np.nan, 5
    numbers, words = frame[["age", "size", "blank"]], frame[["town", "paid", "floor"]]
    return frame, {"X": numbers.to_numpy(np.float32), "categories": words.to_numpy(object)}


@functools.cache
def mixed():
    return ContinualClassifier(missing="impute").fit(*table())


def test_categories_and_gaps(check):
    assert metadata(check(mixed(), *odd_rows())) == {
        "classes": ["high", "low"],
        "numeric_columns": ["age", "size", "blank"],
        "category_columns": ["town", "paid", "floor"],
        "text_columns": [],
    }
    kernel = ContinualClassifier("kernel", missing="impute", random_features=100)
    check(kernel.fit(*table()), *odd_rows())


@pytest.mark.filterwarnings("ignore:.*is a fill code")
@pytest.mark.parametrize("options", [{}, {"rule": "kernel", "random_features": 96}])
@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_fill_codes_are_gaps_and_prices_are_numbers(check, options, origin):
    rows = X * [1, 1000, 1, 1, 1, 1] + [0, 5000, origin, 0, 0, 0]
    rows[::7, 0], rows[::9, 1] = -9999, 9999
    asked = rows[:100].copy()
    asked[::3, 2], asked[::4, 3], asked[::5, 4], asked[1::5, 1] = 999, -999.9, 9.97e36, 999
    inputs = {"X": asked.astype(float if origin else np.float32)}
    check(ContinualClassifier(**options).fit(rows, Y), asked, inputs)


def test_only_categories(check):
    (frame, y), (rows, inputs), names = table(), odd_rows(), ["town", "paid", "floor"]
    model = ContinualClassifier(missing="impute").fit(frame[names], y)
    check(model, rows[names], {"categories": inputs["categories"]})


def test_text_comes_as_embeddings_in_the_tables_order(check, monkeypatch):
    class Encoder(types.SimpleNamespace):
        def __call__(self, texts):
            return np.float32([[len(text), text.count("e"), text.count("s")] for text in texts])

    embed = Encoder(digest="0" * 64, width=3, revision=None)
    monkeypatch.setattr(sentences, "encoder", lambda *_: embed)
    frame, y = table()
    frame = frame[["town", "size", "paid"]].replace("?", "")
    model = ContinualClassifier(text=["paid", "town"], missing="impute").fit(frame, y)
    rows = frame[frame.town != ""]
    given = np.hstack([rows[["size"]], embed(rows.town), embed(rows.paid)], dtype=np.float32)
    found = metadata(check(model, rows, {"X": given}))
    assert (found["text_columns"], found["text_model"]) == (["town", "paid"], model.text_model)


def test_an_online_classifier_at_every_stage(check):
    rows, names = X[:, :2] + [1000, 0], np.array(["c", "a", "d", "b"])
    asked = (ASKED[:, :2] + [1000, 0]).astype(np.float32)
    asked[0] = 1e12
    stream = OnlineClassifier().partial_fit(rows[:0], [], classes=["b", "d"])
    for start, end in [(0, 0), (0, 1), (1, 3), (3, 10), (10, 600)]:
        check(stream.partial_fit(rows[start:end], names[Y[start:end]]), asked)
    stream.learn_one({0: 1000.5, 1: 0.5}, "a")  # It waits for the next prediction.
    check(stream, asked)


@pytest.mark.filterwarnings("ignore:.*fill code")
def test_an_online_classifier_takes_fill_codes_as_gaps(check):
    rows = X.copy()
    rows[::7, 0], rows[::9, 1] = -9999, 65535
    check(OnlineClassifier().fit(X, Y), rows)


def test_an_online_column_that_never_changed(check):
    rows = np.c_[X[:, 0], np.full(len(X), 0.1)]
    asked = np.c_[ASKED[:, 0], np.resize([0.1, 0.5], len(ASKED))]
    check(OnlineClassifier().fit(rows, Y), asked)


def test_an_online_classifier_with_fixed_scales(check):
    settings = {"features": 16, "fixed_scales": True}
    check(OnlineClassifier(settings=settings).fit(X[:, :2], Y), ASKED[:, :2])


def test_an_online_classifier_that_grew(check):
    frame, y = table()
    early = (frame.floor != "2") & frame.age.notna()
    settings = {"features": 16, "bandwidths": (0.5, 2.0), "noises": (0.0, 0.01)}
    stream = OnlineClassifier(missing="impute", settings=settings).fit(frame[early], y[early])
    check(stream.partial_fit(frame, y), *odd_rows())


@functools.cache
def ensemble(**options):
    votes, y, user = ballots(90, classes=3)
    return PersonalizedEnsemble(**options).partial_fit(votes, y, [0, 1, 2], user)


@pytest.mark.parametrize("options", [{}, {"signed": True}, {"contrasts": "tree"}])
@pytest.mark.parametrize("user", [None, 1, 99])
def test_one_users_votes_and_probabilities(check, options, user):
    model, random = ensemble(**options), np.random.default_rng(0)
    votes = random.integers(-1, 4, (200, EXPERTS)).astype(float)  # -1 and 3 are no classes.
    votes[::7, 0] = np.nan
    check(model, votes, user=user)
    shares = random.dirichlet(np.ones(3), (50, EXPERTS)).round(2)
    shares[::7, 0] = np.nan
    soft = copy.copy(model).set_params(vote_classes=[0, 1, 2])
    check(soft, shares, {"X": np.float32(shares.reshape(50, -1))}, user=user)


def test_tied_classes_give_the_first_as_in_python(check):
    votes = np.random.default_rng(0).integers(10, size=(200, EXPERTS))
    model = PersonalizedEnsemble().partial_fit(votes[:0], [], classes=range(10))
    check(model, votes)
    assert model.predict(votes).tolist() == [np.bincount(row).argmax() for row in votes]


def test_an_ensemble_of_one_class(check):
    votes = np.zeros((2, EXPERTS))
    check(PersonalizedEnsemble().partial_fit(votes[:0], [], classes=[0]), votes)


def test_a_users_file_is_the_same_without_the_others(path):
    model = ensemble()
    jaxcl.export(model, path, user=1)
    together = path.read_bytes()
    assert holds(path, model.weights(1))
    jaxcl.export(copy.copy(model).forget(0, 2), path, user=1)
    assert path.read_bytes() == together


def test_it_runs_where_jax_cannot_be_imported(path):
    jaxcl.export(fitted("auto"), path)
    program = f"""
import sys
sys.modules.update(jax=None, jaxlib=None, jaxcl=None, onnx=None)
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(["probabilities"], {{"X": {ASKED.tolist()}}})[0].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program, path])
    assert_allclose(json.loads(printed), fitted("auto").predict_proba(ASKED), 0, TOLERANCE)


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (jnp.linalg.cholesky, "cholesky"),
        (jnp.sort, "sort of several values"),
        (lambda x: x.astype(int) & 1, "and of integers"),
        (lambda x: jnp.take(x, x.argmax()), "indices that may be out of range"),
        (lambda x: x.at[x.argmax(1)].add(1), "scatter to indices that repeat"),
        (lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), "cond that depends on an input"),
        (lambda x: lax.map(jnp.sin, x), "scan of several rows"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(function, what):
    graph = Graph()
    with pytest.raises(NotImplementedError, match=f"cannot export JAX's {what} to ONNX"):
        call(graph, function, graph.input("X", np.float32, (3, 3), ""))


def test_only_an_onnx_file_or_an_empty_one_is_replaced(path):
    for other in (path, path.with_name("table.csv")):
        other.write_text("a,b\n1,2\n")
        with pytest.raises(ValueError, match="is not an ONNX file, and would be lost"):
            jaxcl.export(fitted("ridge"), other)
        assert other.read_text() == "a,b\n1,2\n"
    foreign = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))
    for old in (b"", foreign.SerializeToString()):
        path.write_bytes(old)
        jaxcl.export(fitted("ridge"), path)
        assert onnx.load(path).producer_name == "jaxcl"


def test_refusals_leave_files_as_they_were(path, monkeypatch):
    model, saved = fitted("auto"), path.with_name("saved")
    jaxcl.save(model, saved)
    path.write_text("old")
    for arguments, message in [
        ((model, saved), "is a jaxcl model"),
        ((model, path, None, "ann"), "user is only for"),
        ((ensemble(), path, 0), "task is only for"),
        ((ensemble(), path, None, "1"), "would mix"),
        ((OnlineClassifier(), path), "learned nothing"),
        ((str(saved), path), "not str"),
        ((ContinualClassifier().fit(X[:2], ["a", "\ud800"]), path), "not valid Unicode"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxcl.export(*arguments)
    with pytest.raises(FileNotFoundError, match="was not written"):
        jaxcl.export(model, path.with_name("absent") / "model.onnx")
    with pytest.raises(ValueError, match="ONNX allows 2 GiB"):
        Graph().name(np.broadcast_to(np.float32(0), (2**28, 2)))
    with pytest.raises(ValueError, match="learn is only for OnlineClassifier"):
        jaxcl.export(model, path, learn=True)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[export\]'"):
        jaxcl.export(model, path)
    assert (path.read_text(), jaxcl.load(saved).tasks_) == ("old", [0, 1, 2])
