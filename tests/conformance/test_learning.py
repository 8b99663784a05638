"""However rows reach a model, it is the same model: in any batches, by merging, or via a file."""

import copy
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

import jaxcl
from tests.answers import assert_same_answers, contents_of, plain, refused, reloaded
from tests.conformance.configurations import CONFIGURATIONS, EVERY_ROW, ROWS, for_each_configuration

pytestmark = pytest.mark.filterwarnings("ignore:.*(lies far outside|never learned are taken)")

# Single rows, an empty batch, and batches both small and large.
BATCHES = np.split(EVERY_ROW, [1, 2, 2, 30, 130, 131])
FIRST_HALF, SECOND_HALF = np.split(EVERY_ROW, 2)


def assert_remembers(case, model, batch_id):
    """Check that the model skips a batch with this id, and says so."""
    before = contents_of(model)
    with pytest.warns(UserWarning, match="learned before"):
        assert case.teach(model, batch_id=batch_id) is model
    assert_equal(contents_of(model), before)


def assert_learns(case, model, batch_id, **arguments):
    """Check that the model does not skip a batch with this id."""
    before = case.rows_learned(model)
    case.teach(model, EVERY_ROW[1:4], batch_id=batch_id, **arguments)
    assert case.rows_learned(model) == before + 3


def assert_is_unfitted(case, model):
    """A model that is given a shipped model's answers repeats them until it has learned."""
    with pytest.raises(NotFittedError):
        model.summary() if case.given else model.predict(case.X)


def plain_options(model):
    """The options, with any arrays in them as lists, so that they can be compared."""
    return plain(jax.tree.flatten(model.get_params()))


def test_every_public_estimator_has_a_configuration():
    public = [getattr(jaxcl, name) for name in jaxcl.__all__]
    estimators = {each for each in public if hasattr(each, "partial_fit")}
    assert estimators == {each for each in CONFIGURATIONS if CONFIGURATIONS[each]}
    assert all(issubclass(each, BaseEstimator) for each in estimators)


@for_each_configuration(having="predict_proba")
def test_the_label_is_the_most_probable_class(case):
    probabilities = np.array(case.expected["predict_proba"])
    assert probabilities.min() >= 0
    assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    classes = case.expected["classes_"]
    assert classes == sorted(set(case.y.tolist()))
    assert_array_equal(case.expected["predict"], np.array(classes)[probabilities.argmax(1)])


def another_order(case):
    """The rows in an order that must give the same model."""
    if not case.order_matters:
        # Shuffled, but with owner 0 first, so that tasks and categories also come in mid-stream.
        shuffled = np.random.default_rng(0).permutation(ROWS)
        return shuffled[np.argsort(case.owners[shuffled] > 0, stable=True)]
    if case.role:
        return np.argsort(-case.owners, stable=True)  # Each owner's own rows keep their order.
    return EVERY_ROW


@for_each_configuration()
def test_order_batching_and_saving_after_each_batch_change_nothing(case):
    order = another_order(case)
    model, saved = case.new_model(), reloaded(case.new_model())
    for number, batch in enumerate(BATCHES):
        case.teach(model, order[batch], batch_id=number)
        saved = reloaded(case.teach(saved, order[batch], batch_id=number))
    assert_remembers(case, saved, batch_id=1)
    assert plain_options(saved) == plain_options(model)

    found = case.ask(model)
    if not case.batching_matters:
        assert_same_answers(found, case.expected, case.tolerance)
    assert_same_answers(case.ask(saved), found, tolerance=0)
    # A file that is written after a prediction also holds what the prediction worked out.
    assert_same_answers(case.ask(reloaded(saved)), found, tolerance=0)


@for_each_configuration(having="merge")
def test_merged_models_are_the_model_of_all_their_rows(case):
    if case.batching_matters:
        pytest.skip("these options do not promise it")
    # Where order matters, an owner's rows must stay together. Otherwise the models split owner 0's
    # rows, with one class each and one in common.
    if case.order_matters:
        is_ours = case.owners == 1
    else:
        our_share = (case.y == 0) | ((case.y == 1) & (EVERY_ROW % 3 == 0))
        is_ours = np.where(case.owners == 0, our_share, case.owners == 2)
    early, late = EVERY_ROW[:-20], EVERY_ROW[-20:]
    ours = case.taught(early[is_ours[early]], batch_id="ours")
    theirs = case.taught(early[~is_ours[early]], batch_id="theirs")
    before = contents_of(theirs)

    merged = clone(case.start).merge(ours).merge(theirs)
    assert_remembers(case, merged, batch_id="ours")
    assert_remembers(case, merged, batch_id="theirs")
    with refused(merged, "count twice|both models have"):
        merged.merge(theirs)
    with refused(merged, "only another", TypeError):
        merged.merge("a model")
    assert_same_answers(case.ask(case.teach(merged, late)), case.expected, case.tolerance)
    assert_equal(contents_of(theirs), before)


@for_each_configuration(having="forget")
def test_forgetting_gives_the_model_that_never_saw_those_rows(case):
    model = case.taught()
    if not case.can_forget:
        with refused(model, "can be forgotten"):
            model.forget(1)
        return
    with refused(model, f"unknown {case.role} 8"):
        model.forget(0, 8)
    never_saw = case.taught(EVERY_ROW[case.owners != 1])
    assert_same_answers(case.ask(model.forget(1)), case.ask(never_saw), case.tolerance)


@for_each_configuration(having="forget")
def test_nothing_is_left_of_what_is_forgotten(case):
    if not case.can_forget:
        pytest.skip("these options do not promise it")
    model = case.taught(FIRST_HALF, **{case.role: "kept"})
    before = contents_of(model)
    y = case.y[SECOND_HALF] + 1 if case.takes_new_classes else case.y[SECOND_HALF]
    case.teach(model, SECOND_HALF, y=y, batch_id="private", **{case.role: "private"})
    assert b"private" in pickle.dumps(model)
    after = contents_of(model.forget("private"))
    if case.forgets_to_the_last_bit:
        assert_equal(after, before)
    assert b"private" not in pickle.dumps(model) + b"".join(x.tobytes() for x in after.values())
    assert_learns(case, model, "private", **{case.role: "private"})


@for_each_configuration(having="forget", only_the_first=True)
def test_a_batch_is_known_while_any_of_its_owners_is(case):
    model = case.taught(batch_id="both").forget(1)
    assert_remembers(case, model, "both")
    model.forget(*set(case.owners.tolist()) - {1})
    assert_is_unfitted(case, model)


@for_each_configuration()
def test_only_a_batch_that_was_learned_is_skipped(case):
    model = case.taught(batch_id="monday")
    assert_remembers(case, model, "monday")
    case.teach(model, EVERY_ROW[:0], batch_id="empty")
    with refused(model, "one value for each"):
        case.teach(model, y=case.y[:5], batch_id="refused")
    for batch_id in ("tuesday", "empty", "refused", None, None):
        assert_learns(case, model, batch_id)


@for_each_configuration()
@pytest.mark.parametrize(
    "copied",
    [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_goes_on_like_its_original_and_apart_from_it(case, copied):
    model = case.taught(FIRST_HALF, batch_id="first")
    before = contents_of(model)
    other = case.teach(copied(model), SECOND_HALF, batch_id="second")
    assert_equal(contents_of(model), before)
    case.teach(model, SECOND_HALF, batch_id="second")
    assert_equal(contents_of(other), contents_of(model))


@for_each_configuration(only_the_first=True)
def test_a_clone_has_the_options_and_nothing_learned(case):
    model = case.taught().set_params(**case.fixed_options)
    blank = clone(model)
    assert blank.get_params() == model.get_params()
    assert not hasattr(blank, "n_features_in_")
    assert_is_unfitted(case, blank)


@for_each_configuration()
def test_fit_starts_afresh(case):
    rows = case.inputs(SECOND_HALF), case.y[SECOND_HALF]
    used = case.taught(FIRST_HALF, batch_id="first")
    assert_equal(contents_of(used.fit(*rows)), contents_of(clone(used).fit(*rows)))


@for_each_configuration()
def test_the_callers_arrays_are_neither_changed_nor_kept(case):
    X, y = case.X.copy(), case.y.copy()
    model = case.taught(X=X, y=y)
    assert pickle.dumps((X, y)) == pickle.dumps((case.X.copy(), case.y.copy()))
    before = contents_of(model)
    X[:], y[:] = np.asarray(case.X)[::-1], y[0]
    assert_equal(contents_of(model), before)


@for_each_configuration(only_the_first=True)
def test_some_options_may_change_after_learning_and_the_others_are_refused(case):
    for name, value in case.fixed_options.items():
        model = case.taught().set_params(**{name: value})
        with refused(model, "only fit can change"):
            case.teach(model)
        model.set_params(**{name: case.start.get_params()[name]})
        assert_same_answers(case.ask(model), case.expected, tolerance=0)

    for name, value in case.free_options.items():
        model = case.taught()
        case.ask(model)  # What this works out must not outlive the option.
        begun_so = case.teach(case.new_model().set_params(**{name: value}))
        assert_same_answers(case.ask(model.set_params(**{name: value})), case.ask(begun_so))


@for_each_configuration(only_the_first=True)
def test_a_nonsensical_option_is_refused_by_name(case):
    # These two are read only with text, or with votes that are probabilities.
    for name in sorted(case.start.get_params().keys() - {"text_model", "vote_classes"}):
        model = case.new_model().set_params(**{name: 1j})
        with refused(model, name):
            case.teach(model)
