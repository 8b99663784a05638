"""`PersonalizedEnsemble`, the estimator that learns each user's own weights over some experts."""

from typing import Any, Self

import numpy as np
from scipy.special import softmax

from jaxcl._core.checks import BOOLEAN, NONE, number, one_of, whole
from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.notices import OneExpertWarning, warn
from jaxcl.ensemble.contrasts import KINDS
from jaxcl.ensemble.records import NEW
from jaxcl.estimators import ensemble_state, ensemble_updates
from jaxcl.estimators.base import BaseClassifier, update
from jaxcl.estimators.ensemble_state import NEWCOMER, SETTINGS, Contrast, Population, User
from jaxcl.estimators.options import checked_options, option, with_options
from jaxcl.estimators.per_id import PerIdEstimator
from jaxcl.ist.methods import METHODS
from jaxcl.tables.batch import read_batch
from jaxcl.tables.votes import ExpertVotes, read_votes

ONE_EXPERT = (
    "With one expert, these rows cannot change any prediction: its weight is always 1. "
    "To correct a single model, use PersonalizedClassifier. Or add more experts."
)


@with_options
class PersonalizedEnsemble(BaseClassifier, PerIdEstimator):
    """Keeps each user's own weights over a set of experts, and adapts them row by row.

    An *expert* is a classifier that was trained offline. Its prediction for a row is its *vote*.
    The classes are split into two-sided *contrasts*, and a user has weights for each contrast.

    Once a model has learned, only `fit` can change its options. Any threads may learn and predict.

    `summary()` has these columns for each user: their number of `rows`; the `error` of predicting
    each row just before it was learned; the offline model's `offline_error` on the same rows; and
    a `status` of `ist.Status` flags.

    Args:
        margin: The default, `"auto"`, uses a committee. It mixes several tableaus with smoother
            learners, by how well each has predicted that user. A number in [0, 1] gives one
            tableau with that margin. At 0 that is the published program.
        prior_share: With a number as `margin`: the share in [0, 1) of a user's weights that stays
            on the weights from `fit`. At the default, 0, users start from the tableau of the last
            rows given to `fit`.
        window: The number of each user's latest rows that a tableau is fitted to. Default 100.
        contrasts: `"pairs"` (the default) has a contrast for each pair of classes. `"tree"` has one
            for each node of a binary tree over the sorted classes, which must all be known from
            the start.
        method: How a tableau pivots, as in `ist.init`. Default `"primal"`.
        max_pivots: The most pivots that one row may take. The default, None, sets no limit.
        gate_threshold: With a number as `margin`, this turns on Fast-IST's gate: see `ist.Gate`.
        gate_batch: The length of that gate's batches. Default 10.
        vote_classes: For votes that are probabilities, the labels of their last axis. With these,
            a model can predict by equal weights before it has learned anything.
        signed: If true, weights may be negative and have any sum, and each contrast has a `bias`.
            That helps where some experts are reliably wrong, and where labels come in runs.
        settings: The committee's numbers: an `ensemble.Settings`, or a dict of some of its fields.
            With None, a model keeps the numbers that it began with, even if the defaults change.

    Example:
        Ann's labels follow the first expert, and Bo's follow the second.

        >>> users = PersonalizedEnsemble()
        >>> votes = [["cat", "dog"], ["dog", "cat"]]
        >>> users = users.partial_fit(votes, ["cat", "dog"], user="ann")
        >>> users = users.partial_fit(votes, ["dog", "cat"], user="bo")
        >>> users.predict([["cat", "dog"]] * 2, user=["ann", "bo"]).tolist()
        ['cat', 'dog']
    """

    margin: float | str = option("auto", one_of("auto") | number("[0, 1]"))
    prior_share: float = option(0.0, number("[0, 1)"))
    window: int = option(100, whole(1))
    contrasts: str = option("pairs", one_of(*KINDS))
    method: str = option("primal", one_of(*METHODS))
    max_pivots: int | None = option(None, whole(0) | NONE)
    gate_threshold: int | None = option(None, whole(0) | NONE)
    gate_batch: int = option(10, whole(1))
    vote_classes: Any = option(None)
    signed: bool = option(False, BOOLEAN)
    settings: Any = option(None, SETTINGS | NONE)

    _free_options = ("vote_classes", "settings")
    _summary = ("rows", "error", "offline_error", "status")

    __metadata_request__partial_fit = __metadata_request__score = {"user": True}  # noqa: RUF012
    __metadata_request__predict = __metadata_request__predict_proba = {"user": True}  # noqa: RUF012

    def check(self, state: Population | None) -> None:
        """Refuse options that contradict each other, or those that `state` was learned with."""
        if self.margin == "auto" and (self.prior_share or self.gate_threshold is not None):
            raise ValueError("prior_share and gate_threshold need a number as margin, not 'auto'")
        if self.margin != "auto" and (self.signed or self.settings is not None):
            raise ValueError("signed and settings are the committee's, and need margin='auto'")
        if state is not None and self.settings is not None:
            self.check_unchanged(settings=state.kind.settings)
        super().check(state)

    @update
    def fit(self, votes: Any, y: Any, *, vote_classes: Any = None) -> Self:
        """Start afresh, and learn the offline model that every new user starts from.

        Args:
            votes: The experts' votes on some offline rows, as in `partial_fit`.
            y: The rows' true labels.
            vote_classes: Overrides the option of that name.

        Returns:
            This model, with no users.
        """
        options, _, batches = self._to_learn(afresh=True)
        read = options._read_votes(votes, vote_classes, None)
        batch = read_batch(self, len(read.values), y)
        if len(read.values) == 0:
            raise ValueError("votes has 0 rows, and fit needs at least one")
        ids.check_kinds("y and votes", batch.labels + read.labels)
        state = options._empty(read, batch.labels + read.labels)
        return self._commit(ensemble_updates.with_offline_rows(state, read, batch), batches)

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
        """Learn rows of any users. Each user's rows are learned in the order given.

        Args:
            votes: Labels (rows, experts), with None or NaN where an expert abstains; or
                probabilities (rows, experts, classes). A data frame's columns are matched by name.
            y: The rows' true labels.
            classes: Labels to make known before their rows come. Given these and no rows, the
                model can already predict.
            user: One id for all the rows, or one for each.
            vote_classes: Overrides the option of that name.
            batch_id: An id for this batch. If it was learned before, the batch is skipped with a
                warning.

        Returns:
            This model.
        """
        if self._is_repeat(batch_id):
            return self
        options, state, batches = self._to_learn()
        read = options._read_votes(votes, vote_classes, state)
        batch = read_batch(self, len(read.values), y, classes=classes, role="user", owners=user)
        if not batch.labels and not batch.declared:
            return self
        named, is_tree = batch.labels + batch.declared + read.labels, options.contrasts == "tree"
        ids.check_kinds("y and votes", named, state.classes if state else ())
        state = state or options._empty(read, named if is_tree else [])
        if is_tree:
            advice = ". A tree cannot grow: use contrasts='pairs'."
            ids.check_known("class", named, state.classes, advice)
        ids.check_kinds("user", batch.owners, state.members.examples())
        self._check_room(state, batch.owners)

        every_class = {*state.classes, *(named if batch.labels else batch.declared)}
        state = state.with_classes(every_class, state.declared.union(batch.declared))
        if batch.labels and state.columns.count == 1 and not options.signed:
            warn(OneExpertWarning(ONE_EXPERT))
        taught = ensemble_updates.taught(state, read, batch)
        return self._commit_members(state, taught, batches, batch_id)

    def predict(self, votes: Any, user: Any = None, *, vote_classes: Any = None) -> np.ndarray:
        """Predict each row's label by its user's weights. This changes nothing.

        Args:
            votes: The experts' votes, as in `partial_fit`.
            user: One id, or one for each row. A user who is not known gets the offline model.
            vote_classes: Overrides the option of that name.

        Returns:
            The labels (rows,).
        """
        classes, logits = self._logits(votes, user, vote_classes)
        return ids.as_array(classes)[logits.argmax(1)]

    def predict_proba(
        self, votes: Any, user: Any = None, *, vote_classes: Any = None
    ) -> np.ndarray:
        """Give each class a probability, which is not calibrated. The arguments are `predict`'s.

        Returns:
            Probabilities (rows, classes), in the order of `classes_`. Before anything is learned,
            the columns are `vote_classes`, sorted. The largest in a row is `predict`'s answer.
        """
        return softmax(self._logits(votes, user, vote_classes)[1], axis=1)

    def score(self, votes: Any, y: Any, user: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict` on some rows, which are not learned.

        Args:
            votes: The experts' votes, as in `partial_fit`.
            y: The rows' true labels.
            user: One id, or one for each row.
            sample_weight: How much each row counts. By default all count equally.
        """
        return self._accuracy(self.predict(votes, user), y, sample_weight)

    def weights(self, user: Any = None) -> np.ndarray:
        """Return a user's weights (contrasts, experts). `contrasts_` describes the rows.

        Args:
            user: An id. A user who is not known gets the offline model's weights.
        """
        return self._weights_and_bias(user)[0]

    def bias(self, user: Any = None) -> np.ndarray:
        """Return what is added to a user's score in each contrast. It is zero unless `signed`.

        Args:
            user: An id. A user who is not known gets the offline model's bias.
        """
        return self._weights_and_bias(user)[1].sum(1)

    @update
    def reset_experts(self, *experts: Any) -> Self:
        """Turn the stored votes of some experts into abstentions, after they were retrained.

        Args:
            *experts: Their names or positions.

        Returns:
            This model.
        """
        state = self.state_
        headings = state.columns.headings
        position = positions(range(len(headings))) | positions(headings)
        ids.check_known("expert", [x for x in experts if x not in position], headings)
        if experts:
            state = ensemble_updates.with_abstentions(state, [position[x] for x in experts])
        return self._commit(state, self.batches_)

    @update
    def add_experts(self, *experts: Any) -> Self:
        """Add experts, whose columns come after the others.

        A new expert has no weight until a user's rows speak for it, so no prediction changes.

        Args:
            *experts: Their names. If the columns have no names, their positions will do.

        Returns:
            This model.
        """
        state = self.state_
        columns = state.columns.extended(experts, "expert")
        order = [*range(state.columns.count), *[NEW] * len(experts)]
        return self._commit(ensemble_updates.rearranged(state, columns, order), self.batches_)

    @property
    def users_(self) -> list[Id]:
        """The users whose rows have been learned, in their order of arrival."""
        return list(self.state_.members)

    @property
    def contrasts_(self) -> list[Contrast]:
        """For each row of `weights`: the classes on its first side, and those on its second."""
        return list(self.state_.contrasts.all)

    def _read_votes(self, votes: Any, vote_classes: Any, state: Population | None) -> ExpertVotes:
        vote_classes = self.vote_classes if vote_classes is None else vote_classes
        return read_votes(votes, vote_classes, state.columns if state else None)

    def _empty(self, votes: ExpertVotes, classes: list[Id]) -> Population:
        settings = self.settings or SETTINGS.check("settings", {})
        options = self._fixed_options()
        return ensemble_state.empty_population(options, votes.columns, settings, classes)

    def _weights_and_bias(self, user: Any) -> list[np.ndarray]:
        state = self.state_
        names, _ = self._read_ids(state, ids.plain(user, "user"), 1)
        [weights] = state.weights(state.members.get_each(names, NEWCOMER))
        return np.split(weights, [state.columns.count], axis=1)

    def _logits(self, votes: Any, user: Any, vote_classes: Any) -> tuple[list[Id], np.ndarray]:
        """Return the classes, and each row's logits for them."""
        vote_classes = self.vote_classes if vote_classes is None else vote_classes
        if self._learned is None and vote_classes is not None:
            read = self._read_votes(votes, vote_classes, None)
            classes, _ = ids.encode(vote_classes, "vote_classes", len(vote_classes))
            state = checked_options(self, None)._empty(read, classes)
        else:
            state = self._to_predict()[1].state
            read = self._read_votes(votes, vote_classes, state)
        ids.check_kinds("votes", read.labels, state.classes)
        return state.classes, state.logits(read, *self._read_ids(state, user, len(read.values)))

    def _summarise(self, state: Population, member: User) -> list[Any]:
        errors = member.mistakes / member.rows, member.offline_mistakes / member.rows
        return [member.rows, *errors, state.kind.status(member.lanes.values())]

    def _after_forgetting(self, state: Population) -> Population | None:
        classes, users = set(state.declared), iter(state.members.values())
        while len(classes) < len(state.classes) and (user := next(users, None)):
            classes |= user.met
        return state.with_classes(classes, state.declared) if classes else None

    _aligned = staticmethod(ensemble_updates.aligned)
