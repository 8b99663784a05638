"""Rare cases of updates: forked workers, a machine with no CPU device, and the store of users.

`tests/conformance` has the promises that every estimator keeps.
"""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxcl import ContinualClassifier, PersonalizedEnsemble
from jaxcl.ensemble import lanes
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


def test_an_ensemble_learns_where_jax_has_no_cpu(monkeypatch):
    expected, devices = PersonalizedEnsemble().partial_fit(VOTES, LABELS), jax.local_devices()

    def only_an_accelerator(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices

    monkeypatch.setattr(jax, "local_devices", only_an_accelerator)
    monkeypatch.setattr(lanes, "_compiled", lanes._compiled.__wrapped__)
    lanes._program.cache_clear()
    found = PersonalizedEnsemble().partial_fit(VOTES, LABELS)
    np.testing.assert_array_equal(found.weights(), expected.weights())
