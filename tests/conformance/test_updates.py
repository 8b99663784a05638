"""An update is one step: a refusal, Ctrl-C or another thread finds the old model or the new one."""

import copy
import functools
import itertools
import linecache
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.answers import contents_of, refused
from tests.conformance.configurations import EVERY_ROW, for_each_configuration

pytestmark = pytest.mark.filterwarnings("ignore:.*lies far outside")


def with_last(values, last):
    """Spoil only the last row, so that a model that learns as it reads has begun to."""
    return [*values.tolist()[:-1], last]


def with_infinity(X):
    X = X.copy() if hasattr(X, "iloc") else X.astype(float)
    getattr(X, "iloc", X)[-1, 0] = np.inf
    return X


@for_each_configuration()
def test_a_bad_batch_is_refused_and_changes_nothing(case):
    model, other_kind = case.taught(), 1 if isinstance(case.y[0], str) else "1"
    bad_batches = {
        "inf|from 0 to 1|at least 0": {"X": with_infinity(case.X)},
        "expecting|has 2 ": {"X": np.asarray(case.X)[:, :2]},
        "one value for each": {"y": case.y[:-1]},
        "batch_id": {"batch_id": ["a list"]},
    }
    if not case.labels_may_lack:
        bad_batches["y is missing"] = {"y": with_last(case.y, None)}
    if hasattr(model, "classes_"):
        bad_batches["would mix"] = {"y": with_last(case.y, other_kind)}
    if case.role:
        bad_batches[f"{case.role} would mix"] = {case.role: "1"}
    for cause, arguments in bad_batches.items():
        with refused(model, cause, (ValueError, TypeError)):
            case.teach(model, **arguments)
    with refused(model, "0 rows"):
        model.fit(case.inputs(EVERY_ROW[:0]), [])


def interrupt(update, model, at_line):
    """Raise Ctrl-C at this line, counted over all that jaxcl runs. Return whether it came."""
    lines, has_come = itertools.count(), False

    def trace(frame, event, _):
        nonlocal has_come
        if event == "call" and frame.f_globals.get("__name__", "").partition(".")[0] != "jaxcl":
            return None
        counts = event == "line" and not is_with(frame.f_code.co_filename, frame.f_lineno)
        if counts and next(lines) == at_line:
            has_come = True
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        update(model)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return has_come


@functools.cache
def is_with(file, line):
    """A `with` line runs again as its block ends, where Python lets no real signal in."""
    return linecache.getline(file, line).lstrip().startswith("with ")


def assert_each_interruption_leaves_the_old_model_or_the_new(start, update):
    def summary(model):
        return tuple((name, x.tobytes()) for name, x in sorted(contents_of(model).items()))

    old, finished = summary(start), copy.copy(start)
    update(finished)  # It also compiles whatever the update needs.
    # Saving is slow, so it is done once for all the models whose pickles are equal.
    left_behind = {}
    for line in itertools.count():
        model = copy.copy(start)
        was_interrupted = interrupt(update, model, line)
        left_behind[pickle.dumps(model)] = model
        if not was_interrupted:
            break
    assert line > 10
    assert {summary(each) for each in left_behind.values()} == {old, summary(finished)}
    assert summary(model) == summary(finished) != old
    assert summary(start) == old


def small_model(case):
    """Three rows, each with an owner of its own, and options that name one of the owners."""
    owners = {case.role: [0, 1, 2]} if case.role else {}
    return case.taught(EVERY_ROW[:3], batch_id="first", **owners).set_params(**case.free_options)


@for_each_configuration(only_the_first=True)
def test_ctrl_c_during_partial_fit(case):
    owners = {case.role: [1, 9]} if case.role else {}
    assert_each_interruption_leaves_the_old_model_or_the_new(
        small_model(case),
        lambda model: case.teach(model, EVERY_ROW[:2], batch_id="second", **owners),
    )


@for_each_configuration(having="forget", only_the_first=True)
def test_ctrl_c_during_forget(case):
    assert_each_interruption_leaves_the_old_model_or_the_new(
        small_model(case), lambda model: model.forget(0, 1)
    )


@for_each_configuration(having="merge", only_the_first=True)
def test_ctrl_c_during_merge(case):
    other = case.taught(EVERY_ROW[:1], batch_id="second", **{case.role: 9})
    assert_each_interruption_leaves_the_old_model_or_the_new(
        small_model(case), lambda model: model.merge(other)
    )


@pytest.fixture
def threads():
    """A pool whose threads are switched very often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        yield pool
    sys.setswitchinterval(interval)


@for_each_configuration(only_the_first=True)
def test_threads_take_turns(case, threads):
    rows, kept = EVERY_ROW[:12], {case.role: "kept"} if case.role else {}
    model, together = case.taught(rows, **kept), threading.Barrier(3)

    def learn(name):
        together.wait()
        for batch in range(20):
            case.teach(model, rows, batch_id=f"{name}{batch // 2}", **kept)

    def come_and_go():
        together.wait()
        for _ in range(20 if hasattr(model, "forget") else 0):
            case.teach(model, rows, **{case.role: "gone"}).forget("gone")

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        jobs = [threads.submit(learn, "a"), threads.submit(learn, "b"), threads.submit(come_and_go)]
        for job in jobs:
            job.result()
    assert sum("learned before" in str(each.message) for each in warned) == 20
    assert case.rows_learned(model) == 21 * len(rows)
    assert b"gone" not in pickle.dumps(model)


@for_each_configuration(having="predict_proba", only_the_first=True)
def test_a_reader_sees_the_old_model_or_the_new(case, threads):
    model = case.taught(EVERY_ROW[:30])
    question = (case.X, *case.given.values(), 0) if case.role else (case.X,)

    def answer():
        return model.predict_proba(*question).tobytes()

    old = answer()
    seen = {old}
    learning = threads.submit(case.teach, model)
    while not learning.done():
        seen.add(answer())
    learning.result()
    assert answer() != old
    assert seen <= {old, answer()}
