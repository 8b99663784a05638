"""What host code sees to around its calls: a fork, the caller's mesh, and BLAS's threads.

JAX's threads do not survive a fork, so a forked process that used it would wait for ever.
`import jaxcl` loads this module to watch for forks, so it must not load JAX itself.

NumPy and SciPy each bring a BLAS, whose threads spin while they wait. A search alternates between
the two, so each keeps the other off the cores, and any busy process stalls them both. So jaxcl
holds BLAS to one thread, and gives independent pieces of work to Python threads, which sleep.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

WIDE = 256  # features. With fewer, threads would mostly wait for Python's lock.
MOST_THREADS = 8  # Each holds its own working arrays, and all take turns at that lock.
SPARE_NUMBERS = 2**26  # Each further thread copies a covariance. Together they may be this large.

# For each thread that is in a call, the user's numbers of threads in the libraries that it lowered.
_lowered: dict[int, dict[Any, int]] = {}
_jax_is_lost = False


def _note_fork() -> None:
    global _jax_is_lost
    # JAX has no public way to ask this without starting.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _jax_is_lost = bool(started)
    _restore(list(_lowered))  # The threads that would do so are not in the child.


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


def one_blas_thread(function: Function) -> Function:
    """Hold every BLAS to one thread while a function runs.

    The setting may be the whole process's, and calls may overlap. So each thread puts back only
    what it has lowered itself, as its outermost call ends.

    Put it on the method by which a call enters, and not on what that calls. The one exception is
    code that may load SciPy: an inner call then finds its BLAS, and holds that too.
    """

    @functools.wraps(function)
    def limited(*arguments: Any, **options: Any) -> Any:
        thread = threading.get_ident()
        ending = [] if thread in _lowered else [thread]
        try:
            lowered = _lowered.setdefault(thread, {})
            for library in _blas("scipy.linalg.cython_lapack" in sys.modules).lib_controllers:
                if (count := library.num_threads or 1) > 1:
                    lowered[library] = count
                    library.set_num_threads(1)
            result = function(*arguments, **options)
            _restore(ending)  # If Ctrl-C comes here, the second try finishes the job.
            return result
        finally:
            _restore(ending)

    return cast(Function, limited)


def in_parallel(
    function: Callable[[Any], T], items: Sequence[Any], features: int = WIDE, alone: int = 1
) -> list[T]:
    """Call a function on each item, in as many threads as `one_blas_thread` has taken from BLAS.

    The first `alone` items go before the others, and so can work out whatever all of them share.
    """
    # threadpoolctl ignores a new setting while another thread's limit holds.
    lowered = _lowered.get(threading.get_ident(), {}) if features >= WIDE else {}
    allowed = min((n if blas.num_threads == 1 else 1 for blas, n in lowered.items()), default=1)
    threads = min(allowed, MOST_THREADS, len(items) - alone, 1 + SPARE_NUMBERS // features**2)
    is_worker = threading.current_thread().name.startswith(__name__)
    # Python starts no pool once the main thread has ended.
    if threads < 2 or is_worker or not threading.main_thread().is_alive():
        return list(map(function, items))
    with ThreadPoolExecutor(threads, __name__) as pool:
        return [*map(function, items[:alone]), *pool.map(one_blas_thread(function), items[alone:])]


@functools.cache
def _blas(has_scipy: bool) -> Any:
    """Find the libraries. SciPy loads its own on first use, and they are then looked for again."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _restore(threads: list[int]) -> None:
    for thread in threads:
        if lowered := _lowered.get(thread):
            # threadpoolctl bars other threads from the setting until this one leaves a `limit`.
            with _blas(False).select().limit():
                for library, count in lowered.items():
                    library.set_num_threads(count)
        _lowered.pop(thread, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
