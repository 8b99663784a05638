"""All that a `PersonalizedEnsemble` has learned, in memory and in a file.

A *lane* is one user's learner for one contrast: see `jaxcl.ensemble.lanes`. Nothing here ever
changes, and nothing here starts JAX. `ensemble_updates` makes new states from old ones.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl import ensemble, ist
from jaxcl._core.checks import check_choice, format_bytes, require, settings_of
from jaxcl._core.codes import positions
from jaxcl._core.containers import array, checked, container
from jaxcl._core.lanes import Lane
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import LIMITS, WouldNotFitError, check_limit
from jaxcl.ensemble.contrasts import ContrastTable, outputs
from jaxcl.ensemble.lanes import LaneKind, shared_kind
from jaxcl.estimators.by_id import ById, Roster
from jaxcl.ist.methods import METHODS
from jaxcl.tables.schema import Schema
from jaxcl.tables.votes import ExpertVotes

Contrast = tuple[tuple[Id, ...], tuple[Id, ...]]  # the classes on each side

NUMBERS_PER_PASS = 2**22  # a bound on the rows * experts * contrasts that are held at one time
SMALLER = "Use a smaller window, fewer experts, or contrasts='tree'."
SETTINGS = settings_of(ensemble.Settings)


@container
class User:
    """What one user has taught.

    Attributes:
        lanes: The lane of each contrast that their rows have touched.
        met: The classes that their labels and votes have named. A row teaches a contrast only if
            the user has met all its classes, or they were declared. Otherwise one user's new class
            would change what another user's rows do.
        rows: The number of their rows.
        mistakes: How many of those were predicted wrongly, just before they were learned.
        offline_mistakes: How many the offline model predicted wrongly.
    """

    lanes: dict[Contrast, Lane]
    met: frozenset[Id] = frozenset()
    rows: int = 0
    mistakes: int = 0
    offline_mistakes: int = 0


NEWCOMER, NO_CONTRASTS = User({}), ContrastTable([], "pairs")


@container
class Population(Roster):
    """The users, as the roster's members, and all that they share.

    Attributes:
        columns: The experts.
        kind: What reads and teaches the lanes.
        contrasts: The contrasts of all classes that were declared, or that any user has met.
        declared: The classes that `fit` or `classes=` made known.
        starts: The offline model: the lane that users start from, for each contrast of `fit`. In
            any other contrast they start from the kind's blank lane.
    """

    columns: Schema
    kind: LaneKind
    contrasts: ContrastTable
    declared: frozenset[Id]
    starts: dict[Contrast, Lane]

    @property
    def classes(self) -> list[Id]:
        """All the labels, sorted."""
        return self.contrasts.classes

    def with_classes(self, classes: Set[Id], declared: frozenset[Id]) -> "Population":
        """Return a population that has just these classes, of which some are declared."""
        if self.contrasts.position.keys() == classes and declared == self.declared:
            return self
        count, scheme, most = len(classes), self.options["contrasts"], LIMITS["bytes of a user"]
        check_limit("ensemble classes", count, "Are the label column and the votes the right ones?")
        lanes = count - 1 if scheme == "tree" else count * (count - 1) // 2
        if (needed := lanes * self.kind.lane_bytes(soft=False)) > most:
            raise WouldNotFitError(
                f"each user would need {format_bytes(needed)} for {lanes:,} contrasts of "
                f"{self.kind.experts:,} experts and a window of {self.options['window']:,}, "
                f"more than the limit of {format_bytes(most)}. {SMALLER}"
            )
        contrasts = ContrastTable(ids.ordered(classes), scheme)
        return replace(self, contrasts=contrasts, declared=declared)

    def weights(self, users: Sequence[User]) -> np.ndarray:
        """Return the weights (users, contrasts, experts), followed by the bias if there is one."""
        starts = [(each, self.starts.get(each, self.kind.blank)) for each in self.contrasts.all]
        lanes = [user.lanes.get(contrast, start) for user in users for contrast, start in starts]
        shape = len(users), len(starts), self.kind.experts + self.kind.signed
        return self.kind.weights(lanes).reshape(shape)

    def outputs(self, votes: ExpertVotes, rows: np.ndarray, some: Any = slice(None)) -> np.ndarray:
        """Return the experts' outputs (rows, contrasts, experts) for all contrasts, or `some`."""
        numbered = votes.numbered(rows, self.contrasts.position)
        return outputs(numbered, self.contrasts.signs[:, some], self.kind.signed)

    def passes(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split rows into pieces that are small enough for their outputs to be held at once."""
        length = max(NUMBERS_PER_PASS // (self.kind.experts * max(len(self.contrasts.all), 2)), 1)
        return [rows[start : start + length] for start in range(0, len(rows), length)]

    def logits(self, votes: ExpertVotes, names: list[Id], codes: np.ndarray) -> np.ndarray:
        """Return the logits (rows, classes). `codes` holds each row's position among `names`."""
        users = self.members.get_each(names, NEWCOMER)
        logits = np.zeros((len(codes), len(self.classes)))
        for rows in self.passes(codes.argsort(kind="stable")):
            whose = codes[rows]  # They are sorted, so these users stand side by side.
            weights = self.weights(users[whose[0] : whose[-1] + 1])[whose - whose[0]]
            logits[rows] = self.contrasts.logits(self.kind.odds(self.outputs(votes, rows), weights))
        return logits

    def stored(self) -> "StoredPopulation":
        """Return the same population as a few named arrays, which is how it is saved."""
        users, number = list(self.members.values()), positions(self.contrasts.all)
        by_length: dict[int, list[Any]] = defaultdict(list)
        for owner, lanes in enumerate([self.starts, *(user.lanes for user in users)]):
            for contrast, lane in lanes.items():
                by_length[len(lane)] += owner, number[contrast], lane  # Tuples would be slower.
        tables = [
            LaneTable(np.array(flat[::3]), np.array(flat[1::3]), self.kind.unpack(flat[2::3]))
            for _, flat in sorted(by_length.items())
        ]
        tallies = [(user.rows, user.mistakes, user.offline_mistakes) for user in users]
        met = [label in user.met for user in users for label in self.contrasts.classes]
        return StoredPopulation(
            options=self.options,
            columns=self.columns,
            settings=self.kind.settings,
            added=self.kind.added,
            classes=self.classes,
            declared=self.declared,
            users=list(self.members),
            tallies=np.array(tallies, np.int64).reshape(-1, 3),
            met=np.array(met, bool).reshape(-1, len(self.classes)),
            tables=tuple(tables),
        )


def empty_population(
    options: dict[str, Any],
    columns: Schema,
    settings: ensemble.Settings,
    classes: Collection[Id],
    added: tuple[int, ...] = (),
) -> Population:
    """Return a population with no users and equal weights, in which `classes` are declared."""
    check_limit("window", options["window"], "A pivot's cost grows with it.")
    check_limit("experts", columns.count, "Are the columns all votes?")
    shared = {name: options[name] for name in ("window", "max_pivots", "method")}
    if options["margin"] == "auto":
        learner: ensemble.Learner = settings.committee(options["signed"], **shared)
    else:
        threshold = options["gate_threshold"]
        gate = None if threshold is None else ist.Gate(options["gate_batch"], float(threshold))
        learner = ensemble.Tableau(options["margin"], options["prior_share"], gate, **shared)
    kind = shared_kind(learner, settings, columns.count, options["signed"], added)
    population = Population(options, columns, ById(), kind, NO_CONTRASTS, frozenset(), {})
    return population.with_classes(set(classes), frozenset(classes))


@container
class LaneTable:
    """Some lanes in a file. Those with hard votes are in one table, and the rest in another.

    Attributes:
        owners: For each lane, 0 if it is the offline model's, or else its user's position plus 1.
        contrasts: For each lane, the position of its contrast.
        record: The lanes' arrays, each with a first axis of lanes.
    """

    owners: np.ndarray = array(None, kind="i", low=0)
    contrasts: np.ndarray = array("owners", kind="i", low=0)
    record: Mapping[str, np.ndarray]


@container
class StoredPopulation:
    """A `Population` in a file. It has a few arrays, however many users there are.

    Attributes:
        added: The positions of the experts that came after learning began.
        users: The users' ids, in their order of arrival.
        tallies: Each user's rows, mistakes and offline mistakes.
        met: Whether each user has met each class.
        tables: The lanes.
    """

    options: dict[str, Any]
    columns: Schema
    settings: ensemble.Settings = checked(SETTINGS)
    added: tuple[int, ...]
    classes: list[Id]
    declared: frozenset[Id]
    users: list[Id]
    tallies: np.ndarray = array("users", 3, kind="i", low=(1, 0, 0))
    met: np.ndarray = array("users", "classes", kind="b")
    tables: tuple[LaneTable, ...]

    @functools.cached_property
    def empty(self) -> Population:
        """The population without its users and lanes."""
        return empty_population(self.options, self.columns, self.settings, self.classes, self.added)

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        ids.check_saved("users", self.users)
        check_choice("its method", self.options["method"], METHODS)
        require(set(self.added) < set(range(self.columns.count)), "its added experts do not fit")
        classes = self.declared.union(itertools.compress(self.classes, self.met.sum(0)))
        require(None not in classes and ids.ordered(classes) == self.classes, "its classes differ")
        require((self.tallies <= self.tallies[:, :1]).all(), "a user has more mistakes than rows")
        sizes, keys = (len(self.users) + 1, len(self.empty.contrasts.all)), [np.zeros(0, int)]
        for table in self.tables:
            self.empty.kind.check(table.record, len(table.owners))
            keys.append(np.ravel_multi_index((table.owners, table.contrasts), sizes))
        require(np.diff(np.sort(np.concatenate(keys))).all(), "its lanes repeat")

    def restored(self) -> Population:
        """Return the population that was stored."""
        kind, contrasts = self.empty.kind, self.empty.contrasts.all
        owned: list[dict[Contrast, Lane]] = [{} for _ in range(len(self.users) + 1)]
        for table in self.tables:
            columns = table.owners.tolist(), table.contrasts.tolist(), kind.pack(table.record)
            for owner, at, lane in zip(*columns, strict=True):
                owned[owner][contrasts[at]] = lane
        met = (frozenset(itertools.compress(self.classes, row)) for row in self.met.tolist())
        users = map(User, owned[1:], met, *self.tallies.T.tolist())
        members = ById(zip(self.users, users, strict=True))
        return replace(self.empty, members=members, declared=self.declared, starts=owned[0])
