"""Call SciPy's LAPACK without Python's lock, so that other threads can go on meanwhile.

SciPy's Python wrappers of the Cholesky factor and the triangular solve hold that lock throughout,
and those two are most of a wide search. So they are called through its interface for Cython.
"""

import ctypes
import functools
from typing import Any

import numpy as np
import scipy

from jaxcl._core.hosting import one_blas_thread


@one_blas_thread  # The first call may load SciPy's BLAS, which no outer limit has then seen.
def call(name: str, *arguments: Any) -> bool:
    """Run a routine, and return whether it succeeded. Nothing checks the arguments.

    Args:
        name: LAPACK's name for it, without the first letter, which gives the type.
        *arguments: All but the last, `info`. Letters are bytes. Arrays are changed in place, and
            must be in Fortran's order, and all float32 or all float64.
    """
    # Python's integers become 64 bits, of which a 32-bit LAPACK reads the low half.
    values = [np.asarray(each) for each in (*arguments, 0)]
    [letter] = {{"f": "s", "d": "d"}[each.dtype.char] for each in values if each.ndim}
    _routine(letter + name)(*(each.ctypes for each in values))
    return not values[-1]


@functools.cache
def _routine(name: str) -> Any:
    capsule, api = scipy.linalg.cython_lapack.__pyx_capi__[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.CFUNCTYPE(None)(kind(("PyCapsule_GetPointer", api))(capsule, name_of(capsule)))
