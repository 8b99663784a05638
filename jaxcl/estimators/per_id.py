"""The base of estimators that keep a separate state for each user or series."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl.estimators.base import Estimator, update
from jaxcl.estimators.learned import BatchLog


class PerIdEstimator(Estimator):
    """An estimator whose state is a `Roster`, with one *member* for each id.

    It provides `forget`, `merge`, `summary`, batch ids and files, and refuses options that have
    changed since learning began. A subclass declares its options, and writes `partial_fit` and
    `predict`. docs/architecture.md has a whole example. A subclass may also set:

    - `_role`: what an id stands for, in messages and in `summary`.
    - `_free_options`: the options that may change after learning has begun.
    - `_summary`: the columns of `summary`. By default each is an attribute of the member.
    """

    _role: ClassVar[str] = "user"
    _free_options: ClassVar[tuple[str, ...]] = ()
    _summary: ClassVar[tuple[str, ...]] = ()

    def check(self, state: Any) -> None:
        """Refuse options that differ from those that `state` was learned with."""
        if state is not None:
            self.check_unchanged(**state.options)

    @update
    def forget(self, *names: Any) -> Self:
        """Drop everything that some users or series taught.

        Args:
            *names: Their ids. If any is unknown, nothing is dropped.

        Returns:
            This model. It is now as if their rows had never come.
        """
        state, gone = self.state_, dict.fromkeys(ids.plain(name, self._role) for name in names)
        ids.check_known(self._role, gone, state.members)
        state = self._after_forgetting(replace(state, members=state.members.without(gone)))
        return self._commit(state, self.batches_.forgetting(gone.keys()))

    @update
    def merge(self, other: Self) -> Self:
        """Take in all the users or series of another model, just as they are.

        Args:
            other: A model with the same options and columns, and no id in common with this one.
                If `fit` was used, both must have had the same rows. `other` is not changed.

        Returns:
            This model.
        """
        learned = self._learned_by(other)
        (options, ours, batches), theirs = self._to_learn(), learned.state
        try:
            options.check(theirs)
        except ValueError as error:
            raise ValueError(f"the models have different options or settings: {error}") from None
        if ours is None:
            return self._commit_merge(other, theirs, learned.batches)
        role, examples = self._role, theirs.members.examples()
        ids.check_kinds(f"the {role.removesuffix('s')}s", examples, ours.members.examples())
        ours, theirs = self._aligned(ours, theirs)
        if both := [name for name in theirs.members if name in ours.members]:
            names = ids.listing(both)
            raise ValueError(f"both models have {role} {names}. Forget them in one of the two.")
        self._check_room(ours, theirs.members)
        state = replace(ours, members=ours.members.updated(theirs.members))
        return self._commit_merge(other, state, batches.merged(learned.batches))

    def summary(self) -> pd.DataFrame:
        """Return a table with a row for each user or series, in their order of arrival.

        The estimator's own docstring describes the columns.
        """
        state = self.state_
        rows = [self._summarise(state, member) for member in state.members.values()]
        index = pd.Index(list(state.members), dtype=object, name=self._role)
        return pd.DataFrame(rows, index, list(self._summary))

    @classmethod
    def from_snapshot(cls, options: Any, learned: Any) -> Self:
        """Return the model whose `snapshot` this is, if the options in its state are sound."""
        if learned is not None:
            cls(**learned.state.options)._to_learn(afresh=True)
            taught = set().union(*learned.batches.values())
            ids.check_known(f"{cls._role} in a batch:", taught, learned.state.members)
        return super().from_snapshot(options, learned)

    # What subclasses call.

    def _fixed_options(self) -> dict[str, Any]:
        """Return the options to record in a new `Roster`. Call it on the checked options."""
        names = (name for name in self._constraints if name not in self._free_options)
        return {name: getattr(self, name) for name in names}

    def _read_ids(self, state: Any, given: Any, rows: int) -> tuple[list[Id], np.ndarray]:
        """Return the distinct ids of some rows, and each row's position among them."""
        return ids.encode_owners(given, self._role, rows, state.members.examples())

    def _check_room(self, state: Any, names: Any) -> None:
        """Refuse these ids if the model would then hold too many. Call it before the work."""
        if newcomers := sum(name not in state.members for name in names):
            check_limit("users", len(state.members) + newcomers, "Share them among several models.")

    def _commit_members(
        self, state: Any, taught: dict[Id, Any], batches: BatchLog, batch_id: Any
    ) -> Self:
        """End a `partial_fit`: store the members that it taught, and the id of its batch."""
        state = replace(state, members=state.members.updated(taught))
        return self._commit_batch(state, batches, batch_id, state.members.own(taught))

    # What subclasses may override.

    def _summarise(self, state: Any, member: Any) -> list[Any]:
        """Return a member's row of `summary`."""
        return [getattr(member, name) for name in self._summary]

    def _after_forgetting(self, state: Any) -> Any:
        """Bring what the members share up to date. Return None if nothing at all is left."""
        return state if state.members else None

    def _aligned(self, ours: Any, theirs: Any) -> tuple[Any, Any]:
        """Return two states such that the second one's members can join the first, or refuse."""
        if ours.columns != theirs.columns:
            raise ValueError("the models have different columns")
        return ours, theirs
