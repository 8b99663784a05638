"""The one kind of container, and status flags."""

import dataclasses
import enum
from typing import Any, Self, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a container's field as a shape or a choice of algorithm."""
    return dataclasses.field(metadata={"static": True}, **options)


CONTAINERS: dict[str, type] = {}  # by the names that they have in saved files


def container_name(cls: type) -> str:
    """Its package and its own name, such as `"stats.Cells"`, so that moving it breaks no file."""
    package = cls.__module__.removeprefix("jaxcl.").partition(".")[0]
    return f"{package}.{cls.__name__}"


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def container(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can trace through."""
    CONTAINERS[container_name(cls)] = cls
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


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
