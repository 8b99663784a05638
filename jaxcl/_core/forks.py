"""JAX's threads do not survive a fork, so a forked process that used it would wait for ever."""

import os
import sys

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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
