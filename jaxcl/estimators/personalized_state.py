"""All that a `PersonalizedClassifier` has learned, in memory and in a file."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl import corrections
from jaxcl._core.checks import require, whole
from jaxcl._core.codes import positions, rows_by_code
from jaxcl._core.containers import checked, container
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl.estimators.by_id import Roster
from jaxcl.estimators.lanes import Lanes, with_lanes
from jaxcl.tables.answers import class_numbers


@container
class Person:
    """What one person has taught.

    Attributes:
        lane: Their learner.
        added: The classes that they added, in the order of the learner's spare columns.
        rows: The number of their rows.
        labelled: How many of those had a label.
        mistakes: How many of those labels differed from the answer just before it was learned.
        shipped_mistakes: How many differed from the shipped model's answer.
    """

    lane: bytes = b""
    added: tuple[Id, ...] = ()
    rows: int = checked(whole(1), default=0)
    labelled: int = checked(whole(0), default=0)
    mistakes: int = checked(whole(0), default=0)
    shipped_mistakes: int = checked(whole(0), default=0)


NEWCOMER = Person()


@container
class People(Roster):
    """Each `Person`, as the roster's members. `codes` holds each row's position among `names`.

    Attributes:
        settings: The settings that every person's learner has.
        was_fitted: Whether `fit` made them.
        added: The classes that anybody has added, sorted.
    """

    settings: corrections.Settings
    was_fitted: bool = False
    added: tuple[Id, ...] = ()

    @property
    def classes(self) -> list[Id]:
        """The shipped model's classes, and then those that were added."""
        return [*self.options["classes"], *self.added]

    def fillers(self, missing: str) -> Any:
        """Return what fills each column's gaps under this option, or None if they are refused."""
        has_means = self.settings.scales is not None
        return self.settings.centres if missing == "impute" and has_means else None

    def learner(self, user: Id) -> tuple[corrections.State, list[Id]]:
        """Return a person's learner, or a newcomer's, and the classes of its first columns."""
        [person] = self.members.get_each([user], NEWCOMER)
        states = lanes_of(self).unpack([person.lane or lanes_of(self).blank])
        return jax.tree.map(lambda leaf: leaf[0], states), [*self.options["classes"], *person.added]

    def predicted(self, names: list[Id], codes: Any, X: np.ndarray, shipped: Any) -> np.ndarray:
        """Return the probabilities (rows, `classes`). A newcomer gets the shipped ones."""
        some, count = self.members.get_each(names, NEWCOMER), shipped.shape[1]
        work = {at: (some[at].lane, own) for at, own in rows_by_code(codes) if some[at].lane}
        found = np.zeros((len(X), count + self.settings.new_classes))
        result, position = np.pad(shipped, [(0, 0), (0, len(self.added))]), positions(self.classes)
        if work:
            lanes_of(self).run(_predict, work, np.hstack([X, shipped]), found)
        for at, (_, own) in work.items():
            columns = [*range(count), *(position[label] for label in some[at].added)]
            result[own[:, None], columns] = found[own, : len(columns)]
        return result

    def taught(
        self, names: list[Id], codes: Any, X: np.ndarray, shipped: Any, labels: ids.Encoded
    ) -> dict[Id, Person]:
        """Return the people after these rows."""
        some, lanes = self.members.get_each(names, NEWCOMER), lanes_of(self)
        lanes.check_memory(len(some), "users")
        work = {at: (some[at].lane or lanes.blank, own) for at, own in rows_by_code(codes)}
        y, added = np.zeros(len(X), int), {}
        classes, room = self.options["classes"], self.settings.new_classes
        for at, (_, own) in work.items():
            y[own], added[at] = class_numbers(labels, own, classes, some[at].added, room)
        answers, taught = np.zeros((len(X), 1)), {}
        after = lanes.run(_learn, work, np.column_stack([X, shipped, y]), answers)
        counts = np.column_stack([y >= 0, y != answers[:, 0], y != shipped.argmax(1)])
        counts[y < 0] = False
        for at, (_, own) in work.items():
            old = some[at]
            totals = np.add(counts[own].sum(0), [old.labelled, old.mistakes, old.shipped_mistakes])
            taught[names[at]] = Person(after[at], added[at], old.rows + len(own), *totals.tolist())
        return taught

    def with_added(self, people: Any, known: tuple[Id, ...] = ()) -> "People":
        """Return the roster whose added classes are those of some people, and the `known` ones."""
        added = {*known, *(label for person in people for label in person.added)}
        return replace(self, added=tuple(sorted(added)))

    def stored(self) -> "StoredPeople":
        """Return the roster as it is saved."""
        lanes = [person.lane for person in self.members.values()]
        learners = lanes_of(self).unpack(lanes) if lanes else None
        roster = self.options, self.columns, with_lanes(self.members)
        return StoredPeople(*roster, self.settings, self.was_fitted, learners)


@container
class StoredPeople(Roster):
    """`People` in a file. Its members have no lanes."""

    settings: corrections.Settings
    was_fitted: bool
    learners: corrections.State | None

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        super().check()
        lanes = lanes_of(self)  # This checks the settings.
        if self.members:
            lanes.check(self.learners, len(self.members))
        for added in {person.added for person in self.members.values()}:
            ids.check_saved("classes", [*self.options["classes"], *added])
            require(len(added) <= self.settings.new_classes, "a person has too many classes")

    def restored(self) -> People:
        """Return the roster that was stored."""
        lanes = iter(lanes_of(self).pack(self.learners) if self.members else ())
        members = with_lanes(self.members, lambda _: next(lanes))
        people = People(self.options, self.columns, members, self.settings, self.was_fitted)
        return people.with_added(members.values())


def lanes_of(roster: People | StoredPeople) -> Lanes:
    """Return what makes, packs and runs a roster's lanes."""
    return _lanes(roster.columns.count, len(roster.options["classes"]), roster.settings)


@functools.lru_cache(16)
def _lanes(features: int, classes: int, settings: corrections.Settings) -> Lanes:
    check_limit("features", features, "Give an embedding of them.")
    init = functools.partial(corrections.init, features, classes, settings, dtype=np.float32)
    return Lanes(init, "Use a smaller budget, or fewer columns.", most=1)


def _predict(state: corrections.State, rows: Array, count: Array) -> tuple[None, Array]:
    return None, corrections.predict(state, *jnp.split(rows, [state.features], 1))


def _learn(state: corrections.State, rows: Array, count: Array) -> tuple[Any, Array]:
    """Learn rows of features, probabilities and a label. Answer with the class that was given."""

    def turn(at: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        x, shipped, y = jnp.split(rows[at], [state.features, rows.shape[1] - 1])
        taught, info = corrections.step(carry[0], x, shipped, y[0].astype(jnp.int32))
        return taught, carry[1].at[at].set(info.predictions)

    turns = count if len(rows) > 1 else 1  # A single row then compiles to no loop.
    return lax.fori_loop(0, turns, turn, (state, jnp.zeros(len(rows), jnp.int32)))
