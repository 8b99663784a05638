"""Settings for every test, the docstrings' and the docs' examples included."""

import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# Tests spend their time compiling, so they skip the machine-code optimiser, and the workers and
# their subprocesses share one cache. Two devices let them test sharding.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
if version("jaxlib").startswith("0.10."):  # It still has an older emitter, which is quicker.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name


@pytest.fixture
def optimised():
    """Turn the machine-code optimiser on, for a test that runs far longer than it compiles."""
    import jax

    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def data_folder():
    """The data sets, which are no part of the project."""
    folder = Path(os.environ.get("JAXCL_DATA") or Path(__file__).parents[1] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("there is no data folder: set JAXCL_DATA")
    return folder.resolve()


@pytest.fixture(autouse=True)
def _pages_find_their_data(request, monkeypatch):
    """A page that reads `data/` runs where that is the data folder."""
    if request.path.suffix == ".md" and '"data' in request.path.read_text():
        place = request.getfixturevalue("tmp_path")
        (place / "data").symlink_to(request.getfixturevalue("data_folder"))
        monkeypatch.chdir(place)
