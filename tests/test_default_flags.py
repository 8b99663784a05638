"""Both solvers against their oracles, and a wide stream, compiled as they are for users.

The other tests turn off XLA's optimiser and may choose its older emitter, in `conftest.py`.
"""

import os
import subprocess
import sys
from pathlib import Path

TESTS = [
    "tests/ist/test_exactness.py::test_awkward_streams[primal-8-12-float32]",
    "tests/ist/test_gradients.py::test_a_second_derivative_is_the_vertexs_own",
    "tests/oscl/test_theory.py::test_the_loss_is_no_worse_than_scipys_bfgs[None]",
    "tests/estimators/test_online.py::test_a_wide_table_a_row_at_a_time",
]
# It looks at the flags after the tests, when every `conftest.py` has had its turn.
PROGRAM = """
import os, sys, pytest
assert pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]) == 0
import jax
assert not jax.config.values["jax_disable_most_optimizations"], "the optimiser was off"
assert os.environ["XLA_FLAGS"] == "", "XLA had flags"
"""


def test_the_solvers_are_exact_under_xlas_default_flags(tmp_path):
    defaults = {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
        "XLA_FLAGS": "",
        "JAXCL_FUSE": "1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "PYTEST_ADDOPTS": "",
    }
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *TESTS],
        cwd=Path(__file__).parents[1],
        env=os.environ | defaults,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(TESTS)} passed" in result.stdout
    # The cache began empty, so these programs were compiled under those flags.
    compiled = " ".join(path.name for path in tmp_path.iterdir())
    assert "jit_trajectory" in compiled
    assert "jit_optimize" in compiled
