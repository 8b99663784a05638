import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.ensemble import BETAS, rival_mistakes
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


def test_baselines_equal_the_benchmarks_numpy_ones():
    votes, y, _ = ballots(users=2)
    agreement = np.where(votes == y[:, None], 1, -1)[None]
    equal, hedged, adaptive, logistic = rival_mistakes(votes, y)
    assert mistakes(baselines.fixed(agreement)).sum() == equal[0]
    assert mistakes(baselines.hedge(agreement, BETAS[3])).sum() == hedged[3]
    assert mistakes(baselines.adahedge(agreement)).sum() == adaptive[0]
    assert mistakes(baselines.logistic(agreement, 0.1)).sum() == logistic[4]


def test_plots_draw_what_they_are_given_and_names_stay_text():
    ax = plots.running_error({r"$\nonsense$": [[1, 0, 0, 1]]}, smooth=2)
    assert_allclose(ax.lines[0].get_ydata(), [1, 0.5, 0, 0.5])
    ax.figure.savefig(io.BytesIO())
    assert_allclose(
        plots.accuracy_by_task(Accuracies([[0.9], [0.6, 0.8]])).lines[0].get_ydata(), [0.9, 0.6]
    )
    assert_allclose(plots.trade_off({"one": [0.1, 0.2]}).lines[0].get_xydata(), [[0.1, 0.2]])
    assert_allclose(plots.confusion(np.eye(2), ["a", "b"]).images[0].get_array(), np.eye(2))

    truth = world()
    X, y, task = truth.draw(np.random.default_rng(0), 300)
    problem = oscl.population(*truth, contrasts="one-vs-all")
    fit = oscl.plain(problem)
    curve = plots.score_densities(problem, fit, X[task == 0], y[task == 0]).lines[0].get_xydata().T
    assert np.trapezoid(curve[1], curve[0]) == pytest.approx(1, abs=0.05)
    assert len(plots.one_vs_all(oscl.classifier(problem, fit), X, y).get_legend().texts) == 3
