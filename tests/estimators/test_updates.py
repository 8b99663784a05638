"""Rare cases of updates: forked workers, a machine with no CPU device, and the store of users.

`tests/conformance` has the promises that every estimator keeps.
"""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcl import ContinualClassifier, PersonalizedEnsemble, save
from jaxcl.ensemble import lanes, records
from jaxcl.estimators.by_id import ById
from tests.estimators.samples import ballots, blobs

(X, Y, _), (VOTES, LABELS, _) = blobs(12), ballots(12)


def test_a_forgotten_user_leaves_no_trace_in_anothers_summary():
    votes, y, _ = ballots(60)
    votes = np.where(np.arange(60)[:, None] % 3 == 0, np.nan, votes)
    start = PersonalizedEnsemble().fit(*ballots(40, 1)[:2])
    alone = copy.copy(start).partial_fit(votes, y, user="ann")
    start.partial_fit(-1 - ballots(9)[0], [-1] * 9, user="bo").partial_fit(votes, y, user="ann")
    assert start.forget("bo").summary().equals(alone.summary())
    assert alone.summary()["offline_error"].item() > 0


def test_a_store_by_id_is_a_dict_whose_earlier_copies_stay_as_they_were():
    random, history = np.random.default_rng(0), [(ById(), {})]
    for value in range(200):
        changes = dict.fromkeys(random.integers(0, 150, 3).tolist(), value)
        history.append((history[-1][0].updated(changes), history[-1][1] | changes))
    for store, expected in history:
        assert (list(store.items()), list(store), len(store)) == (
            list(expected.items()),
            list(expected),
            len(expected),
        )
        assert [store.get(key) for key in range(150)] == list(map(expected.get, range(150)))


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_a_forked_worker_answers_or_names_spawn():
    program = """
import multiprocessing, pickle, sys, jax, jaxcl
classifier, users, X, votes = pickle.load(sys.stdin.buffer)
jax.numpy.ones(2).block_until_ready()
def work(job):
    try:
        return str(eval(job))
    except RuntimeError as error:
        return str(error)
jobs = ["len(classifier.predict(X))", "len(users.predict(votes))", "users.partial_fit(votes, votes[:, 0])",
        "classifier.set_params(rule='oscl').predict(X)", "__import__('jaxcl.ist').ist.init(2)"]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(work, jobs).get(100), sep="\\n")
"""  # noqa: E501
    models = ContinualClassifier().fit(X, Y), PersonalizedEnsemble().partial_fit(VOTES, LABELS)
    given = pickle.dumps((*models, X, VOTES))
    result = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True)
    lines = result.stdout.decode().splitlines()
    assert lines[:2] == ["12", "12"], result.stderr
    assert ["spawn" in line for line in lines[2:]] == [True] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_a_server_may_load_and_predict_before_it_forks_and_a_worker_after(tmp_path):
    program = """
import multiprocessing, sys, jax, jaxcl, numpy as np
from jaxcl._core.hosting import check_not_forked
def load_and_predict():
    jaxcl.PersonalizedEnsemble(vote_classes=[0, 1], signed=True).predict([[0, 1]])
    for path in sys.argv[2:]:
        model = jaxcl.load(path)
        fill = model.classes_[0] if isinstance(model, jaxcl.PersonalizedEnsemble) else 0
        model.predict(np.full((1, model.n_features_in_), fill))
        jaxcl.save(model, sys.argv[1])
    return "predicted"
def use_jax():
    check_not_forked()
    return int(jax.numpy.ones(2).sum())
def in_a_worker(job):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(job).get(100))
load_and_predict()
in_a_worker(use_jax)  # This is refused if the server has started JAX.
use_jax()
in_a_worker(load_and_predict)
"""
    data, new = Path(__file__).parents[1] / "data", [tmp_path / "users", tmp_path / "classifier"]
    save(PersonalizedEnsemble().partial_fit(VOTES, LABELS).add_experts("new"), new[0])
    save(ContinualClassifier().fit(X, Y), new[1])
    names = "added-expert", "gated", "signed-tree", "diagonal"
    old = [data / "estimators-973cd4c" / f"{name}.jaxcl" for name in names]
    old += [data / "ensemble-format-1.jaxcl", data / "signed-format-2.jaxcl"]
    command = [sys.executable, "-c", program, tmp_path / "copy", *new, *old]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["2", "predicted"], result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"signed": True, "settings": {"margins": 0.2, "prior_shares": 0.1, "rates": (1, 2, 3)}},
        {"margin": 0.3, "prior_share": 0.2, "gate_threshold": 2, "method": "published"},
    ],
)
def test_the_blank_lane_that_numpy_makes_is_the_learners_own(options):
    model = PersonalizedEnsemble(**options).partial_fit(VOTES[:0], [], classes=[0, 1])
    kind = model.state_.kind
    prior = np.r_[np.full(kind.experts, 1 / kind.experts), [0] * kind.signed].astype(np.float32)
    expected = jax.jit(lambda: records._rest(kind.learner, kind.learner.init(prior)))()
    assert kind.blank_record.keys() == expected.keys()
    for name, values in kind.blank_record.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-7, err_msg=name, strict=True)


def test_an_ensemble_learns_where_jax_has_no_cpu(monkeypatch):
    expected, devices = PersonalizedEnsemble().partial_fit(VOTES, LABELS), jax.local_devices()

    def only_an_accelerator(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices

    monkeypatch.setattr(jax, "local_devices", only_an_accelerator)
    monkeypatch.setattr(lanes, "_compiled", lanes._compiled.__wrapped__)
    lanes.shared_kind.cache_clear()
    found = PersonalizedEnsemble().partial_fit(VOTES, LABELS)
    np.testing.assert_array_equal(found.weights(), expected.weights())
