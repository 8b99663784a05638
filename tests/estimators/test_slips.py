"""What is probably a mistake gets a warning or a refusal that names the way out."""

import warnings
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, cross_val_score

from jaxcl import ContinualClassifier, PersonalizedEnsemble, ensemble
from tests.estimators.samples import EXPERTS, ballots, blobs

(X, Y, TASK), (VOTES, LABELS, _) = blobs(shift=2), ballots()


@pytest.mark.parametrize(
    "options",
    [
        {"priors": "counts"},
        {"span": "all"},
        {"contrasts": "one-vs-all"},
        {"correction": "none"},
        {"rule": "oscl", "placement": "zero"},
        {"rule": "spca", "optimizer": "adam"},
        {"rule": "ridge", "shrinkage": 0.5},
    ],
)
def test_an_option_that_the_rule_does_not_read(options):
    with pytest.warns(UserWarning, match=f"{list(options)[-1]}=.* has no effect") as caught:
        ContinualClassifier(**options).fit(X, Y)
    assert caught[0].filename == __file__


def test_defaults_get_no_warning():
    model = ContinualClassifier()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.fit(X, Y, TASK).partial_fit(X[:1], [7], task=5).predict(X[:2], [0, 5])


def test_weights_in_the_place_of_tasks():
    for weights in (np.linspace(1, 2, len(Y)), np.where(Y == 0, 5.0, 1.0)):
        with pytest.warns(UserWarning, match="sample_weight="):
            ContinualClassifier().fit(X, Y, weights)


def test_a_newcomers_first_row():
    model = (
        ContinualClassifier(unknown_task="shared").fit(X, Y, TASK).partial_fit(X[:1], Y[:1], task=9)
    )
    with pytest.warns(UserWarning, match='task_classes="all"'):
        model.predict(X, 9)
    assert len(set(model.set_params(task_classes="all").predict(X, 9))) == 3


def test_routing_gives_tasks_to_the_score_and_groups_to_the_splitter():
    groups, model = np.arange(len(Y)) // 20, ContinualClassifier()
    splits = list(GroupKFold(2).split(X, Y, groups))
    expected = [
        model.fit(X[a], Y[a], TASK[a], groups=groups[a]).score(X[b], Y[b], TASK[b])
        for a, b in splits
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        found = cross_val_score(
            model, X, Y, cv=GroupKFold(2), params={"task": TASK, "groups": groups}
        )
    assert_allclose(found, expected)


@pytest.mark.parametrize("weight", [-1, np.nan, 0, "heavy"])
def test_bad_weights_in_a_score(weight):
    users = PersonalizedEnsemble().partial_fit(VOTES, LABELS)
    for model, inputs, y in [
        (ContinualClassifier("ridge").fit(X, Y), X, Y),
        (users, VOTES, LABELS),
    ]:
        with pytest.raises(ValueError, match="sample_weight"):
            model.score(inputs, y, sample_weight=[weight] * len(y))


def test_sparse_rows_and_lists_as_labels():
    with pytest.raises(ValueError, match="Sparse"):
        ContinualClassifier().fit(scipy.sparse.csr_array(X), Y)
    with pytest.raises(ValueError, match="not lists"):
        ContinualClassifier().fit(X[:2], np.array([[1], [1, 2]], object))


@pytest.mark.parametrize("rounded", [lambda x: x.round(2), lambda x: np.asarray(x, jnp.bfloat16)])
def test_rounded_probabilities_are_votes(rounded):
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], (60, EXPERTS))
    assert rounded(shares).astype(float).sum(2).max() > 1.002
    y, model = shares[:, 0].argmax(1), PersonalizedEnsemble(vote_classes=[0, 1, 2])
    assert model.partial_fit(rounded(shares), y).weights().argmax(1).tolist() == [0, 0, 0]
    assert (
        ensemble.simulate(rounded(shares)[None], y[None], 3, settings=ensemble.Hedge(0.5)).status
        == 0
    )
    with pytest.raises(ValueError, match="sum to at most 1"):
        model.partial_fit(1.03 * shares, y)


TOO_LARGE = {
    r"each user would need 8\d\d.* 45 contrasts": lambda: PersonalizedEnsemble(
        window=10_000
    ).partial_fit(np.zeros((1, 2000), int), [0], np.arange(10)),
    "classes: 50,000 is more .* need at least": lambda: ContinualClassifier().partial_fit(
        X, Y, np.arange(50_000)
    ),
    "cells: 1,000,001 is more .* need at least": lambda: ContinualClassifier().fit(
        np.zeros((1_000_001, 1)), np.zeros(1_000_001, int), np.arange(1_000_001)
    ),
    "features: 16,385": lambda: ContinualClassifier().fit(np.eye(2, 16_385), [0, 1]),
    "experts: 2,001": lambda: PersonalizedEnsemble().fit(np.zeros((1, 2001), int), [0]),
    "window: 10,001": lambda: PersonalizedEnsemble(window=10_001).fit(VOTES, LABELS),
    "classes: 257": lambda: PersonalizedEnsemble().fit(np.arange(257)[:, None], np.arange(257)),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_one_past_a_limit_is_refused(message):
    with pytest.raises(ValueError, match=message):
        TOO_LARGE[message]()


def test_users_who_would_not_fit_the_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    with pytest.raises(MemoryError, match=r"2,400 users would need .* 1 MiB free"):
        PersonalizedEnsemble(window=10_000).partial_fit(
            np.tile(VOTES, (20, 1)), np.tile(LABELS, 20), user=np.arange(2400)
        )
