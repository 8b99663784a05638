"""What a model remembers of its input columns, and how later inputs are matched with them."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from jaxcl._core.checks import BOOLEAN, NONE, TEXT, Constraint, require, several, whole
from jaxcl._core.codes import positions
from jaxcl._core.containers import container, static
from jaxcl._host.ids import check_known, listing
from jaxcl.tables.frames import Frame

Names = str | int | Iterable[str | int] | None  # the value of the option `text` or `categorical`


def listed(names: Names) -> list[Any]:
    """Return as a list an option that names no columns, one column, or several."""
    if names is None:
        return []
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


def column_names(option: str, names: Names) -> list[Any]:
    """Return `listed(names)`, after checking that each is a column's name or its position."""
    return [(TEXT | whole(0)).check(f"a column in {option}", name) for name in listed(names)]


# The constraint on the options `text` and `categorical`.
COLUMN_NAMES = NONE | Constraint("columns' names or positions", lambda _: True, column_names)


def repeats(names: Iterable[Any]) -> list[Any]:
    """Return the names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


@container
class TextColumns:
    """The columns that hold free text, and the sentence model that embeds them.

    Attributes:
        columns: Their positions, in the order of their embeddings.
        model: The sentence model's name or folder.
        digest: A hash of the sentence model's files and settings.
        width: The length of one embedding.
        revision: The commit of the sentence model's repository, or None for a folder.
        plain: Whether the sentence model's own settings are passed over, and its separate weights
            left out of the digest. Models in formats 1 to 3 learned so.
    """

    columns: tuple[int, ...] = static(several(whole(0)))
    model: str = static(TEXT)
    digest: str = static(TEXT)
    width: int = static(whole(1))
    revision: str | None = static(NONE | TEXT, default=None)
    plain: bool = static(BOOLEAN, default=False)

    def check_same(self, other: "TextColumns") -> None:
        """Refuse another sentence model. The same files under another name are the same model."""
        if self.digest != other.digest:
            raise ValueError(
                f"the text models differ: {self.model!r} ({self.digest[:8]}) was learned with, "
                f"and not {other.model!r} ({other.digest[:8]})"
            )


@container
class Schema:
    """The input columns of a model, as it was first given them.

    Attributes:
        count: The number of columns.
        names: Their names, if they came in a data frame whose names were all text.
        odd_names: Otherwise the frame's names as text, such as "400" for the name 400. As in
            scikit-learn, later frames need not have the same ones.
        text: The columns of free text, if there are any.
    """

    count: int = static(whole(0))
    names: tuple[str, ...] | None = static(NONE | several(TEXT))
    odd_names: tuple[str, ...] | None = static(NONE | several(TEXT), default=None)
    text: TextColumns | None = static(default=None)

    def check(self) -> None:
        """Refuse fields that contradict each other, as those of a damaged file may."""
        for names in (self.names, self.odd_names):
            require(names is None or len(names) == self.count, "it lacks a name for each column")
        require(all(at < self.count for at in self.text_columns), "its text is in no column")

    @staticmethod
    def of(frame: Frame | None, count: int) -> "Schema":
        """Return the schema of a frame, or of an array with `count` columns."""
        if frame is None or not frame.names:
            return Schema(count, None)
        if all(isinstance(name, str) for name in frame.names):
            return Schema(count, frame.names)
        return Schema(count, None, tuple(map(str, frame.names)))

    @functools.cached_property
    def width(self) -> int:
        """The length of a row: the columns, and then the embeddings."""
        return self.count + (len(self.text.columns) * self.text.width if self.text else 0)

    @property
    def text_columns(self) -> tuple[int, ...]:
        """The positions of the columns of free text."""
        return self.text.columns if self.text else ()

    @property
    def headings(self) -> list[Any]:
        """The columns' names or, if they have none, their positions."""
        return list(self.names or range(self.count))

    def describe(self, column: int) -> str:
        """Name a column for a message."""
        return repr(self.names[column]) if self.names and column < self.count else str(column)

    def order_in(self, names: Sequence[Any]) -> list[int]:
        """Return the position of each of our columns among `names`, which must be the same set."""
        if self.names is None or names == self.names:
            return list(range(len(names)))
        if twice := repeats(names):
            raise ValueError(
                f"columns cannot be matched by name, as these repeat: {listing(twice)}"
            )
        position = positions(names)
        missing = [name for name in self.names if name not in position]
        if missing or len(names) != self.count:
            unexpected = [name for name in names if name not in self.names]
            raise ValueError(
                f"the columns differ from those learned. Missing: {listing(missing)}. "
                f"Unexpected: {listing(unexpected)}."
            )
        return [position[name] for name in self.names]

    def among(self, frame: Frame | None) -> list[int] | slice:
        """Return the index that puts a frame's columns in our order, if both sides have names."""
        if frame is not None and self.odd_names:
            given = tuple(map(str, frame.names))
            if not repeats(given) and sorted(given) == sorted(self.odd_names):
                return Schema(self.count, self.odd_names).order_in(given)
        if frame is None or self.names in (None, frame.names):
            return slice(None)
        has_names = any(isinstance(name, str | tuple) for name in frame.names)
        return self.order_in(frame.names) if has_names else slice(None)

    def named_by(self, option: str, names: Names) -> list[int]:
        """Return the positions of the columns that an option names, sorted by name."""
        given = [str(name) if self.odd_names else name for name in column_names(option, names)]
        position = positions(self.names or self.odd_names or range(self.count))
        position |= {column: column for column in range(self.count) if column in given}
        check_known(f"column in {option}:", given, position)
        return sorted({position[name] for name in given}, key=self.describe)

    def check_same_text(self, other: "Schema", order: list[int]) -> None:
        """Refuse a schema that has its text in other columns, or from another sentence model.

        `order` is the position of each of our columns in `other`.
        """
        if tuple(order[column] for column in self.text_columns) != other.text_columns:
            raise ValueError("the models differ in which columns hold text")
        if self.text and other.text:
            self.text.check_same(other.text)

    def extended(self, new: tuple[Any, ...], what: str) -> "Schema":
        """Add columns by name or, if ours have no names, by position. Messages call one `what`."""
        names = (*(self.names or ()), *new)
        for position, name in enumerate(new, self.count):
            if not isinstance(name, str) and (self.names or name != position):
                allowed = "its name" if self.names else f"a name or its position, {position}"
                raise ValueError(f"give each new {what} by {allowed}, not {name!r}")
        if repeats(names):
            raise ValueError(f"there would be more than one {what} {listing(repeats(names))}")
        return Schema(self.count + len(new), names if self.names else None)
