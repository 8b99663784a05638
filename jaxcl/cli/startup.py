"""JAX's settings for the commands. The library itself never changes them."""

import os
import warnings
from pathlib import Path

import jax

from jaxcl import sharding

CACHE_BYTES = 2**27  # Past this size, the programs that were used longest ago are deleted.


def start_jax() -> None:
    """Use every core, and keep compiled programs for the next command."""
    sharding.use_all_cores()
    if jax.config.values["jax_compilation_cache_dir"]:
        return  # The user's own cache keeps the user's own settings.
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # JAX cannot add to a limited cache that holds programs of an unlimited one, as the folder
    # above this one may.
    jax.config.update("jax_compilation_cache_dir", str(home / "jaxcl" / "programs"))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A cache that cannot be used only costs time. JAX's warning of it has no class of its own.
    warnings.filterwarnings("ignore", module=r"jax\._src\.(compiler|lru_cache)$")
