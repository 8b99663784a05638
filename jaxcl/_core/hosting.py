"""What host code sees to before it calls JAX: a fork, and the caller's mesh.

JAX's threads do not survive a fork, so a forked process that used it would wait for ever.
`import jaxcl` loads this module to watch for forks, so it must not load JAX itself.
"""

import contextlib
import os
import sys
from typing import Any

_jax_is_lost = False


def _note_fork() -> None:
    global _jax_is_lost
    # JAX has no public way to ask this without starting.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _jax_is_lost = bool(started)


def check_not_forked() -> None:
    """Refuse to run JAX in a copy of a process that has run it."""
    if _jax_is_lost:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX started. Start workers with "
            'multiprocessing.get_context("spawn"), or fork them before JAX is first used.'
        )


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Leave the context's mesh. This is for host code, whose programs choose their own devices."""
    import jax

    empty = jax.sharding.get_abstract_mesh().empty
    return contextlib.nullcontext() if empty else jax.set_mesh(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
