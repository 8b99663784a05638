import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from jaxcl import ContinualClassifier, oscl, plots
from jaxcl.evaluation import Accuracies, Task, accuracy_matrix, baselines, mistakes
from tests.estimators.samples import ballots, blobs
from tests.oscl.worlds import world


def test_the_metrics_of_a_matrix_worked_by_hand():
    result = Accuracies([[0.8], [0.9, 0.7], [0.6, 0.8, 1.0]])
    assert_allclose(result.by_stage, 0.8)
    assert_allclose(result.forgetting_by_stage, [-0.1, 0.1])
    assert result.backward_transfer == pytest.approx(-0.05)
    assert Accuracies([[0.9], [0.6, 0.8]]).forgetting == pytest.approx(0.3)


def test_knowing_the_task_removes_the_other_tasks_classes():
    X, y, _ = blobs(classes=2)
    tasks = [Task(X, y + 2 * k, X, y + 2 * k) for k in range(2)]  # the same rows, relabelled
    unknown, known = (
        accuracy_matrix(ContinualClassifier("discriminant"), tasks, known_task=k)
        for k in (False, True)
    )
    assert unknown.final == pytest.approx(known.final / 2)
    assert known.forgetting == pytest.approx(0, abs=0.01)


def test_baselines_for_many_classes_equal_their_definitions():
    votes, y, _ = ballots(classes=4, users=2)
    shares, wrong = np.eye(4)[votes], (votes != y[:, None]).astype(float)
    before = wrong.cumsum(0) - wrong
    adaptive, regression, gap = [], [np.full(5, 0.2)], 1e-9
    for losses, loss, ballot, label in zip(before, wrong, shares, y, strict=True):
        rate = np.log(5) / gap
        adaptive.append(softmax(-rate * losses))
        gap += max(adaptive[-1] @ loss + logsumexp(-rate * loss, b=adaptive[-1]) / rate, 0)
        surprise = np.eye(4)[label] - softmax(regression[-1] @ ballot)
        regression.append(regression[-1] + 0.1 * ballot @ surprise)

    labels = {"y": y[None], "classes": 4}
    for found, weights in [
        (baselines.fixed(votes[None], **labels), np.full(wrong.shape, 0.2)),
        (baselines.hedge(votes[None], 0.8, **labels), softmax(np.log(0.8) * before, 1)),
        (baselines.adahedge(votes[None], **labels), adaptive),
        (baselines.logistic(shares[None], 0.1, **labels), regression[:-1]),
    ]:
        assert_allclose(found[0], np.einsum("se,sec->sc", weights, shares), atol=1e-4)


def test_baselines_treat_agreements_as_votes_between_two_classes():
    votes, y, _ = ballots()
    votes[::3, 0] = votes[5] = -1
    agreement = np.where(votes == y[:, None], 1, -1) * (votes >= 0)
    for baseline, *settings in [
        (baselines.hedge, 0.8),
        (baselines.adahedge,),
        (baselines.logistic, 0.1),
    ]:
        support = baseline(votes[None], *settings, y=y[None], classes=2)[0]
        lead = (support @ np.array([-1, 1])) * (2 * y - 1)
        assert_allclose(baseline(agreement[None], *settings)[0], lead, atol=1e-5)


def test_baselines_learn_nothing_from_a_label_that_is_no_class():
    votes, y, _ = ballots()
    unlabelled = np.arange(len(y)) % 3 == 0
    found = baselines.hedge(votes[None], 0.8, y=np.where(unlabelled, -1.0, y)[None], classes=2)
    without = np.where(unlabelled[:, None], -1, votes)
    expected = baselines.hedge(without[None], 0.8, y=y[None] > 0, classes=2)
    assert_allclose(found[0, ~unlabelled], expected[0, ~unlabelled], atol=1e-5)


def test_a_tie_is_a_guess():
    assert mistakes([1, 0, -1]).tolist() == [0, 0.5, 1]
    scores = [[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0], [0, 2, 1, 0]]
    assert mistakes(scores, [3, 0, 2, 1]).tolist() == [0.75, 0.5, 1, 0]


def test_plots_draw_what_they_are_given_and_names_stay_text():
    ax = plots.running_error({r"$\nonsense$": [[1, 0, 0, 1]]}, smooth=2)
    assert_allclose(ax.lines[0].get_ydata(), [1, 0.5, 0, 0.5])
    ax.figure.savefig(io.BytesIO())
    assert_allclose(
        plots.accuracy_by_task(Accuracies([[0.9], [0.6, 0.8]])).lines[0].get_ydata(), [0.9, 0.6]
    )
    assert_allclose(plots.trade_off({"one": [0.1, 0.2]}).lines[0].get_xydata(), [[0.1, 0.2]])
    assert_allclose(plots.confusion(np.eye(2), ["a", "b"]).images[0].get_array(), np.eye(2))
    points = plots.reliability([0.6, 0.9], [0, 1], [3, 40]).lines[-1].get_xydata()
    assert_allclose(points, [[0.6, 0], [0.9, 1]])

    truth = world()
    X, y, task = truth.draw(np.random.default_rng(0), 300)
    problem = oscl.population(*truth, contrasts="one-vs-all")
    fit = oscl.plain(problem)
    curve = plots.score_densities(problem, fit, X[task == 0], y[task == 0]).lines[0].get_xydata().T
    assert np.trapezoid(curve[1], curve[0]) == pytest.approx(1, abs=0.05)
    assert len(plots.one_vs_all(oscl.classifier(problem, fit), X, y).get_legend().texts) == 3
