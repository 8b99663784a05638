"""Constraints on options, sizes and the fields of containers.

A constraint says in words what it allows, so every refusal reads the same way:

>>> (number("(0, 1]") | NONE).check("shrinkage", 2)
Traceback (most recent call last):
ValueError: shrinkage must be a number in (0, 1] or None, not 2
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Constraint:
    """What a value may be. `a | b` allows what either allows.

    Attributes:
        words: Completes the sentence "It must be ...".
        allows: Tells whether a value is acceptable.
        clean: Takes a name and an acceptable value, and returns the value in plain Python types.
            It may refuse a part of the value.
    """

    words: str
    allows: Callable[[Any], Any]
    clean: Callable[[str, Any], Any] = lambda _, value: value

    def check(self, name: str, value: Any) -> Any:
        """Return the value in plain Python types, or raise a `ValueError` that names it."""
        if not self.allows(value):
            raise ValueError(f"{name} must be {self.words}, not {value!r}")
        return self.clean(name, value)

    def __or__(self, other: "Constraint") -> "Constraint":
        return Constraint(
            f"{self.words} or {other.words}",
            lambda value: self.allows(value) or other.allows(value),
            lambda name, value: (self if self.allows(value) else other).clean(name, value),
        )


def whole(least: int = 1) -> Constraint:
    """Allow whole numbers from `least` up."""

    def allows(value: Any) -> Any:
        return isinstance(value, (int, np.integer)) and type(value) is not bool and value >= least

    return Constraint(f"a whole number of at least {least}", allows, lambda _, value: int(value))


def number(interval: str) -> Constraint:
    """Allow one number in an interval, written as in mathematics: `"(0, 1]"` or `"[0, inf)"`."""
    low, high = map(float, interval[1:-1].split(","))

    def allows(value: Any) -> bool:
        if type(value) is not float and not _is_one_number(value):
            return False
        above = value >= low if interval[0] == "[" else value > low
        return above and (value <= high if interval[-1] == "]" else value < high)

    return Constraint(f"a number in {interval}", allows, lambda _, value: float(value))


def _is_one_number(value: Any) -> bool:
    is_one = not isinstance(value, list | tuple) and np.ndim(value) == 0
    return is_one and np.asarray(value).dtype.kind in "iuf"


def one_of(*choices: str | None) -> Constraint:
    """Allow these words."""
    words = "one of " * (len(choices) > 1) + ", ".join(map(repr, choices))
    return Constraint(words, lambda value: isinstance(value, str | None) and value in choices)


def instance(kind: Any, words: str) -> Constraint:
    """Allow the instances of a class, or of a union of classes."""
    return Constraint(words, lambda value: isinstance(value, kind))


def several(each: Constraint) -> Constraint:
    """Allow one value, or a list, tuple or array of at least one. Clean them to a tuple."""

    def listed(value: Any) -> Any:
        return value if isinstance(value, list | tuple) else np.atleast_1d(value).tolist()

    return Constraint(
        f"one or more values, each {each.words}",
        lambda value: listed(value) and all(map(each.allows, listed(value))),
        lambda name, value: tuple(each.clean(name, item) for item in listed(value)),
    )


def mapping_of(each: Constraint) -> Constraint:
    """Allow a mapping whose values all meet a constraint. Clean it to a new dict."""

    def clean(name: str, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: each.check(f"{name}[{key!r}]", value) for key, value in mapping.items()}

    return Constraint("a dict", lambda value: isinstance(value, Mapping), clean)


def settings_of(kind: Any) -> Constraint:
    """Allow a learner's `Settings`, or a dict of some of its fields. Clean it to a `Settings`.

    Args:
        kind: The class of the settings. `containers.setting` declares each of its fields.
    """
    allowed = {field.name: field.metadata["setting"] for field in dataclasses.fields(kind)}

    def clean(_: str, value: Any) -> Any:
        given = {**vars(kind()), **(value if isinstance(value, Mapping) else vars(value))}
        for name, each in given.items():
            require(name in allowed, f"unknown setting {name!r}; there are {', '.join(allowed)}")
            given[name] = allowed[name].check(f"the setting {name}", each)
        return kind(**given)

    return Constraint("a Settings or a dict", lambda v: isinstance(v, kind | Mapping), clean)


NONE = one_of(None)
TEXT = instance(str, "text")
BOOLEAN = Constraint(
    "True or False",
    lambda value: isinstance(value, int | np.integer | np.bool_) and value in (0, 1),
    lambda _, value: bool(value),
)


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse a size that is not a whole number of at least `least`."""
    whole(least).check(name, value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse an option that is not among `choices`."""
    one_of(*choices).check(name, value)


def require(holds: Any, complaint: str) -> None:
    """Raise `ValueError(complaint)` unless a condition holds."""
    if not holds:
        raise ValueError(complaint)


def format_bytes(count: float) -> str:
    """Return a number of bytes as text, such as `"1.5 GiB"`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
