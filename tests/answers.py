"""Ways to compare models from outside: by their answers, and by the files that they save.

`answers` gives plain data, which can also be kept as JSON, as the records of past releases are.
"""

import contextlib
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import jaxcl

ATTRIBUTES = (
    "classes_",
    "n_features_in_",
    "feature_names_in_",
    "tasks_",
    "counts_",
    "covariance_form_",
    "drifts_",
    "contrasts_",
)
# What rounding in float32 may do to a probability, a weight or an error rate. Larger numbers, such
# as distances, may also move by this share of their size.
ROUNDING = 2e-3


def plain(value):
    """Convert arrays and tuples to lists, at any depth."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        items = value.tolist()
        return plain(items) if isinstance(items, list) else items
    return value


def answers(model, X, owner=None, **given):
    """Ask a model about itself, and about the rows `X` of the tasks or users `owner`.

    `given` holds any other arguments that its `predict` needs.
    """
    found = {name: getattr(model, name) for name in ATTRIBUTES if hasattr(model, name)}
    if hasattr(model, "series_"):
        return plain(found | _answers_about_the_series(model, X))
    found["predict"] = model.predict(X, **given)
    found["predict_proba"] = model.predict_proba(X, **given)
    if owner is not None:
        found["predict, with ids"] = model.predict(X, *given.values(), owner)
        found["predict_proba, with ids"] = model.predict_proba(X, *given.values(), owner)
    if hasattr(model, "forecast"):
        found |= _answers_about_the_rule(model, X, owner)
    if hasattr(model, "running_error"):
        found |= _answers_about_the_stream(model)
    if hasattr(model, "users_"):
        found |= _answers_about_the_users(model)
    return plain(found)


def _answers_about_the_rule(model, X, task):
    found = {"rule": model.describe_rule().split()[0].strip(",:"), "novelty": model.novelty(X)}
    for known_task in [False] if task is None else [False, True]:
        forecast = model.forecast(known_task=known_task)
        name = "forecast, with ids" if known_task else "forecast"
        found[name] = [forecast.error, forecast.low, forecast.high]
        found[f"{name}: rows"] = [forecast.rows, forecast.measured]
    if model.keep_rows:
        found["predict_set"] = model.predict_set(X, 0.9, task)
    return found


def _answers_about_the_stream(model):
    running = model.running_error()
    return {
        "running_error": [running.error, running.low, running.high],
        "running_error: rows": running.rows,
        "history": model.history().to_numpy(float),
    }


def _answers_about_the_users(model):
    users = sorted(model.users_)  # They are listed in order of arrival, which merging changes.
    summary = model.summary().loc[users]
    found = {"users_": users} | {f"summary: {name}": summary[name].to_numpy() for name in summary}
    if hasattr(model, "bias"):
        found["weights"] = [model.weights(user) for user in [None, *users]]
        found["bias"] = [model.bias(user) for user in [None, *users]]
    return found


def _answers_about_the_series(model, X):
    series = sorted(model.series_)
    predicted = [model.predict(X, each) for each in series]
    summary = model.summary().loc[series].to_numpy(float)
    return {"series_": series, "predict": predicted, "summary": summary}


def assert_same_answers(found, expected, tolerance=ROUNDING):
    """Check each expected answer, and name all that differ. Only floats get the `tolerance`."""
    differences = {}
    for question, answer in expected.items():
        try:
            _assert_same(plain(found[question]), plain(answer), tolerance)
        except AssertionError as difference:
            differences[question] = difference
    report = "\n".join(f"--- {question}: {why}" for question, why in differences.items())
    assert not differences, f"These answers differ: {list(differences)}\n{report}"


def _assert_same(found, expected, tolerance):
    if _holds_floats(expected):
        assert np.shape(found) == np.shape(expected), "the shapes differ"
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False)
    else:
        assert found == expected, f"{found} is not {expected}"


def _holds_floats(value):
    if isinstance(value, list):
        return any(map(_holds_floats, value))
    return isinstance(value, float)


@contextlib.contextmanager
def saved(model):
    """Save a model for the length of a `with` block, and give the file's path."""
    with tempfile.TemporaryDirectory() as folder:
        jaxcl.save(model, Path(folder) / "model.jaxcl")
        yield Path(folder) / "model.jaxcl"


def reloaded(model):
    """The model that comes back from this one's file."""
    with saved(model) as path:
        return jaxcl.load(path)


def contents_of(model):
    """The tensors in a model's file, by name. They hold its options and all that it has learned."""
    with saved(model) as path:
        return safetensors.numpy.load(path.read_bytes())


@contextlib.contextmanager
def refused(model, cause, error=ValueError):
    """Check that a block raises an error that matches `cause`, and leaves the model as it was."""
    before = pickle.dumps(model)
    with pytest.raises(error, match=cause):
        yield
    assert pickle.dumps(model) == before, "the refused call changed the model"
