"""What every public rule function does: check its arguments, fit in one program, set a status."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl._core.arrays import Tensor
from jaxcl._core.checks import check_choice
from jaxcl._core.meshes import any_mesh
from jaxcl._core.shapes import check_shape
from jaxcl.rules.covariances import TARGETS
from jaxcl.rules.fitted import Rule, Scorer, Status
from jaxcl.stats import Cells
from jaxcl.stats.moments import of_cells

SHARES = ("shrinkage", "blend")  # These lie in [0, 1]. Other settings are finite and not negative.


@any_mesh
def from_cells(
    fit: Callable[..., Scorer],
    cells: Cells,
    task_weights: ArrayLike | None,
    numbers: dict[str, ArrayLike],
    **choices: Any,
) -> Rule:
    """Fit a rule by `fit(moments, **numbers, **choices)`. Numbers are traced, choices static."""
    check_choice("target", choices["target"], TARGETS)
    weights = jnp.ones(len(cells.means)) if task_weights is None else jnp.asarray(task_weights)
    check_shape("task_weights", weights, tasks=len(cells.means))
    for name, value in numbers.items():
        check_shape(name, value)
        if isinstance(value, Real) and not _in_range(name, float(value)):
            limits = "in [0, 1]" if name in SHARES else "finite and not negative"
            raise ValueError(f"{name} must be {limits}, not {value!r}")
    weights, numbers = jax.tree.map(lambda x: jnp.asarray(x, cells.means.dtype), (weights, numbers))
    return _fit(fit, cells, weights, numbers, tuple(choices.items()))


def _in_range(name: str, value: Tensor) -> Tensor:
    return (value >= 0) & (value <= (1 if name in SHARES else 1e38))


@functools.partial(jax.jit, static_argnames=("fit", "choices"))
def _fit(fit: Callable, cells: Cells, weights: Array, numbers: dict, choices: tuple) -> Rule:
    moments, centre = of_cells(cells)
    usable = (weights >= 0).all() & (weights.sum() > 0) & jnp.isfinite(weights.sum())
    moments = moments.weighted(jnp.where(usable, weights, 1)[moments.task])
    scorer, present = fit(moments, **numbers, **dict(choices)), moments.by_class.weights > 0
    leaves = jax.tree.leaves((scorer, centre, moments.variances))
    faults = {
        Status.EMPTY: ~present.any(),
        Status.NOT_FINITE: ~jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all(),
        Status.BAD_WEIGHTS: ~usable,
        Status.BAD_SETTINGS: ~jnp.array([_in_range(*each) for each in numbers.items()]).all(),
    }
    status = sum(fault * jnp.int32(flag) for flag, fault in faults.items())
    return Rule(scorer, present, centre, jnp.ones_like(centre), jnp.ones((), centre.dtype), status)
