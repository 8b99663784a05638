"""The estimator for each user's own weights."""

import functools
import operator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl.estimators import _ensemble_editing as _editing
from jaxcl.estimators import _ensemble_lanes as _lanes
from jaxcl.estimators import _ensemble_sizes as _sizes
from jaxcl.estimators._base import Estimator, update
from jaxcl.estimators._batches import is_repeat
from jaxcl.estimators._ensemble_contrasts import Contrast, Contrasts
from jaxcl.estimators._ensemble_recipe import Recipe
from jaxcl.estimators.ensemble_state import NOBODY, Population, User
from jaxcl.tables.votes import Votes, read_votes

SHARE_THEM = "Share them among several models."
CHANGED = "the options changed after learning began; only fit can change them"
_options_of = operator.attrgetter(
    *("margin", "prior_share", "window", "contrasts", "method", "max_pivots"),
    *("gate_threshold", "gate_batch", "signed", "settings"),
)


class PersonalizedEnsemble(Estimator):
    """Keeps each user's own weights over a set of experts, and adapts them row by row.

    >>> users = PersonalizedEnsemble()
    >>> votes = [["cat", "dog"], ["dog", "cat"]]
    >>> users = users.partial_fit(votes, ["cat", "dog"], user="ann")
    >>> users = users.partial_fit(votes, ["dog", "cat"], user="bo")
    >>> users.predict([["cat", "dog"]] * 2, user=["ann", "bo"]).tolist()
    ['cat', 'dog']

    Only `fit` can change the options of a model that has learned. Any threads may learn and
    predict.

    Args:
        margin: `"auto"` mixes tableaus of several margins and prior shares with smoother learners,
            by how well each has predicted that user. A number gives one tableau with that margin,
            which at 0 is the published program.
        prior_share: With a number as `margin`: the share in [0, 1) that stays on the weights from
            `fit`. At 0, users start from the tableau of the last rows given to `fit`.
        window: The number of each user's latest rows that a tableau is fitted to.
        contrasts: A learner for all `"pairs"` of classes, or for each node of a `"tree"` over the
            sorted classes, which must then all be known from the start.
        method: As in `ist.init`.
        max_pivots: As in `ist.simulate`.
        gate_threshold: With a number as `margin`, turns on Fast-IST's gate; see `ist.Gate`.
        gate_batch: That gate's batch length.
        vote_classes: For votes that are probabilities: the labels of their last axis. With these
            a model can predict before it has learned, by equal weights.
        signed: Lets weights be negative and have any sum, and gives each contrast a `bias`. That
            helps where some experts are reliably wrong, or where labels come in runs.
        settings: The committee's numbers: an `ensemble.Settings`, or a dict of some of them. A
            model keeps those that it began with, whatever the defaults become.
    """

    signed, settings = False, None  # for pickles from before these options

    __metadata_request__partial_fit = __metadata_request__score = {"user": True}  # noqa: RUF012
    __metadata_request__predict = __metadata_request__predict_proba = {"user": True}  # noqa: RUF012

    def __init__(
        self,
        *,
        margin: float | str = "auto",
        prior_share: float = 0.0,
        window: int = 100,
        contrasts: str = "pairs",
        method: str = "primal",
        max_pivots: int | None = None,
        gate_threshold: int | None = None,
        gate_batch: int = 10,
        vote_classes: Any = None,
        signed: bool = False,
        settings: Any = None,
    ) -> None:
        self.margin = margin
        self.prior_share = prior_share
        self.window = window
        self.contrasts = contrasts
        self.method = method
        self.max_pivots = max_pivots
        self.gate_threshold = gate_threshold
        self.gate_batch = gate_batch
        self.vote_classes = vote_classes
        self.signed = signed
        self.settings = settings

    @update
    def fit(self, votes: Any, y: Any, *, vote_classes: Any = None) -> Self:
        """Start afresh, with the offline model that every new user starts from."""
        read = self._read(votes, vote_classes, None)
        labels, codes = ids.encode_labels(y, len(read.values), self)
        if len(codes) == 0:
            raise ValueError("votes has 0 rows, and fit needs at least one")
        ids.check_kinds("y and votes", labels + read.labels)
        population = self._blank(read, frozenset(labels + read.labels))
        _sizes.check_batch(population.recipe, population.contrasts, read, users=1)
        label = _positions(labels, codes, population.contrasts)
        self._learned = population.with_offline_rows(read, label)
        return self

    @update
    def partial_fit(
        self,
        votes: Any,
        y: Any,
        classes: Any = None,
        user: Any = None,
        *,
        vote_classes: Any = None,
        batch_id: Any = None,
    ) -> Self:
        """Learn rows of any users, each user's in the order given.

        Args:
            votes: (rows, experts) labels, with None or NaN for an abstention; or (rows, experts,
                classes) probabilities. A data frame's columns are matched by name.
            y: The true labels.
            classes: Labels to make known before their rows come. With these and no rows, the model
                can predict.
            user: One id, or one for each row.
            vote_classes: In place of the option of that name.
            batch_id: A batch with an id that was learned before is skipped, with a warning.
        """
        population = self._learned
        if is_repeat(batch_id, population.batches if population else {}):
            return self
        read = self._read(votes, vote_classes, population)
        labels, codes = ids.encode_labels(y, len(read.values), self)
        names, user = ids.encode_owners(user, "user", len(codes))
        declared = frozenset(
            [] if classes is None else ids.encode_labels(classes, len(classes), self)[0]
        )
        if len(codes) == 0 and not declared:
            return self
        named = [*labels, *declared, *read.labels]
        ids.check_kinds("y and votes", named, population.classes if population else ())
        fixed = frozenset(named if self.contrasts == "tree" else ())
        population = population or self._blank(read, fixed)
        if population.tree:
            ids.check_known(
                "class", named, population.classes, ". A tree cannot grow: use contrasts='pairs'."
            )
        ids.check_kinds("user", names, population.some_users())
        newcomers = sum(name not in population.users for name in names)
        check_limit("users", len(population.users) + newcomers, SHARE_THEM)

        contrasts = population.contrasts_of([*population.classes, *(named if names else declared)])
        _sizes.check_batch(population.recipe, contrasts, read, len(names))
        label, told = _positions(labels, codes, contrasts), declared | population.declared
        taught = population.taught(read, label, names, user, contrasts, told)
        batch_id = ids.plain(batch_id, "batch_id")
        self._learned = population.with_users(taught, told, contrasts, batch_id)
        return self

    def predict(self, votes: Any, user: Any = None, *, vote_classes: Any = None) -> np.ndarray:
        """The label of each row. A user never seen gets the offline model, and no state."""
        classes, logits = self._logits(votes, user, vote_classes)
        return ids.as_array(classes)[logits.argmax(1)]

    def predict_proba(
        self, votes: Any, user: Any = None, *, vote_classes: Any = None
    ) -> np.ndarray:
        """Uncalibrated probabilities (rows, `classes_`). The largest is `predict`'s answer.

        Before anything is learned, the columns are `vote_classes`, sorted.
        """
        return softmax(self._logits(votes, user, vote_classes)[1], axis=1)

    def score(self, votes: Any, y: Any, user: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on these rows, which are not learned."""
        return self._accuracy(self.predict(votes, user), y, sample_weight)

    def weights(self, user: Any = None) -> np.ndarray:
        """A user's weights (`contrasts_`, experts); the offline ones for a user never seen."""
        experts, weights = self._weights(user)
        return weights[:, :experts]

    def bias(self, user: Any = None) -> np.ndarray:
        """What is added to a user's score for each of `contrasts_`: zero unless `signed`."""
        experts, weights = self._weights(user)
        return weights[:, experts:].sum(1)

    @update
    def forget(self, *users: Any) -> Self:
        """Drop all that these users taught."""
        population = self._fitted()
        gone = {ids.plain(user, "user"): None for user in users}
        ids.check_known("user", gone, population.users)
        rest = population.without(gone.keys())
        self._learned = rest if rest.classes else None
        return self

    @update
    def reset_experts(self, *experts: Any) -> Self:
        """Turn retrained experts' stored votes into abstentions. Give names or positions."""
        population = self._fitted()
        columns = population.columns
        position = {
            name: index
            for names in (range(columns.count), columns.names or ())
            for index, name in enumerate(names)
        }
        if unknown := [expert for expert in experts if expert not in position]:
            ids.check_known("expert", unknown, columns.names or range(columns.count))
        if experts:
            positions = [position[expert] for expert in experts]
            self._learned = _editing.with_abstentions(population, positions)
        return self

    @update
    def add_experts(self, *experts: Any) -> Self:
        """Add columns after the others, by name. Columns without names may be given by position.

        A new expert has no weight until a user's rows speak for it, so no prediction changes.
        """
        population = self._fitted()
        old = population.columns
        columns = old.extended(experts, "expert")
        check_limit("experts", columns.count, "A pivot's cost grows with them.")
        recipe = replace(population.recipe, experts=columns.count)
        _sizes.check_classes(recipe, len(population.classes), population.tree)
        order = [*range(old.count), *[_editing.NEW] * len(experts)]
        self._learned = _editing.rearranged(population, columns, order)
        return self

    @update
    def merge(self, other: "PersonalizedEnsemble") -> Self:
        """Take in the users of a model with other users, and the same options and offline rows."""
        if not isinstance(other, PersonalizedEnsemble):
            kind = type(other).__name__
            raise TypeError(f"only another PersonalizedEnsemble can be merged, not {kind}")
        ours, theirs = self._learned, other._fitted()
        self._check_options(theirs, "the models have different options or settings")
        if ours is not None:
            ids.check_kinds("the classes", theirs.classes, ours.classes)
            ids.check_kinds("the users", theirs.some_users(), ours.some_users())
            check_limit("users", len(ours.users) + len(theirs.users), SHARE_THEM)
            ours.contrasts_of([*ours.classes, *theirs.classes])  # It refuses too many.
        self._learned = theirs if ours is None else _editing.merged(ours, theirs)
        return self

    def summary(self) -> pd.DataFrame:
        """Each user's `rows`, predict-then-learn `error`, `offline_error` and `status`.

        The status holds `ist.Status` flags.
        """
        population = self._fitted()
        users = population.users

        def status(user: User) -> int:
            flags = _lanes.table(population.recipe, list(user.lanes.values()))["status"]
            return functools.reduce(operator.or_, flags.tolist(), 0)

        rows = [
            (user.rows, user.mistakes / user.rows, user.offline_mistakes / user.rows, status(user))
            for user in users.values()
        ]
        index = pd.Index(list(users), dtype=object, name="user")
        return pd.DataFrame(rows, index, ["rows", "error", "offline_error", "status"])

    @property
    def users_(self) -> list[Id]:
        """The users that have been learned from, in order of arrival."""
        return list(self._fitted().users)

    @property
    def contrasts_(self) -> list[Contrast]:
        """For each row of `weights`: the classes on its first side, and those on its second."""
        return list(self._fitted().contrasts.all)

    def _weights(self, user: Any) -> tuple[int, np.ndarray]:
        population = self._fitted()
        name = ids.plain(user, "user")
        ids.check_kinds("user", [name], population.some_users())
        weights = population.weights([population.users.get(name, NOBODY)], population.contrasts)
        return population.recipe.experts, weights[0]

    def _blank(self, votes: Votes, declared: frozenset[Id]) -> Population:
        recipe = Recipe.of(self, votes.columns.count, None)
        _sizes.check_classes(recipe, len(declared), self.contrasts == "tree")
        return Population(recipe, self.contrasts == "tree", votes.columns, declared)

    def _check(self) -> None:
        if self._learned:
            self._check_options(self._learned)

    def _check_options(self, population: Population, complaint: str = CHANGED) -> None:
        own, given = population.recipe, _options_of(self)
        passed = population.passed_options
        if passed and all(map(operator.is_, given, passed)) and not isinstance(self.settings, dict):
            return
        options = Recipe.of(self, own.experts, own), self.contrasts == "tree"
        if options != (own, population.tree):
            raise ValueError(complaint)
        passed[:] = given

    def _read(self, votes: Any, vote_classes: Any, population: Population | None) -> Votes:
        vote_classes = self.vote_classes if vote_classes is None else vote_classes
        read = read_votes(votes, vote_classes, population.columns if population else None)
        if population:
            self._check_options(population)
        return read

    def _logits(self, votes: Any, user: Any, vote_classes: Any) -> tuple[list[Id], np.ndarray]:
        vote_classes = self.vote_classes if vote_classes is None else vote_classes
        population = self._fitted() if vote_classes is None else self._learned
        read = self._read(votes, vote_classes, population)
        if population is None:
            classes, _ = ids.encode(vote_classes, "vote_classes", len(vote_classes))
            population = self._blank(read, frozenset(classes))
        names, codes = ids.encode_owners(user, "user", len(read.values))
        ids.check_kinds("votes", read.labels, population.classes)
        ids.check_kinds("user", names, population.some_users())
        return population.logits(read, names, codes)


def _positions(labels: list[Id], codes: np.ndarray, contrasts: Contrasts) -> np.ndarray:
    return np.array([contrasts.position[label] for label in labels])[codes]
