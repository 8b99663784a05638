"""The one kind of container, the ways to declare its fields, and status flags.

Any tree of containers can be saved. What the fields of an estimator's state declare is checked when
it is saved and loaded, and costs nothing at other times:

>>> from jaxcl._core.checks import whole
>>> @container
... class Prototypes:
...     features: int = static(whole(1))
...     counts: np.ndarray = array(None, kind="i", low=1)
...     means: np.ndarray = array("counts", "features")

A container may also have a method `check(self)`, which raises `ValueError` if its fields contradict
each other. `jaxcl.files.walker` has the details.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxcl._core.checks import Constraint, require

T = TypeVar("T")
Number = Any  # A user gives a setting as a number, a tuple or an array. In a state it is an array.

CONTAINERS: dict[str, type] = {}  # by the names that they have in saved files
LARGEST = float(np.finfo(np.float32).max)


def static(constraint: Constraint | None = None, **options: Any) -> Any:
    """Declare a field that JAX does not trace: a shape, or a choice of algorithm."""
    return dataclasses.field(metadata={"static": True, "allowed": constraint}, **options)


def checked(constraint: Constraint, **options: Any) -> Any:
    """Declare a field whose value must meet a constraint."""
    return dataclasses.field(metadata={"allowed": constraint}, **options)


def setting(default: Any, constraint: Constraint, *, is_static: bool = False) -> Any:
    """Declare a field of a learner's `Settings`, with the values that an estimator allows for it.

    `checks.settings_of` and `streams.traced_settings` apply the constraint. The second also takes
    traced arrays.
    """
    return dataclasses.field(default=default, metadata={"static": is_static, "setting": constraint})


def array(
    *shape: int | str | None,
    kind: str = "f",
    low: Any = -LARGEST,
    high: float = LARGEST,
    gaps: bool = False,
    **options: Any,
) -> Any:
    """Declare a field that holds an array, or a tuple or dict of such arrays.

    Args:
        *shape: The size of each axis: a number, None for any size, or a name. A name is that of an
            earlier field, of this container or of one that holds it. It stands for that field's
            value if that is an integer, and otherwise for its length.
        kind: The letters of the NumPy kinds that it may have, such as `"f"` or `"iu"`.
        low: The least value allowed. It is broadcast against the array.
        high: The greatest value allowed.
        gaps: Whether it may hold NaN.
        **options: Passed to `dataclasses.field`, as `default` is.
    """

    def check(name: str, stacked: np.ndarray, size_of: Callable[[str], np.ndarray]) -> None:
        """Check many such arrays, stacked along a first axis. `size_of` looks up a named size."""
        sizes = [size_of(size) if isinstance(size, str) else size for size in shape]
        fits = stacked.ndim == 1 + len(shape) and all(
            size is None or np.all(size == length)
            for size, length in zip(sizes, stacked.shape[1:], strict=True)
        )
        require(fits, f"{name!r} has the wrong shape, {stacked.shape[1:]}")
        require(stacked.dtype.kind in kind, f"{name!r} holds {stacked.dtype}")
        values = stacked if gaps or np.ndim(low) else extremes(stacked)
        inside = (values >= low) & (values <= high) | (gaps & np.isnan(values))
        require(inside.all(), f"{name!r} holds NaN, or a number that is out of range")

    return dataclasses.field(metadata={"check_arrays": check}, **options)


def extremes(values: np.ndarray) -> np.ndarray:
    """Return the least and greatest values, or NaN if there is one, with no large temporary."""
    return np.array([values.min(), values.max()]) if values.size else values


def container_name(cls: type) -> str:
    """Return a container's name in files, such as `"stats.Cells"`.

    It leaves out the module, so that a class can move within its package and break no file.
    """
    package = cls.__module__.removeprefix("jaxcl.").partition(".")[0]
    return f"{package}.{cls.__name__}"


def _fields(value: Any) -> dict[str, Any]:
    """Return what a pickle holds. It omits cached properties, so use changes no pickle."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


@dataclass_transform(frozen_default=True, field_specifiers=(static, checked, array))
def container(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can trace through, and that can be saved."""
    CONTAINERS[container_name(cls)] = cls
    cls.__getstate__ = _fields  # type: ignore[assignment]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def quick_replace(value: T, **changes: Any) -> T:
    """Do as `dataclasses.replace` but sooner, and for any object with attributes.

    Cached properties are kept, so none of them may depend on what is changed.
    """
    new = object.__new__(type(value))
    new.__dict__.update(value.__dict__, **changes)
    return new


class Flags(enum.IntFlag):
    """Status bits, each declared with a message that says what to do."""

    _advice: str

    def __new__(cls, value: int, advice: str = "") -> Self:
        flag = int.__new__(cls, value)
        flag._value_, flag._advice = value, advice
        return flag

    @property
    def message(self) -> str:
        """What happened and what to do, a line for each flag."""
        return "\n".join(flag._advice for flag in self) or "All is well."
