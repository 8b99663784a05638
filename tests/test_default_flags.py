"""Each learner gives the right answers when it is compiled as it is for users.

`conftest.py` turns off XLA's optimiser for the other tests. The flags are read once in a process,
so this file runs a few of those tests again in a new one.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PREDICTIONS = "tests/releases/test_predictions.py::test_answers_are_those_of_the_release"
CONTAINERS = (
    "tests/estimators/test_released_files.py::"
    "test_a_released_container_is_whole_and_can_be_saved_again"
)
QUANTILES = "tests/quantiles/test_quantiles.py"
TESTS = {
    "ist": "tests/ist/test_exactness.py::test_awkward_streams[primal-8-12-float32]",
    "ist's gradient": "tests/ist/test_gradients.py::test_a_second_derivative_is_the_vertexs_own",
    "lp": f"{QUANTILES}::test_an_integer_window_is_the_regression_that_highs_finds",
    "oscl": "tests/oscl/test_theory.py::test_the_loss_is_no_worse_than_scipys_bfgs[None]",
    "online": "tests/estimators/test_online.py::test_a_wide_table_a_row_at_a_time",
    "ensemble": f"{PREDICTIONS}[973cd4c-ensemble, probabilities]",
    "stats": f"{CONTAINERS}[cells]",
    "rules": "tests/rules/test_oracles.py::test_the_mixture_runs_from_lda_to_qda",
}
# It looks at the flags after the tests, when every `conftest.py` has had its chance to set them.
PROGRAM = """
import os, sys, pytest
pytest.main(["-q", "-rA", "-p", "no:cacheprovider", *sys.argv[1:]])
import jax
assert not jax.config.values["jax_disable_most_optimizations"], "the optimiser was off"
assert os.environ["XLA_FLAGS"] == "", "XLA had flags"
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """What pytest prints when it runs `TESTS` under the default flags."""
    cache = tmp_path_factory.mktemp("programs")
    defaults = {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "XLA_FLAGS": "",
        "JAXCL_FUSE": "1",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "PYTEST_ADDOPTS": "",
    }
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *TESTS.values()],
        cwd=Path(__file__).parents[1],
        env=os.environ | defaults,
        capture_output=True,
        text=True,
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    # The cache began empty, so what is in it now was compiled under those flags.
    compiled = " ".join(path.name for path in cache.iterdir())
    assert "jit_trajectory" in compiled, output
    assert "jit_optimize" in compiled, output
    return output


@pytest.mark.parametrize("learner", TESTS)
def test_a_learner_is_right_under_the_default_flags(learner, report):
    assert f"PASSED {TESTS[learner]}" in report, report
