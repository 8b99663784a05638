"""All that a `PersonalizedEnsemble` knows: the offline model, and every user."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.ensemble.contrasts import outputs as outputs_of
from jaxcl.estimators._columns import Columns
from jaxcl.estimators._limits import check_limit
from jaxcl.estimators.personal import _lanes
from jaxcl.estimators.personal._contrasts import Contrast, Contrasts
from jaxcl.estimators.personal._lanes import Lane
from jaxcl.estimators.personal._recipe import Recipe
from jaxcl.estimators.personal._votes import Votes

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


NOBODY = User()  # who has the offline model's lanes


@dataclass
class Population:
    """Users change in place, since a copy of them all for each row would be slow.

    Work is done on new objects, and `commit` makes it visible all at once.
    """

    recipe: Recipe
    tree: bool
    columns: Columns
    declared: frozenset[Id] = frozenset()
    starts: dict[Contrast, Lane] = field(default_factory=dict)
    users: dict[Id, User] = field(default_factory=dict)
    batches: dict[Id, frozenset[Id]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.recipe = Recipe.from_fields(vars(self.recipe))  # An old pickle's lacks some.
        self.lock = threading.RLock()
        self.options: tuple[Any, ...] = ()  # an estimator's, which last gave this recipe
        self.blank = _lanes.blank(self.recipe)
        self.users_by_class = Counter(label for user in self.users.values() for label in user.met)
        self.contrasts = Contrasts([], self.tree)
        self.contrasts = self.contrasts_of(self.declared.union(self.users_by_class))

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            changing = dict(self.starts), dict(self.users), dict(self.batches)
            return Population, (self.recipe, self.tree, self.columns, self.declared, *changing)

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
        with self.lock:
            return list(itertools.islice(self.users, 2))

    def contrasts_of(self, classes: Iterable[Id]) -> Contrasts:
        """The contrasts that these classes would have."""
        classes = set(classes)
        if classes == self.contrasts.position.keys():
            return self.contrasts
        check_limit(
            "ensemble classes", len(classes), "Are the label column and the votes the right ones?"
        )
        return Contrasts(ids.ordered(classes), self.tree)

    def commit(
        self, changed: Mapping[Id, User | None], declared: frozenset[Id] = frozenset()
    ) -> None:
        """Replace or remove some users."""
        with self.lock:
            classes_may_change = not declared <= self.declared
            for name, user in changed.items():
                met = self.users.get(name, NOBODY).met, (user or NOBODY).met
                if met[0] != met[1]:
                    self.users_by_class.subtract(met[0])
                    self.users_by_class.update(met[1])
                    classes_may_change = True
                if user is None:
                    del self.users[name]
                else:
                    self.users[name] = user
            if classes_may_change:
                self.declared |= declared
                self.contrasts = self.contrasts_of(self.declared.union(+self.users_by_class))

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
        with self.lock:
            contrasts, users = self.contrasts, [self.users.get(name, NOBODY) for name in names]
        result = np.zeros((len(codes), len(contrasts.classes)))
        for rows in self.passes(np.argsort(codes, kind="stable"), contrasts):
            distinct, position = np.unique(codes[rows], return_inverse=True)
            weights = self.weights([users[code] for code in distinct], contrasts)[position]
            outputs = self._outputs(votes, rows, contrasts)
            result[rows] = contrasts.logits(outputs, weights, self.sharpness)
        return contrasts.classes, result

    def learn_offline(self, votes: Votes, label: np.ndarray) -> None:
        """Make the lanes that users start from. `label` holds positions among the classes."""
        contrasts = self.contrasts
        for signs, contrast in zip(contrasts.signs.T, contrasts.all, strict=True):
            agreement = []
            for rows in self.passes(np.flatnonzero(signs[label]), contrasts):
                numbered = votes.among(rows, contrasts.position)
                outputs = outputs_of(numbered, signs[:, None], self.recipe.signed)[:, 0]
                agreement.append(outputs * signs[label[rows], None])
            if agreement:
                self.starts[contrast] = _lanes.start(self.recipe, np.concatenate(agreement))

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
        users = [self.users.get(name, NOBODY) for name in names]
        rounds = [np.arange(len(codes))]
        if len(codes) > len(names):
            rounds = [rows for _, rows in ids.rows_by_code(ids.ranks(codes))]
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
        for index, (user, row, true) in enumerate(zip(users, rows.tolist(), label, strict=True)):
            met.append(user.met.union([contrasts.classes[true]], votes.named_in(row)))
            known = met[-1] | declared
            for column, side in contrasts.sides_of[true]:
                first, second = contrast = contrasts.all[column]
                if known.issuperset(first + second):
                    work.append((index, contrast))
                    agreement.append(side * outputs[index, column])
        taught = self.advanced([(users[index], contrast) for index, contrast in work], agreement)

        # The rows are scored while that runs.
        weights = self.weights([*users, *[NOBODY] * len(users)], contrasts)
        logits = contrasts.logits(outputs, weights.reshape(2, *outputs.shape), self.sharpness)
        wrong, offline_wrong = (logits.argmax(-1) != label).tolist()
        after = []
        for index, user in enumerate(users):
            mistakes = user.mistakes + wrong[index], user.offline_mistakes + offline_wrong[index]
            after.append(User(own[index], met[index], user.rows + 1, *mistakes))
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
