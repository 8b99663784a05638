"""BLAS has one thread inside jaxcl's calls, and the user's own number outside them."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import ThreadpoolController

from jaxcl import ContinualClassifier
from jaxcl._core import arrays, hosting
from jaxcl._core.hosting import in_parallel, one_blas_thread
from tests.conformance.test_updates import interrupt

BLAS = ThreadpoolController().select(user_api="blas")
Y = np.arange(300) % 3
X = np.random.default_rng(0).normal(size=(300, 6)) * (1 + Y[:, None]) + Y[:, None]


def counts():
    return {library.num_threads for library in BLAS.lib_controllers}


def allow(threads):
    """Set the user's number for good, as an environment variable does."""
    with BLAS.select().limit():
        for library in BLAS.lib_controllers:
            library.set_num_threads(threads)


@pytest.fixture(autouse=True)
def three_threads():
    before = max(counts())
    allow(3)
    yield
    allow(before)


@pytest.mark.parametrize("rule", ["auto", "kernel"])
def test_every_call_holds_blas_to_one_thread(rule, monkeypatch):
    seen, vstack = [], np.vstack  # Learning and searching both stack factors.
    monkeypatch.setattr(np, "vstack", lambda rows: seen.append(counts()) or vstack(rows))
    options = {"random_features": 32} if rule == "kernel" else {}
    model = ContinualClassifier(rule, **options)
    calls = [
        lambda: model.fit(X, Y),
        lambda: model.predict(X),
        lambda: model.is_novel(X),
        lambda: model.partial_fit(X[:1] + 1, Y[:1]),
        lambda: model.forecast(),
        lambda: model.unlearn(X[:50], Y[:50]),
        lambda: model.describe_rule(),
        lambda: model.merge(ContinualClassifier(rule, **options).fit(X[:50], Y[:50])),
        lambda: model.rename_classes({0: 1}),
    ]
    for call in calls:
        call()
        assert counts() == {3}
    assert set().union(*seen) == {1}


def test_threads_give_the_same_answers(monkeypatch):
    pools = []
    monkeypatch.setattr(hosting, "WIDE", 1)
    monkeypatch.setattr(
        hosting, "ThreadPoolExecutor", lambda *x: pools.append(x[0]) or ThreadPoolExecutor(*x)
    )

    def answers():
        model = ContinualClassifier().fit(X, Y, task=np.arange(300) % 2)
        return model.predict_proba(np.tile(X, (60, 1))), model.novelty(X)

    several = answers()
    assert max(pools) == 3
    pools.clear()
    with BLAS.limit(limits=1):
        for ours, alone in zip(several, answers(), strict=True):
            assert_array_equal(ours, alone)
    assert pools == []


def test_narrow_or_huge_work_stays_in_the_callers_thread():
    run = one_blas_thread(in_parallel)
    for features, stays in [(10, True), (1000, False), (10**5, True)]:
        threads = run(lambda _: threading.get_ident(), range(4), features)
        assert (set(threads) == {threading.get_ident()}) == stays


def test_many_cores_do_not_multiply_the_working_arrays(monkeypatch):
    pools = []
    monkeypatch.setattr(
        hosting, "ThreadPoolExecutor", lambda *x: pools.append(x[0]) or ThreadPoolExecutor(*x)
    )
    allow(12)
    one_blas_thread(in_parallel)(abs, range(99))
    assert pools == [8]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_that_overlap_or_fork_leave_the_users_setting():
    @one_blas_thread
    def stay(has_entered, may_leave):
        has_entered.set()
        assert may_leave.wait(60)

    for first_out in (0, 1):
        events = [(threading.Event(), threading.Event()) for _ in range(2)]
        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            calls = []
            for pool, own in zip((one, other), events, strict=True):
                calls.append(pool.submit(stay, *own))
                assert own[0].wait(60)
            during = counts()
            if not (child := os.fork()):
                os._exit(min(counts()))
            for at in (first_out, 1 - first_out):
                events[at][1].set()
                calls[at].result()
            assert (during, counts()) == ({1}, {3})
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
            with BLAS.limit(limits=2):  # Those threads live on, and must not keep the setting.
                assert counts() == {2}


def test_ctrl_c_leaves_the_users_setting():
    nested = one_blas_thread(one_blas_thread(lambda _: None))
    for line in itertools.count():
        was_interrupted = interrupt(nested, None, line)
        assert counts() == {3}
        assert one_blas_thread(counts)() == {1}
        if not was_interrupted:
            break
    assert line > 10


def test_no_threads_are_added_to_those_that_blas_keeps():
    """While one thread holds a limit, threadpoolctl may not let another lower it."""

    def work():
        threads = in_parallel(lambda _: threading.get_ident(), range(4))
        return counts() == {1} or set(threads) == {threading.get_ident()}

    with BLAS.limit(limits=2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(one_blas_thread(work)).result()
        assert counts() == {2}


@pytest.mark.parametrize(("dtype", "size"), list(itertools.product("fd", [1, 6, 128, 129, 300])))
def test_factors_and_solves_by_blocks_equal_scipys(dtype, size, monkeypatch):
    monkeypatch.setattr(arrays, "LARGE_PRODUCT", 1)
    rows = np.random.default_rng(1).normal(size=(3 * size, size))
    covariance = (rows.T @ rows / len(rows)).astype(dtype)
    factor, rows = one_blas_thread(arrays.cholesky)(covariance), rows[:9:2].astype(np.float32)
    assert_allclose(factor, scipy.linalg.cholesky(covariance, lower=True), atol=2e-5, strict=True)
    for transposed in (False, True):
        expected = scipy.linalg.solve_triangular(factor, rows.T, int(transposed), lower=True).T
        found = arrays.solve_lower(factor, rows, transposed=transposed)
        assert_allclose(found, expected, atol=1e-5, strict=True)
    [inverse] = one_blas_thread(arrays.invert_lower)(factor[None])
    assert_allclose(inverse @ factor, np.eye(size, dtype=dtype), atol=1e-5, strict=True)
    assert arrays.solve_lower(factor, rows[:0]).shape == (0, size)
    covariance[-1, 0] = covariance[0, -1] = 99
    assert np.isnan(arrays.cholesky(covariance)).all() == (size > 1)
