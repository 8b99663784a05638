"""Recognise a traced program, without the cost of lowering it.

`jax.jit` keeps programs by their Python function. So it misses a change to a variable that the
function reads, and it compiles again for every new lambda. A key made from the traced equations
and their constants has neither fault.
"""

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

# The derivatives and the batching that these functions define are over once tracing is.
WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")

# A compiled function that a program calls has the same jaxpr each time, so it is read only once.
_known: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def fingerprint(part: Any) -> Hashable:
    """Return a key for a jaxpr, or a part of one, that is equal only if they compute the same."""
    if hasattr(part, "eqns"):
        return fingerprint(getattr(part, "consts", ())), _of_equations(getattr(part, "jaxpr", part))
    if isinstance(part, tuple | list):
        return tuple(map(fingerprint, part))
    if isinstance(part, jax.Ref):  # It can change after the program is compiled.
        return object()
    if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        part = jax.random.key_data(part)
    if hasattr(part, "__array__") and not isinstance(part, type):
        return part.dtype, part.shape, hashlib.sha256(np.asarray(part).tobytes()).digest()
    return repr(part) if isinstance(part, int | float | complex) else part  # 0.0 == -0.0 == False


def _of_equations(jaxpr: Any) -> Hashable:
    def name(value: Any) -> Hashable:
        if hasattr(value, "val"):  # a literal
            return value.aval, fingerprint(value.val)
        return value.aval, numbers.setdefault(value, len(numbers))

    if jaxpr not in _known:
        numbers: dict[Any, int] = {}
        found: list[Hashable] = [*map(name, [*jaxpr.constvars, *jaxpr.invars])]
        for step in jaxpr.eqns:
            has_rules = step.primitive.name in WITH_RULES
            settings = [x for x in step.params.items() if not has_rules or hasattr(x[1], "eqns")]
            values = tuple(map(name, [*step.invars, *step.outvars]))
            found.append((step.primitive, step.ctx, fingerprint(settings), values))
        _known[jaxpr] = frozenset([(*found, *map(name, jaxpr.outvars))])  # It keeps its hash.
    return _known[jaxpr]
