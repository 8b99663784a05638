"""All that a `PersonalizedEnsemble` has learned, how it learns more, and how it is saved.

A *lane* is one user's learner for one contrast: see `jaxcl.ensemble.lanes`. Nothing here ever
changes. Learning makes new users, which share all the lanes that were not touched.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from jaxcl import ensemble, ist
from jaxcl._core.checks import format_bytes, number, require, settings_of, several
from jaxcl._core.codes import positions, ranks, rows_by_code
from jaxcl._core.containers import array, checked, container
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import LIMITS, WouldNotFitError, check_limit
from jaxcl.ensemble.contrasts import ContrastTable, outputs
from jaxcl.ensemble.lanes import Lane, LaneKind, shared_kind
from jaxcl.estimators.by_id import ById, Roster
from jaxcl.tables.schema import Schema
from jaxcl.tables.votes import ExpertVotes

Contrast = tuple[tuple[Id, ...], tuple[Id, ...]]  # the classes on each side

NUMBERS_PER_PASS = 2**22  # a bound on the rows * experts * contrasts that are held at one time
LANE_OVERHEAD = 100  # bytes of Python's own for each lane
FEW_BYTES = 2**26  # For less than this, the system is not asked how much memory is free.
SMALLER = "Use a smaller window, fewer experts, or contrasts='tree'."

SHARE, POSITIVE = number("[0, 1]"), number("(0, inf)")
SETTINGS = settings_of(
    ensemble.Settings,
    margins=several(SHARE),
    prior_shares=several(number("[0, 1)")),
    least_averaging_rate=SHARE,
    rates=several(POSITIVE),
    slope=POSITIVE,
    signed_rates=several(POSITIVE),
    signed_prior_shares=several(SHARE),
    trust=number("[0, inf)"),
    memory=SHARE,
    sharpness=POSITIVE,
)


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

    lanes: Mapping[Contrast, Lane]
    met: frozenset[Id] = frozenset()
    rows: int = 0
    mistakes: int = 0
    offline_mistakes: int = 0


NEWCOMER = User({})


def lane_kind(options: Mapping[str, Any], settings: ensemble.Settings, experts: int) -> LaneKind:
    """Return the kind of lane that an ensemble's checked options ask for."""
    check_limit("window", options["window"], "A pivot's cost grows with it.")
    check_limit("experts", experts, "Are the columns all votes?")
    shared = {name: options[name] for name in ("window", "max_pivots", "method")}
    sizes = experts, options["window"], options["signed"]
    if options["margin"] == "auto":
        return shared_kind(settings.committee(options["signed"], **shared), *sizes)
    threshold = options["gate_threshold"]
    gate = None if threshold is None else ist.Gate(options["gate_batch"], float(threshold))
    tableau = ensemble.Tableau(options["margin"], options["prior_share"], gate, **shared)
    return shared_kind(tableau, *sizes)


def check_classes(kind: LaneKind, classes: int, contrasts: str) -> None:
    """Refuse a number of classes for which one user would be too large."""
    check_limit("ensemble classes", classes, "Are the label column and the votes the right ones?")
    lanes = classes - 1 if contrasts == "tree" else classes * (classes - 1) // 2
    needed, most = lanes * (kind.lane_bytes(soft=False) + LANE_OVERHEAD), LIMITS["bytes of a user"]
    if needed > most:
        raise WouldNotFitError(
            f"each user would need {format_bytes(needed)} for {lanes:,} contrasts of "
            f"{kind.experts:,} experts, more than the limit of {format_bytes(most)}. {SMALLER}"
        )


@container
class Population(Roster):
    """The users, as the roster's members, and all that they share.

    Attributes:
        columns: The experts.
        settings: The committee's numbers.
        kind: What reads and teaches the lanes.
        contrasts: The contrasts of all classes that were declared, or that any user has met.
        declared: The classes that `fit` or `classes=` made known.
        starts: The offline model: the lane that users start from, for each contrast of `fit`.
        blank: The lane that they start from for any other contrast.
    """

    columns: Schema
    settings: ensemble.Settings
    kind: LaneKind
    contrasts: ContrastTable
    declared: frozenset[Id]
    starts: Mapping[Contrast, Lane]
    blank: Lane

    @staticmethod
    def empty(
        options: dict[str, Any], settings: ensemble.Settings, columns: Schema, classes: list[Id]
    ) -> "Population":
        """Return a population with no users and equal weights, in which `classes` are declared."""
        kind, declared = lane_kind(options, settings, columns.count), frozenset(classes)
        check_classes(kind, len(declared), options["contrasts"])
        contrasts = ContrastTable(ids.ordered(declared), options["contrasts"])
        shared: Any = settings, kind, contrasts, declared, {}, kind.blank()
        return Population(options, columns, ById(), *shared)

    @property
    def classes(self) -> list[Id]:
        """All the labels, sorted."""
        return self.contrasts.classes

    def with_classes(self, classes: Collection[Id], declared: frozenset[Id]) -> "Population":
        """Return a population that has just these classes, of which some are declared."""
        if self.contrasts.position.keys() == classes and declared == self.declared:
            return self
        check_classes(self.kind, len(classes), self.options["contrasts"])
        contrasts = ContrastTable(ids.ordered(classes), self.options["contrasts"])
        return replace(self, contrasts=contrasts, declared=declared)

    def check_memory(self, votes: ExpertVotes, users: int) -> None:
        """Refuse a batch whose new lanes would not fit in memory beside the old ones."""
        lanes = len(votes.values) * max(map(len, self.contrasts.of_class))
        lanes = min(lanes, users * len(self.contrasts.all))
        needed = lanes * (self.kind.lane_bytes(soft=votes.values.ndim == 3) + LANE_OVERHEAD)
        if needed > FEW_BYTES and needed > (free := psutil.virtual_memory().available):
            raise WouldNotFitError(
                f"these {users:,} users would need {format_bytes(needed)}, and the machine has "
                f"{format_bytes(free)} free. {SMALLER}"
            )

    def lane(self, user: User, contrast: Contrast) -> Lane:
        """Return a user's lane. It is the offline model's until a row has taught it."""
        return user.lanes.get(contrast) or self.starts.get(contrast, self.blank)

    def weights(self, users: Sequence[User]) -> np.ndarray:
        """Return the weights (users, contrasts, experts), followed by the bias if there is one."""
        starts = [(each, self.starts.get(each, self.blank)) for each in self.contrasts.all]
        weights = self.kind.weights([user.lanes.get(*each) for user in users for each in starts])
        return weights.reshape(len(users), len(starts), weights.shape[1])

    def weights_of(self, user: Any) -> np.ndarray:
        """Return the `weights` of one user, by id. An unknown user gets the offline ones."""
        name = ids.plain(user, "user")
        ids.check_kinds("user", [name], self.members.examples())
        return self.weights(self.members.get_each([name], NEWCOMER))[0]

    def logits(self, votes: ExpertVotes, names: list[Id], codes: np.ndarray) -> np.ndarray:
        """Return the logits (rows, classes). `codes` holds each row's position among `names`."""
        users = self.members.get_each(names, NEWCOMER)
        logits = np.zeros((len(codes), len(self.classes)))
        for rows in self._passes(np.argsort(codes, kind="stable")):
            whose = codes[rows]  # They are sorted, so these users stand side by side.
            weights = self.weights(users[whose[0] : whose[-1] + 1])[whose - whose[0]]
            logits[rows] = self.contrasts.logits(self._odds(self._outputs(votes, rows), weights))
        return logits

    def with_offline_rows(self, votes: ExpertVotes, y: np.ndarray) -> "Population":
        """Return a population whose users start from these rows. `y` holds class positions."""
        starts = {}
        for at, contrast in enumerate(self.contrasts.all):
            sides = self.contrasts.signs[y, at, None]
            agreements = [
                self._outputs(votes, rows, [at])[:, 0] * sides[rows]
                for rows in self._passes(np.flatnonzero(sides))
            ]
            if agreements:
                rows = np.concatenate(agreements)
                starts[contrast] = self.kind.from_offline_rows(self.blank, rows, self.settings)
        return replace(self, starts=starts)

    def taught(
        self, votes: ExpertVotes, y: np.ndarray, names: list[Id], codes: np.ndarray
    ) -> dict[Id, User]:
        """Return the users as these rows would leave them. `y` holds class positions.

        The rows are learned in rounds, each of which takes the next row of every user.
        """
        users, rounds = self.members.get_each(names, NEWCOMER), [np.arange(len(codes))]
        if len(codes) > len(names):
            rounds = [rows for _, rows in rows_by_code(ranks(codes))]
        for rows in itertools.chain.from_iterable(map(self._passes, rounds)):
            whose = codes[rows].tolist()
            after = self._after_one_row([users[x] for x in whose], votes, rows, y[rows].tolist())
            for code, user in zip(whose, after, strict=True):
                users[code] = user
        return dict(zip(names, users, strict=True))

    def advanced(self, work: list[tuple[User, Contrast]], rows: Any) -> Iterator[Lane]:
        """Return what `LaneKind.advance` makes of some users' lanes."""
        starts = [self.lane(NEWCOMER, contrast) for _, contrast in work]
        return self.kind.advance([self.lane(*each) for each in work], starts, rows)

    def stored(self) -> "StoredPopulation":
        """Return the same population as a few named arrays, which is how it is saved."""
        users, groups = dict(self.members.items()), defaultdict(list)
        number = positions(self.contrasts.all)
        for owner, lanes in enumerate([self.starts, *(user.lanes for user in users.values())]):
            for contrast, lane in lanes.items():
                groups[len(lane)].append((owner, number[contrast], lane))
        tables = []
        for _, group in sorted(groups.items()):
            owners, contrasts, packed = zip(*group, strict=True)
            record = self.kind.unpack(packed)
            tables.append(LaneTable(np.array(owners), np.array(contrasts), record))
        tallies = [n for x in users.values() for n in (x.rows, x.mistakes, x.offline_mistakes)]
        met = [label in user.met for user in users.values() for label in self.contrasts.classes]
        return StoredPopulation(
            *(self.options, self.columns, self.settings, self.classes, self.declared, list(users)),
            tallies=np.array(tallies, np.int64).reshape(-1, 3),
            met=np.array(met, bool).reshape(-1, len(self.classes)),
            tables=tuple(tables),
            blank=self.kind.unpack([self.blank]),
        )

    def _after_one_row(
        self, users: list[User], votes: ExpertVotes, rows: np.ndarray, y: list[int]
    ) -> list[User]:
        """Teach each of some different users one row, and count their mistakes on it."""
        contrasts, outputs = self.contrasts, self._outputs(votes, rows)
        met, expected, owners, work, agreements = [], [], [], [], []
        absent = None  # For each row, the classes that its user does not know, if there are any.
        for at, (user, row, label) in enumerate(zip(users, rows.tolist(), y, strict=True)):
            named, true_class = user.met.union(votes.named_in(row)), contrasts.classes[label]
            # A class that is new to this user could not have been predicted, so no answer is right.
            expected.append(label if true_class in named or true_class in self.declared else -1)
            met.append(named if true_class in named else named | {true_class})
            known = met[at] | self.declared
            if len(known) < len(contrasts.classes):
                absent = np.zeros((len(y), len(self.classes)), bool) if absent is None else absent
                absent[at] = [each not in known for each in contrasts.classes]
            for column in contrasts.of_class[label]:
                first, second = contrast = contrasts.all[column]
                if known.issuperset(first + second):
                    owners.append(at)
                    work.append((user, contrast))
                    agreements.append(contrasts.signs[label, column] * outputs[at, column])
        new_lanes = self.advanced(work, agreements)

        # While that runs, the users' old weights and the offline ones predict the rows.
        weights = self.weights([*users, *[NEWCOMER] * len(users)]).reshape(2, *outputs.shape)
        logits = contrasts.logits(self._odds(outputs, weights), absent)
        wrong, offline_wrong = (logits.argmax(-1) != expected).tolist()

        lanes, after = [dict(user.lanes) for user in users], []
        for at, (_, contrast), lane in zip(owners, work, new_lanes, strict=True):
            lanes[at][contrast] = lane
        for at, user in enumerate(users):
            mistakes = user.mistakes + wrong[at], user.offline_mistakes + offline_wrong[at]
            after.append(User(lanes[at], met[at], user.rows + 1, *mistakes))
        return after

    def _outputs(self, votes: ExpertVotes, rows: np.ndarray, some: Any = slice(None)) -> np.ndarray:
        """Return the experts' outputs (rows, contrasts, experts) for all contrasts, or `some`."""
        numbered = votes.numbered(rows, self.contrasts.position)
        return outputs(numbered, self.contrasts.signs[:, some], self.kind.signed)

    def _odds(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.settings.sharpness * np.add.reduce(outputs * weights, -1, float)

    def _passes(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split rows into pieces that are small enough for their outputs to be held at once."""
        length = max(NUMBERS_PER_PASS // (self.kind.experts * max(len(self.contrasts.all), 2)), 1)
        return [rows[start : start + length] for start in range(0, len(rows), length)]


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
        users: The users' ids, in their order of arrival.
        tallies: Each user's rows, mistakes and offline mistakes.
        met: Whether each user has met each class.
        tables: All the lanes but the blank one.
    """

    options: dict[str, Any]
    columns: Schema
    settings: ensemble.Settings = checked(SETTINGS)
    classes: list[Id]
    declared: frozenset[Id]
    users: list[Id]
    tallies: np.ndarray = array("users", 3, kind="i", low=(1, 0, 0))
    met: np.ndarray = array("users", "classes", kind="b")
    tables: tuple[LaneTable, ...]
    blank: Mapping[str, np.ndarray]

    @functools.cached_property
    def kind(self) -> LaneKind:
        """The kind of its lanes."""
        return lane_kind(self.options, self.settings, self.columns.count)

    @functools.cached_property
    def contrasts(self) -> ContrastTable:
        """The contrasts of its classes."""
        return ContrastTable(self.classes, self.options["contrasts"])

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        ids.check_saved("users", self.users)
        classes = self.declared.union(self.classes[at] for at in np.flatnonzero(self.met.any(0)))
        require(None not in classes and ids.ordered(classes) == self.classes, "its classes differ")
        check_classes(self.kind, len(classes), self.options["contrasts"])
        require((self.tallies <= self.tallies[:, :1]).all(), "a user has more mistakes than rows")
        self.kind.check(self.blank, 1)
        sizes, keys = (len(self.users) + 1, len(self.contrasts.all)), [np.zeros(0, int)]
        for table in self.tables:
            self.kind.check(table.record, len(table.owners))
            keys.append(np.ravel_multi_index((table.owners, table.contrasts), sizes))
        require(np.diff(np.sort(np.concatenate(keys))).all(), "its lanes repeat")

    def restored(self) -> Population:
        """Return the population that was stored."""
        owned: list[dict[Contrast, Lane]] = [{} for _ in range(len(self.users) + 1)]
        for table in self.tables:
            columns = table.owners.tolist(), table.contrasts.tolist(), self.kind.pack(table.record)
            for owner, at, lane in zip(*columns, strict=True):
                owned[owner][self.contrasts.all[at]] = lane
        met = (frozenset(itertools.compress(self.classes, row)) for row in self.met.tolist())
        users = map(User, owned[1:], met, *self.tallies.T.tolist())
        [blank] = self.kind.pack(self.blank)
        shared = self.settings, self.kind, self.contrasts, self.declared, owned[0], blank
        members = ById(zip(self.users, users, strict=True))
        return Population(self.options, self.columns, members, *shared)
