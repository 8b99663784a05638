import copy

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB

from benchmarks.common import awkward, highs
from jaxcl import PersonalizedEnsemble, ensemble, ist, load, save, votes_of
from jaxcl.evaluation import predict_then_learn
from tests.answers import refused
from tests.estimators.samples import EXPERTS, ballots, blobs

VOTES, Y, USER = ballots()
NAMED = pd.DataFrame(VOTES, columns=list("abcde"))


@pytest.mark.parametrize("contrasts", ["pairs", "tree"])
def test_each_user_finds_their_expert_among_many_classes(contrasts):
    model, (votes, y, user) = PersonalizedEnsemble(contrasts=contrasts), ballots(900, classes=4)
    model.fit(*ballots(100, 2, classes=4, users=5)[:2]).partial_fit(
        votes[:600], y[:600], user=user[:600]
    )
    assert (
        model.weights(1).shape
        == (len(model.contrasts_), EXPERTS)
        == (6 if contrasts == "pairs" else 3, EXPERTS)
    )
    assert (model.weights(1).argmax(1) == 1).all()
    assert model.weights(1).min() >= 0
    assert_allclose(model.weights(1).sum(1), 1, atol=1e-5)
    assert (
        model.score(votes[600:], y[600:], user[600:])
        > 0.9
        > 0.7
        > model.score(votes[600:], y[600:], 99)
    )
    assert sorted(model.users_) == [0, 1, 2]


def test_one_tableau_is_the_published_program_from_the_offline_start():
    model = PersonalizedEnsemble(margin=0.3, window=20).fit(VOTES[:100], Y[:100])
    agreement = np.where(Y[:, None] == VOTES, 1, -1)

    def check(user, rows):
        assert awkward.loss(rows, 0.3, model.weights(user)[0]) == pytest.approx(
            highs.optimum(rows, 0.3), abs=1e-3
        )

    check("new", agreement[80:100])
    model.partial_fit(VOTES[100:110], Y[100:110], user="ann")
    check("ann", agreement[90:110])
    model.reset_experts(0, 2)
    check("ann", agreement[90:110] * [0, 1, 0, 1, 1])


def test_the_gate_and_the_budget_are_those_of_ist():
    shares = np.random.default_rng(0).dirichlet([2, 1], (57, EXPERTS))
    options = {"window": 20, "max_pivots": 50, "method": "dual"}
    model = PersonalizedEnsemble(
        margin=0.5, gate_threshold=2, vote_classes=["yes", "no"], **options
    ).partial_fit(shares, ["yes"] * 57)
    run = ist.simulate((shares @ [1, -1])[None], margin=0.5, gate=ist.Gate(10, 2), **options)
    assert_allclose(model.weights(), run.weights, atol=1e-4)


def test_users_are_as_if_alone_however_rows_are_batched():
    votes, y, user = ballots(300, classes=3)
    votes, y = np.where(user[:, None] == 0, votes % 2, votes), np.where(user == 0, y % 2, y)
    together, alone = (
        PersonalizedEnsemble().partial_fit(votes, y, user=user),
        PersonalizedEnsemble(),
    )
    for row in np.flatnonzero(user == 0):
        alone.partial_fit(votes[[row]], y[[row]], user=0)
    assert_array_equal(together.weights(0)[:1], alone.weights(0))
    assert_allclose(together.weights(0)[1:], 1 / EXPERTS)
    assert together.forget(1, 2).classes_.tolist() == [0, 1]
    with pytest.raises(NotFittedError):
        together.forget(0).predict(votes)


def test_missing_votes_abstain_and_hard_votes_equal_certain_probabilities():
    absent = np.random.default_rng(0).random(VOTES.shape) < 0.3
    hard = PersonalizedEnsemble().partial_fit(np.where(absent, np.nan, VOTES), Y, [0, 1])
    soft = PersonalizedEnsemble(vote_classes=[1, 0]).partial_fit(
        np.where(absent[..., None], np.nan, np.eye(2)[1 - VOTES]), Y
    )
    assert_array_equal(hard.weights(), soft.weights())
    assert hard.classes_.dtype.kind == "i"
    assert_array_equal(hard.predict_proba([[None] * EXPERTS]), 0.5)


def test_experts_are_matched_by_name():
    model = PersonalizedEnsemble().partial_fit(NAMED, Y, user=USER)
    assert_array_equal(
        model.predict_proba(NAMED.iloc[:, ::-1], USER), model.predict_proba(NAMED, USER)
    )
    assert model.weights(0)[0, 0] > 0.5 > model.reset_experts("a").weights(0)[0, 0]


def test_the_summary_is_predict_then_learn_and_late_labels_cost_more():
    model = PersonalizedEnsemble().fit(VOTES[:9], Y[:9])
    prompt, late = (predict_then_learn(model, VOTES, Y, USER, delay=delay) for delay in (0, 1000))
    assert model.users_ == []
    summary = model.partial_fit(VOTES, Y, user=USER).summary().sort_index()
    assert_allclose(summary["error"], prompt.per_user)
    assert_allclose(summary["offline_error"], late.per_user)
    assert prompt.error < late.error


def test_new_users_and_batch_sizes_compile_nothing(compilations):
    model = PersonalizedEnsemble().partial_fit(VOTES, Y, user=USER)
    compilations.clear()
    for size in range(1, 40):
        model.partial_fit(VOTES[:size], Y[:size], user=size + np.arange(size)).predict(
            VOTES[:size], size
        )
    assert not compilations


def test_votes_of_scikit_learn_classifiers():
    X, y, _ = blobs()
    experts = {"bayes": GaussianNB().fit(X[y > 0], y[y > 0]), "ridge": RidgeClassifier().fit(X, y)}
    labels, shares = votes_of(experts, X), votes_of(experts, X, vote_classes=[2, 1, 0])
    assert list(labels) == ["bayes", "ridge"]
    assert_array_equal(2 - shares.argmax(2), labels)
    assert_allclose(shares[:, 0, :2], experts["bayes"].predict_proba(X)[:, ::-1], atol=1e-6)


@pytest.mark.usefixtures("no_rank_promotion")
def test_signed_weights_use_a_liar_and_a_bias_and_are_those_of_simulate(tmp_path):
    shares = np.random.default_rng(0).dirichlet([1, 1], (120, EXPERTS))
    shares[:, 0] = 0.2 + 0.6 * shares[:, 0] * 0.5 + 0.3 * np.eye(2)[1 - Y]
    model = PersonalizedEnsemble(signed=True, vote_classes=[0, 1])
    run = ensemble.simulate(shares[None], Y[None], 2, signed=True)
    run = jax.device_get(run)
    assert_allclose(model.predict_proba(shares[:1]), softmax(run.logits[0, :1], 1), atol=1e-6)
    save(model.partial_fit(shares[:50], Y[:50]), tmp_path / "model")
    resumed = load(tmp_path / "model").partial_fit(shares[50:], Y[50:])
    assert_array_equal(resumed.weights(), model.partial_fit(shares[50:], Y[50:]).weights())
    assert_allclose(model.weights(), run.weights[0], atol=2e-3)
    assert_allclose(model.bias(), run.bias[0], atol=2e-3)
    assert model.weights()[0, 0] < -0.5

    silent = np.full((30, EXPERTS, 2), np.nan)
    assert model.partial_fit(silent, [1] * 30, user="bo").predict(silent[:1], "bo") == [1]
    # Its one useful expert is always wrong, which the offline model must know.
    hard = np.eye(2)[np.c_[1 - Y, shares.argmax(2)[:, 1:]]]
    unsigned = PersonalizedEnsemble(vote_classes=[0, 1]).fit(hard, Y)
    assert model.fit(hard, Y).score(hard, Y) > 0.85 > 0.6 > unsigned.score(hard, Y)


def test_corrections_of_one_signed_expert_leave_the_other_rows_alone():
    sure = (0.05 + 0.85 * np.eye(3))[:, None]  # Row i has one expert, who is 90% sure of class i.
    model = PersonalizedEnsemble(signed=True, vote_classes=[0, 1, 2])
    assert model.partial_fit(sure[[1]], [0]).predict(sure[[0, 2]]).tolist() == [0, 2]
    assert model.partial_fit(sure[[1] * 9], [0] * 9).predict(sure).tolist() == [0, 0, 2]

    unsure = [[[0.6, 0.4]]]  # Rehearsal must not turn a label against its own class.
    agreed = PersonalizedEnsemble(signed=True, vote_classes=[0, 1]).partial_fit(unsure, [0])
    assert agreed.bias()[0] >= 0
    assert agreed.predict(unsure).tolist() == [0]

    # The expert takes half of class 1 for class 0, but less surely. The labels come in runs.
    random, y = np.random.default_rng(0), np.arange(120) // 40
    votes = np.array([random.dirichlet(a) for a in np.array([[9, 1, 1], [5, 5, 1], [1, 2, 6]])[y]])
    model.partial_fit(votes[::2, None], y[::2], user="runs")
    assert model.score(votes[1::2, None], y[1::2], "runs") > np.mean(votes.argmax(1) == y)


def test_one_unsigned_expert_says_that_it_cannot_learn():
    with pytest.warns(UserWarning, match="cannot change any prediction.*PersonalizedClassifier"):
        PersonalizedEnsemble().partial_fit([["a"]], ["a"])


@pytest.mark.parametrize(
    "settings",
    [
        {"trust": 2, "rates": [0.2, 0.1]},
        ensemble.Settings(trust=np.float32(2), rates=np.array([0.2, 0.1])),
    ],
)
def test_settings_are_used_and_saved(settings, tmp_path):
    model = PersonalizedEnsemble(settings=settings).partial_fit(VOTES[:60], Y[:60])
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert type(loaded.settings) is type(settings)
    # Without the option a model keeps the numbers that it recorded.
    for each in (model, loaded, load(tmp_path / "model").set_params(settings=None)):
        each.partial_fit(VOTES[60:], Y[60:])
        assert_array_equal(each.weights(), model.weights())
    assert (
        abs(model.weights() - PersonalizedEnsemble().partial_fit(VOTES, Y).weights()).max() > 0.01
    )


def test_known_classes_are_enough_to_predict():
    votes = [["b", "a", "b", None, "c"]]
    told = PersonalizedEnsemble().partial_fit(np.empty((0, EXPERTS)), [], classes=["c", "b", "a"])
    optioned = PersonalizedEnsemble(vote_classes=["c", "b", "a"])
    assert told.predict(votes, "ann") == optioned.predict(votes, "ann") == ["b"]
    assert_array_equal(told.predict_proba(votes), optioned.predict_proba(votes))
    assert told.users_ == []
    assert not hasattr(optioned, "classes_")


def test_a_new_expert_changes_nothing_until_it_earns_its_weight():
    votes, y, user = ballots(600, users=5)
    named = pd.DataFrame(votes, columns=list("abcde"))
    model = PersonalizedEnsemble().fit(named.iloc[:50, :4], y[:50])
    before = model.partial_fit(named.iloc[:200, :4], y[:200], user=user[:200]).predict_proba(
        named.iloc[:, :4], user
    )
    model.add_experts("e")
    assert_allclose(model.predict_proba(named.iloc[:, ::-1], user), before, atol=1e-6)
    model.partial_fit(named[200:], y[200:], user=user[200:])
    assert [model.weights(each).argmax() for each in range(5)] == [0, 1, 2, 3, 4]
    assert_allclose(model.weights(4).sum(), 1, atol=1e-5)
    assert not model.summary()["status"].any()


def test_a_new_expert_that_is_wrong_gets_no_share_of_an_equal_prior(tmp_path):
    model = PersonalizedEnsemble().partial_fit(VOTES[-20:, :4], Y[-20:]).add_experts(4)
    save(model, tmp_path / "model")
    model = load(tmp_path / "model").partial_fit(np.c_[VOTES[:9, :4], 1 - Y[:9]], Y[:9])
    assert model.weights()[0, 4] < 1e-6
    assert_allclose(model.weights("new"), [[0.25] * 4 + [0]])


def test_a_merged_model_may_have_its_experts_in_another_order():
    ours = PersonalizedEnsemble().fit(NAMED[:30], Y[:30]).partial_fit(NAMED, Y, user=1)
    theirs = PersonalizedEnsemble().fit(NAMED.iloc[:30, ::-1], Y[:30]).partial_fit(NAMED, Y, user=9)
    expected = theirs.predict_proba(NAMED, 9)
    assert_allclose(ours.merge(theirs).predict_proba(NAMED, 9), expected, atol=1e-6)


REFUSALS = {
    "both models have user": lambda m: m.merge(m),
    "different offline weights": lambda m: m.merge(clone(m).fit(NAMED, Y)),
    "different options": lambda m: m.merge(
        clone(m).set_params(settings={"trust": 1}).fit(NAMED, Y)
    ),
    "began with different experts": lambda m: m.merge(
        clone(m).partial_fit(NAMED.iloc[:1, :4], Y[:1], user=9).add_experts("e")
    ),
    "the users would mix": lambda m: m.merge(clone(m).partial_fit(NAMED, Y, user="1")),
    "more than one expert 'a'": lambda m: m.add_experts("f", "a"),
    "by its name": lambda m: m.add_experts(5),
    "setting memory must": lambda m: clone(m).set_params(settings={"memory": 2}).fit(VOTES, Y),
    "unknown setting": lambda m: clone(m).set_params(settings={"rate": 2}).fit(VOTES, Y),
    "need margin='auto'": lambda m: clone(m).set_params(margin=0.3, signed=True).fit(VOTES, Y),
    "signed was False while learning": lambda m: (
        copy.copy(m).set_params(signed=True).partial_fit(VOTES, Y)
    ),
    "has 2 experts": lambda m: m.partial_fit(VOTES[:, :2], Y),
    "must have shape": lambda m: m.partial_fit(Y, Y),
    "0.5 in row 0, column 'a'": lambda m: m.partial_fit(VOTES * 0 + 0.5, Y),
    "need vote_classes": lambda m: m.partial_fit(np.eye(2)[VOTES], Y),
    "sum to at most 1": lambda m: m.partial_fit(2 * np.eye(2)[VOTES], Y, vote_classes=[0, 1]),
    "y is missing": lambda m: m.partial_fit(VOTES[:2], [0, np.nan]),
    "votes would mix": lambda m: m.partial_fit(VOTES.astype(str), Y),
    "user would mix": lambda m: m.partial_fit(VOTES, Y, user="1"),
    "unknown user 7": lambda m: m.forget(0, 7),
    "unknown expert 'z'": lambda m: m.reset_experts("z"),
    "more than the limit": lambda m: m.partial_fit(np.tile(VOTES, (3, 1)), np.arange(360)),
    "margin must": lambda m: clone(m).set_params(margin=2).fit(VOTES, Y),
    "window must": lambda m: clone(m).set_params(window=0).fit(VOTES, Y),
    "tree cannot grow": lambda m: (
        clone(m).set_params(contrasts="tree").fit(VOTES, Y).partial_fit(VOTES, Y + 1)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_names_its_cause_and_changes_nothing(message):
    model = PersonalizedEnsemble().partial_fit(NAMED, Y, user=USER)
    with refused(model, message):
        REFUSALS[message](model)


def test_one_row_of_many_experts():
    """XLA gives a large sum to a library, which the kernel for one row cannot call."""
    votes = np.random.default_rng(0).integers(0, 2, (1, 187))
    model = PersonalizedEnsemble(window=60).partial_fit(votes, [1], classes=[0, 1], user="ann")
    weights, right = np.ravel(model.weights("ann")), votes[0] == 1
    assert weights[right].min() > weights[~right].max()
