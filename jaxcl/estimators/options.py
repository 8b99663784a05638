"""Options that are declared once, and the one checker of them.

>>> from jaxcl._core.checks import whole
>>> @with_options
... class WindowOptions(Options):
...     window: int = option(100, whole(1))
...
...     def check(self, state):
...         if state is not None:
...             self.check_unchanged(window=state.window)
>>> checked_options(WindowOptions(window=0), None)
Traceback (most recent call last):
ValueError: window must be a whole number of at least 1, not 0

The declarations make the `__init__` that scikit-learn expects. An estimator may declare its options
itself, or inherit them from a class like the one above, which loads no scikit-learn.
"""

import dataclasses
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

import numpy as np

from jaxcl._core.checks import Constraint

OptionsT = TypeVar("OptionsT", bound="Options")
SCALARS = {str, int, float, bool, type(None)}


class Options:
    """Options as attributes, which users may set to anything at any time."""

    _declaring_class: ClassVar[Any]
    _constraints: ClassVar[dict[str, Constraint | None]]

    def check(self, state: Any) -> None:
        """Refuse options that contradict each other, or what was learned. Subclasses extend this.

        It runs at every call, after each option has met its own constraint. `state` is None if
        nothing has been learned, or if the model is starting afresh.
        """

    def check_unchanged(self, **learned_with: Any) -> None:
        """Refuse an option that no longer has the value that the model learned with."""
        for name, value in learned_with.items():
            if getattr(self, name) != value:
                raise ValueError(f"{name} was {value!r} while learning; only fit can change it")


def option(default: Any, constraint: Constraint | None = None, *, kw_only: bool = True) -> Any:
    """Declare an option, with its default and the values that it may take."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"allowed": constraint})


@dataclass_transform(eq_default=False)
def with_options(cls: type[OptionsT]) -> type[OptionsT]:
    """Give a class an `__init__` that stores the options which it declares or inherits."""
    declared: Any = dataclasses.dataclass(eq=False, repr=False)(cls)
    cls._declaring_class = cls
    cls._constraints = {x.name: x.metadata["allowed"] for x in dataclasses.fields(declared)}
    return cls


# For each model: the objects that its options last were, and the checked copy of them.
_latest: weakref.WeakKeyDictionary[Any, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


def checked_options(
    model: OptionsT, state: Any, attributes: Mapping[str, Any] | None = None
) -> OptionsT:
    """Return a copy of a model's options in plain Python types, or raise `ValueError`.

    Once there is a state, the same copy comes back until an option changes. Never edit it.

    Args:
        model: What holds the options.
        state: What they must agree with, or None.
        attributes: A copy of `vars(model)` to read them from, if one has been taken.
    """
    given = list(map((attributes or vars(model)).__getitem__, model._constraints))
    objects = _objects_in(given)
    before, options = _latest.get(model, ((), None))
    if state is None or len(objects) != len(before) or any(map(operator.is_not, objects, before)):
        options = model._declaring_class()
        for (name, constraint), value in zip(model._constraints.items(), given, strict=True):
            setattr(options, name, constraint.check(name, value) if constraint else value)
        _latest[model] = objects, options
    cast(Options, options).check(state)
    return cast(OptionsT, options)


def _objects_in(values: Iterable[Any]) -> list[Any]:
    """List these values and all that they hold, since users may edit a dict or a list in place."""
    objects = list(values)
    for value in () if SCALARS.issuperset(map(type, objects)) else objects.copy():
        if isinstance(value, Mapping):
            objects += [*value, *_objects_in(value.values())]
        elif isinstance(value, list | set | np.ndarray):
            objects += _objects_in(np.ravel(value) if isinstance(value, np.ndarray) else value)
    return objects
