"""Settings for every test, including the examples in docstrings and in the docs.

The tests spend most of their time tracing and compiling JAX programs, so most of this file is there
to make that cheap. `tests/test_default_flags.py` runs each learner without these settings.
"""

import atexit
import gc
import os
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# These passes of XLA only make loops run faster. They take longer than the tests' short loops do.
SKIPPED_PASSES = (
    "simplify-while-loops",
    "while-loop-invariant-code-motion",
    "while-loop-trip-count-annotator",
    "cpu-parallel-task-assigner",
)
QUICK_COMPILING = (
    f"--xla_disable_hlo_passes={','.join(SKIPPED_PASSES)}",
    "--xla_cpu_use_fusion_emitters=false",  # The older emitter compiles sooner.
    "--xla_cpu_parallel_codegen_split_count=1",  # Other workers already keep the cores busy.
    "--xla_llvm_enable_alias_scope_metadata=false",  # Only the optimiser reads these two.
    "--xla_llvm_enable_noalias_metadata=false",
)
# Each process traces a program again, even when it finds the compiled one in the cache. So tests
# that share programs go to one worker. A test joins the first group whose pattern is in its file's
# path or, failing that, in its name.
# These groups are the slowest, and start first, so that no worker is left alone at the end.
GROUPS = {
    "default flags": "test_default_flags",
    "quantiles": "quantile|jobs/intervals",
    "corrections": "corrections|personalizedclassifier|/(test_)?personalized|jobs/users",
    "ensemble": "ensemble|personal|committee|gated|signed|expert|users",
    "oscl": "oscl|spca|weight|estimators/test_rules|mathematics",
    "simplex": r"\bist/|\blp\b|tableau|runners|meshes|platforms|devices",
    "online": "online|stream|drift|export_learning",
    "rules": r"\brules\b",
}

os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
if version("jaxlib").startswith("0.10."):  # XLA's flags come and go, and an unknown one is fatal.
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # Sharding needs more than one.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.

# The workers and their subprocesses share one cache of compiled programs, which lasts for one run.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a worker of pytest-xdist, put each test in one of `GROUPS`, or in its file's own group."""
    if not hasattr(config, "workerinput"):
        return
    places = {}
    for item in items:
        path, _, test = item.nodeid.lower().partition("::")
        found = (name for part in (path, test) for name in GROUPS if re.search(GROUPS[name], part))
        group = next(found, path)
        item.add_marker(pytest.mark.xdist_group(group))
        place = list(GROUPS).index(group) if group in GROUPS else len(GROUPS)
        # These two share programs, and a process keeps only its latest ones, so they run together.
        places[item] = place, not path.startswith(("tests/conformance", "tests/releases"))
    items.sort(key=places.get)


def pytest_collection_finish():
    gc.freeze()  # All that is imported stays to the end, so the collector need not look at it.


def pytest_runtest_logfinish():
    """Collect a test's garbage. JAX's caches keep the rest, and take seconds to look through."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use two workers even on one core. XLA aborts if one process holds every test's programs."""
    return max((yield), 2)


def pytest_unconfigure(config):
    """Let a worker that has sent its results end at once. Freeing its programs takes seconds."""
    if hasattr(config, "workerinput"):
        atexit.register(os._exit, 0)


@pytest.fixture
def optimised():
    """Turn the machine-code optimiser on, for a test that runs far longer than it compiles."""
    import jax

    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def no_rank_promotion():
    """Forbid implicit broadcasting. That traces anew, so it suits a test with its own shapes."""
    import jax

    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def data_folder():
    """The folder of data sets. They are not in the repository, so a test skips without them."""
    folder = Path(os.environ.get("JAXCL_DATA") or Path(__file__).parents[1] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("there is no data folder: set JAXCL_DATA")
    return folder.resolve()


@pytest.fixture(autouse=True)
def _pages_find_their_data(request, monkeypatch):
    """Run a page of the docs that reads `data/` in a folder that links to the data sets."""
    if request.path.suffix == ".md" and '"data' in request.path.read_text():
        place = request.getfixturevalue("tmp_path")
        (place / "data").symlink_to(request.getfixturevalue("data_folder"))
        monkeypatch.chdir(place)
