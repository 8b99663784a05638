"""All that a `PersonalizedEnsemble` knows: the offline model, and every user."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.ensemble.contrasts import outputs as outputs_of
from jaxcl.estimators import _ensemble_lanes as _lanes
from jaxcl.estimators._batches import batches_without
from jaxcl.estimators._ensemble_contrasts import Contrast, Contrasts
from jaxcl.estimators._ensemble_lanes import Lane
from jaxcl.estimators._ensemble_ledger import Ledger
from jaxcl.estimators._ensemble_recipe import Recipe
from jaxcl.estimators._ensemble_sizes import check_classes
from jaxcl.tables.schema import Schema
from jaxcl.tables.votes import Votes

NUMBERS_PER_PASS = 2**22  # Bounds rows * experts * contrasts at any one time.


class User(NamedTuple):
    """One user. Learning replaces the whole of it."""

    lanes: Mapping[Contrast, Lane] = {}
    # A row teaches a pair only once this user has met both classes, or the model was told of them.
    # Otherwise one user's new class would change what another's rows do.
    met: frozenset[Id] = frozenset()
    rows: int = 0
    mistakes: int = 0  # made before each row was learned
    offline_mistakes: int = 0
    name: Id = None  # one object, which every batch that taught this user shares


NOBODY = User()  # who has the offline model's lanes


@dataclass(frozen=True)
class Population:
    """It never changes. Learning gives a new one, which shares all that was not touched."""

    recipe: Recipe
    tree: bool
    columns: Schema
    declared: frozenset[Id] = frozenset()
    starts: Mapping[Contrast, Lane] = field(default_factory=dict)
    users: Ledger[User] = field(default_factory=Ledger)
    batches: Ledger[Collection[Id]] = field(default_factory=Ledger)

    def __post_init__(self) -> None:
        if not isinstance(self.users, Ledger):  # A pickle holds dicts, and maybe an old recipe.
            recipe = Recipe.from_fields(vars(self.recipe))
            users = Ledger({name: user._replace(name=name) for name, user in self.users.items()})
            vars(self).update(recipe=recipe, users=users, batches=Ledger(self.batches))

    def __reduce__(self) -> tuple[Any, ...]:
        ledgers = dict(self.users.items()), dict(self.batches.items())
        return Population, (
            self.recipe,
            self.tree,
            self.columns,
            self.declared,
            self.starts,
            *ledgers,
        )

    @functools.cached_property
    def contrasts(self) -> Contrasts:
        """Those of all its classes."""
        return Contrasts(
            ids.ordered(self.declared.union(*(u.met for u in self.users.values()))), self.tree
        )

    @functools.cached_property
    def blank(self) -> Lane:
        """The lane of a contrast that no offline row taught."""
        return _lanes.blank(self.recipe)

    @functools.cached_property
    def passed_options(self) -> list[Any]:
        """The very objects, an estimator's options, that last gave this recipe."""
        return []

    @property
    def classes(self) -> list[Id]:
        """All labels, sorted."""
        return self.contrasts.classes

    @property
    def sharpness(self) -> Any:
        """A score times this is a log-odds."""
        return self.recipe.settings.sharpness

    def some_users(self) -> list[Id]:
        """Enough ids to show their kind: one of any two is not None."""
        return list(itertools.islice(self.users, 2))

    def contrasts_of(self, classes: Iterable[Id]) -> Contrasts:
        """The contrasts that these classes would have."""
        classes = set(classes)
        if classes == self.contrasts.position.keys():
            return self.contrasts
        check_classes(self.recipe, len(classes), self.tree)
        return Contrasts(ids.ordered(classes), self.tree)

    def with_users(
        self, taught: dict[Id, User], declared: frozenset[Id], contrasts: Contrasts, batch_id: Id
    ) -> "Population":
        """The population once a batch has been learned, given what its `contrasts` then are."""
        batches = self.batches
        if batch_id is not None and taught:
            batches = batches.updated({batch_id: tuple(user.name for user in taught.values())})
        fields = self.recipe, self.tree, self.columns, declared, self.starts
        new = Population(*fields, self.users.updated(taught), batches)
        vars(new).update(contrasts=contrasts, blank=self.blank, passed_options=self.passed_options)
        return new

    def without(self, gone: Set[Id]) -> "Population":
        """The population that never met these users."""
        users = dict(self.users.items())
        for name in gone:
            del users[name]
        return replace(
            self, users=Ledger(users), batches=Ledger(batches_without(self.batches, gone))
        )

    def lane(self, user: User, contrast: Contrast) -> Lane:
        """A user's lane, which is the offline one until a row has taught it."""
        return user.lanes.get(contrast) or self.starts.get(contrast, self.blank)

    def weights(self, users: Sequence[User], contrasts: Contrasts) -> np.ndarray:
        """(users, contrasts, experts), and in a signed ensemble the bias after the experts."""
        lanes = [self.lane(user, contrast) for user in users for contrast in contrasts.all]
        shape = len(users), len(contrasts.all), self.recipe.width
        return _lanes.weights(self.recipe, lanes).reshape(shape)

    def _outputs(self, votes: Votes, rows: np.ndarray, contrasts: Contrasts) -> np.ndarray:
        return outputs_of(
            votes.among(rows, contrasts.position), contrasts.signs, self.recipe.signed
        )

    def passes(self, rows: np.ndarray, contrasts: Contrasts) -> list[np.ndarray]:
        """Rows, in pieces that are small enough to expand."""
        length = max(NUMBERS_PER_PASS // (self.recipe.experts * max(len(contrasts.all), 2)), 1)
        return [rows[start : start + length] for start in range(0, len(rows), length)]

    def logits(
        self, votes: Votes, names: list[Id], codes: np.ndarray
    ) -> tuple[list[Id], np.ndarray]:
        """The classes, and each row's logits for them."""
        contrasts, users = self.contrasts, [self.users.get(name, NOBODY) for name in names]
        result = np.zeros((len(codes), len(contrasts.classes)))
        for rows in self.passes(np.argsort(codes, kind="stable"), contrasts):
            distinct, position = np.unique(codes[rows], return_inverse=True)
            weights = self.weights([users[code] for code in distinct], contrasts)[position]
            outputs = self._outputs(votes, rows, contrasts)
            result[rows] = contrasts.logits(outputs, weights, self.sharpness)
        return contrasts.classes, result

    def with_offline_rows(self, votes: Votes, label: np.ndarray) -> "Population":
        """With the lanes that users start from. `label` holds positions among the classes."""
        contrasts, starts = self.contrasts, {}
        for signs, contrast in zip(contrasts.signs.T, contrasts.all, strict=True):
            agreement = []
            for rows in self.passes(np.flatnonzero(signs[label]), contrasts):
                numbered = votes.among(rows, contrasts.position)
                outputs = outputs_of(numbered, signs[:, None], self.recipe.signed)[:, 0]
                agreement.append(outputs * signs[label[rows], None])
            if agreement:
                starts[contrast] = _lanes.start(self.recipe, np.concatenate(agreement))
        return replace(self, starts=starts)

    def taught(
        self,
        votes: Votes,
        label: np.ndarray,
        names: list[Id],
        codes: np.ndarray,
        contrasts: Contrasts,
        declared: frozenset[Id],
    ) -> dict[Id, User]:
        """The users as these rows would leave them. Each round takes the next row of each."""
        users = [self.users.get(name) or User(name=name) for name in names]
        rounds = [np.arange(len(codes))]
        if len(codes) > len(names):
            rounds = [rows for _, rows in rows_by_code(ranks(codes))]
        for rows in rounds:
            for some in self.passes(rows, contrasts):
                whose, true = codes[some].tolist(), label[some].tolist()
                before = [users[code] for code in whose]
                taught = self._round(before, votes, some, true, contrasts, declared)
                for code, user in zip(whose, taught, strict=True):
                    users[code] = user
        return dict(zip(names, users, strict=True))

    def _round(
        self,
        users: list[User],
        votes: Votes,
        rows: np.ndarray,
        label: list[int],
        contrasts: Contrasts,
        declared: frozenset[Id],
    ) -> list[User]:
        outputs = self._outputs(votes, rows, contrasts)
        met, own, work, agreement = [], [dict(user.lanes) for user in users], [], []
        strangers, foreseen = {}, []
        for index, (user, row, true) in enumerate(zip(users, rows.tolist(), label, strict=True)):
            named, its_class = user.met.union(votes.named_in(row)), contrasts.classes[true]
            foreseen.append(its_class in named or its_class in declared)
            met.append(named if its_class in named else named | {its_class})
            known = met[-1] | declared
            if len(known) < len(contrasts.classes):
                strangers[index] = [each not in known for each in contrasts.classes]
            for column, side in contrasts.sides_of[true]:
                first, second = contrast = contrasts.all[column]
                if known.issuperset(first + second):
                    work.append((index, contrast))
                    agreement.append(side * outputs[index, column])
        taught = self.advanced([(users[index], contrast) for index, contrast in work], agreement)

        # The rows are scored while that runs, each among the classes that its user knows.
        weights = self.weights([*users, *[NOBODY] * len(users)], contrasts)
        weights = weights.reshape(2, *outputs.shape)
        logits = contrasts.logits(outputs, weights, self.sharpness, strangers)
        wrong, offline_wrong = ((logits.argmax(-1) != label) | np.logical_not(foreseen)).tolist()
        after = []
        for index, user in enumerate(users):
            mistakes = user.mistakes + wrong[index], user.offline_mistakes + offline_wrong[index]
            after.append(User(own[index], met[index], user.rows + 1, *mistakes, user.name))
        for (index, contrast), lane in zip(work, taught, strict=True):
            own[index][contrast] = lane
        return after

    def advanced(
        self, work: list[tuple[User, Contrast]], agreement: list[np.ndarray] | None
    ) -> Iterator[Lane]:
        """Some users' lanes after `_lanes.advance`."""
        lanes = [self.lane(*each) for each in work]
        starts = [self.lane(NOBODY, contrast) for _, contrast in work]
        return _lanes.advance(self.recipe, lanes, starts, agreement)
