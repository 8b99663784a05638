"""What an estimator with states by id gets from its base class, shown on a toy."""

import pytest
from sklearn.exceptions import NotFittedError

import jaxcl
from jaxcl._core.checks import number, whole
from jaxcl._core.containers import checked, container
from jaxcl._host.limits import LIMITS
from jaxcl.estimators import ESTIMATORS
from jaxcl.estimators.base import update
from jaxcl.estimators.by_id import ById, Roster
from jaxcl.estimators.options import option, with_options
from jaxcl.estimators.per_id import PerIdEstimator
from tests.answers import refused


@container
class Mean:
    rows: int = checked(whole(0), default=0)
    mean: float = 0.0


def step(state, value, least_rate):
    rate = max(1 / (state.rows + 1), least_rate)
    return Mean(state.rows + 1, state.mean + rate * (value - state.mean))


@with_options
class RunningMean(PerIdEstimator):
    least_rate: float = option(0.0, number("[0, 1]"))
    _summary = ("rows", "mean")

    @update
    def partial_fit(self, y, user=None, *, batch_id=None):
        if self._is_repeat(batch_id):
            return self
        options, state, batches = self._to_learn()
        state = state or Roster(options._fixed_options(), None, ById())
        users, codes = self._read_ids(state, user, len(y))
        self._check_room(state, users)
        means = [state.members.get(each, Mean()) for each in users]
        for code, value in zip(codes, y, strict=True):
            means[code] = step(means[code], float(value), options.least_rate)
        return self._commit_members(state, dict(zip(users, means, strict=True)), batches, batch_id)

    def predict(self, user):
        return self.state_.members.get(user, Mean()).mean


def taught():
    return RunningMean().partial_fit([1, 10, 3], ["ann", "bo", "ann"], batch_id="monday")


def test_the_summary_has_each_user_in_order_of_arrival():
    summary = taught().partial_fit([5], "al").summary()
    assert summary.index.name == "user"
    assert list(summary.itertuples()) == [("ann", 2, 2), ("bo", 1, 10), ("al", 1, 5)]


def test_a_batch_is_known_until_all_its_users_are_forgotten():
    model = taught().partial_fit([5], "al").forget("ann")
    with pytest.warns(UserWarning, match="learned before"):
        assert model.partial_fit([7], "ann", batch_id="monday").predict("ann") == 0
    assert model.forget("bo").partial_fit([7], "ann", batch_id="monday").predict("ann") == 7
    with pytest.raises(NotFittedError):
        model.forget("ann", "al").predict("ann")


def test_a_merged_model_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "RunningMean", __name__)
    model = RunningMean().partial_fit([4], "cy").merge(taught())
    jaxcl.save(model, tmp_path / "model")
    loaded = jaxcl.load(tmp_path / "model")
    assert loaded.summary().to_dict()["mean"] == {"cy": 4, "ann": 2, "bo": 10}
    assert dict(loaded.batches_) == {"monday": ("ann", "bo")}


REFUSALS = {
    "unknown user 'cy'": lambda m: m.forget("ann", "cy"),
    "both models have user 'ann'": lambda m: m.merge(RunningMean().partial_fit([1], "ann")),
    "the users would mix": lambda m: m.merge(RunningMean().partial_fit([1], 7)),
    "different options": lambda m: m.merge(RunningMean(least_rate=1).partial_fit([1], "cy")),
    "user would mix": lambda m: m.partial_fit([1], 7),
    "limit of 3": lambda m: m.partial_fit([1, 1, 1], ["ann", "cy", "di"]),
    "4 is more than": lambda m: m.merge(RunningMean().partial_fit([1, 1], ["cy", "di"])),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_names_its_cause_and_changes_nothing(message, monkeypatch):
    monkeypatch.setitem(LIMITS, "users", 3)
    model = taught()
    with refused(model, message):
        REFUSALS[message](model)


def test_changed_options_and_other_estimators_are_refused():
    with pytest.raises(ValueError, match=r"least_rate was 0\.0 while learning"):
        taught().set_params(least_rate=0.5).partial_fit([1], "ann")
    with pytest.raises(TypeError, match="only another PersonalizedEnsemble"):
        jaxcl.PersonalizedEnsemble().merge(taught())
