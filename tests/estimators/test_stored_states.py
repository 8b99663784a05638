"""A file of an ensemble or a stream is refused if its fields contradict each other.

`save` applies the same checks as `load`, so each test spoils a state and tries to save it.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone

import jaxcl
from jaxcl import OnlineClassifier, PersonalizedEnsemble
from jaxcl.estimators.learned import BatchLog, Learned
from tests.estimators.samples import EXPERTS, ballots


def spoiled(value, path, edit):
    """Return a copy of nested containers, dicts and tuples, with the value at a path edited."""
    if not path:
        return edit(value)
    key, _, rest = path.partition(".")
    if isinstance(value, dict):
        return value | {key: spoiled(value[key], rest, edit)}
    if isinstance(value, tuple):
        return (spoiled(value[0], rest, edit), *value[1:])
    return replace(value, **{key: spoiled(getattr(value, key), rest, edit)})


def save(model, state, path):
    jaxcl.save(clone(model)._commit(state, BatchLog()), path)


@functools.cache
def ensemble():
    votes, y, user = ballots(30)
    return PersonalizedEnsemble().partial_fit(votes, y, user=user)


@functools.cache
def stream():
    X = np.random.default_rng(0).normal(size=(60, 2))
    return OnlineClassifier().fit(X, X[:, 0] > 0)


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("users", lambda x: [x[0]] * len(x)),
        ("users", lambda x: ["ann", *x[1:]]),
        ("classes", lambda x: x[::-1]),
        ("declared", lambda x: x | {7}),
        ("tallies", lambda x: x * 0),
        ("tallies", lambda x: x + np.array([0, 99, 0])),
        ("met", lambda x: x[1:]),
        ("options.window", lambda x: x + 1),
        ("options.method", lambda x: "guess"),
        ("columns.count", lambda x: x + 1),
        ("settings.memory", lambda x: 2.0),
        ("added", lambda x: (99,)),
        ("added", lambda x: tuple(range(EXPERTS))),
        ("tables.0.record.weights", lambda x: x * np.nan),
        ("tables.0.owners", lambda x: x * 0),
        ("tables.0.owners", lambda x: x + 9),
        ("tables.0.contrasts", lambda x: x + 1),
        ("tables.0.record.window", lambda x: x * 2),
        ("tables.0.record.window", lambda x: x[1:]),
        ("tables.0.record.basis", lambda x: x + 2),
        ("tables.0.record.weights", lambda x: x - 1),
        ("tables.0.record.entered", lambda x: -x),
        ("tables.0.record.seen", lambda x: x + 0.5),
        ("tables.0.record.pull", lambda x: x[1:]),
        ("tables.0.record.losses", lambda x: x + np.inf),
    ],
)
def test_an_unsound_ensemble_is_refused(path, edit, tmp_path):
    state = ensemble().state_.stored()
    save(ensemble(), state, tmp_path / "model")
    with pytest.raises(ValueError, match="was not written"):
        save(ensemble(), spoiled(state, path, edit), tmp_path / "model")


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("numbers", lambda x: dict.fromkeys(x, 0)),
        ("numbers", lambda x: dict(enumerate(range(5)))),
        ("settings.memory", lambda x: 2.0),
        ("places", lambda x: x * 0),
        ("origin", lambda x: x * np.nan),
        ("opening", lambda x: np.zeros((3, 2))),
        ("encoding.blank", lambda x: frozenset({1})),
        ("encoding.blank", lambda x: frozenset({9})),
        ("columns.count", lambda x: x + 1),
        ("stream.log.rows", lambda x: x + 1),
        ("stream.log.mistakes", lambda x: 99),
        ("stream.log.totals", lambda x: (-1, *x[1:])),
        ("stream.log.recent", lambda x: b"\2" * len(x)),
        ("stream.log.drifts", lambda x: (60,)),
        ("stream.state.mixture.weights", lambda x: x * np.nan),
        ("stream.state.mixture.weights", lambda x: x.astype(float)),
        ("stream.state.members.tiles.weights", lambda x: x[1:]),
        ("stream.state.design.settings.memory", lambda x: np.asarray(x + 1)),
    ],
)
def test_an_unsound_stream_is_refused(path, edit, tmp_path):
    state = replace(stream().state_, stream=stream().state_.stream.stored())
    save(stream(), state, tmp_path / "model")
    with pytest.raises(ValueError, match="was not written"):
        save(stream(), spoiled(state, path, edit), tmp_path / "model")


def test_a_batch_of_an_unknown_user_is_refused():
    learned = Learned(ensemble().state_, BatchLog({"monday": (99,)}))
    with pytest.raises(ValueError, match="unknown user"):
        PersonalizedEnsemble.from_snapshot({}, learned)
