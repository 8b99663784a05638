"""Figures. Each function draws on the given Matplotlib axes, or on new ones, and returns them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxcl import oscl
from jaxcl.evaluation import Accuracies, OnlineErrors
from jaxcl.selection.forecast import interval

__all__ = [
    "accuracy_by_stage",
    "accuracy_by_task",
    "confusion",
    "one_vs_all",
    "reliability",
    "running_error",
    "score_densities",
    "stream_error",
    "trade_off",
]

BINS = 40
MOST_TICKS = 30


def _axes(ax: Axes | None, **labels: str) -> Axes:
    ax = ax or Figure(figsize=(5.5, 4), layout="constrained").subplots()
    ax.set(**labels)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _literal(name: Any) -> str:
    """A name that Matplotlib will not read as a formula."""
    return str(name).replace("$", r"\$")


def _percent_by_count(ax: Axes) -> Axes:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    crowded = len(ax.lines) > 6
    ax.legend(frameon=False, fontsize="x-small" if crowded else "small", ncols=1 + crowded)
    return ax


def score_densities(
    problem: oscl.Problem,
    fit: oscl.Fit,
    X: Any,
    y: Any,
    *,
    task: int = 0,
    contrast: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """One task's scores for one contrast, as histograms under the predicted Gaussians.

    `X` and `y` are fresh rows of that task, and their class numbers.
    """
    ax = _axes(ax, xlabel="score", ylabel="density")
    scores = np.asarray(X) @ np.asarray(oscl.classifier(problem, fit).directions[contrast])
    means, variances = (
        np.asarray(moment[contrast, task]) for moment in oscl.moments(problem, fit.labels)
    )
    grid = np.linspace(scores.min(), scores.max(), 200)
    for side, classes in enumerate(problem.layout.sides(problem.counts.shape[1])[contrast]):
        name = f"class {classes.argmax()}" if classes.sum() == 1 else "the rest"
        ax.hist(
            scores[classes[np.asarray(y)]],
            BINS,
            density=True,
            color=f"C{side}",
            alpha=0.4,
            label=name,
        )
        ax.plot(grid, scipy.stats.norm.pdf(grid, means[side], variances[side] ** 0.5), f"C{side}")
    ax.legend(frameon=False)
    return ax


def one_vs_all(
    classifier: oscl.Classifier,
    X: Any,
    y: Any,
    *,
    task: int | None = None,
    scaled: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Each one-vs-all score on its own class (filled) and on the rest, raw or scaled."""
    if not classifier.layout.one_vs_all:
        raise ValueError("the classifier must be of a problem with contrasts='one-vs-all'")
    ax = _axes(ax, xlabel="centred and scaled score" if scaled else "score", ylabel="density")
    raw = np.asarray(X) @ np.asarray(classifier.directions).T
    for number, scores in enumerate(
        np.asarray(oscl.scores(classifier, X, task) if scaled else raw).T
    ):
        own, style = np.asarray(y) == number, {"density": True, "color": f"C{number}"}
        ax.hist(scores[own], BINS, alpha=0.35, label=f"class {number}", **style)  # type: ignore[arg-type]
        ax.hist(scores[~own], BINS, histtype="step", **style)  # type: ignore[arg-type]
    ax.legend(frameon=False)
    return ax


def accuracy_by_stage(curves: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """For each name, its `Accuracies`' mean after each task, or any such sequence."""
    ax = _axes(ax, xlabel="tasks learned", ylabel="accuracy")
    for name, curve in curves.items():
        values = curve.by_stage if isinstance(curve, Accuracies) else curve
        ax.plot(np.arange(len(values)) + 1, values, marker="o", label=_literal(name))
    return _percent_by_count(ax)


def accuracy_by_task(accuracies: Accuracies, *, ax: Axes | None = None) -> Axes:
    """Every task's accuracy, from when it is learned to the end."""
    return accuracy_by_stage(
        {f"task {task + 1}": column for task, column in enumerate(accuracies.matrix.T)}, ax=ax
    )


def trade_off(curves: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """For each name, two tasks' errors (points, 2) against each other. One point is a marker."""
    ax = _axes(ax, xlabel="first task's error", ylabel="second task's error")
    for name, errors in curves.items():
        points = np.atleast_2d(errors)
        ax.plot(*points.T, ".-" if len(points) > 1 else "X", label=_literal(name))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False)
    return ax


def running_error(curves: Mapping[str, Any], *, smooth: int = 20, ax: Axes | None = None) -> Axes:
    """The error over the last `smooth` rows, of `OnlineErrors` or mistakes (users, steps)."""
    ax = _axes(ax, xlabel="rows from each user", ylabel="error")
    for name, curve in curves.items():
        by_step = curve.by_step if isinstance(curve, OnlineErrors) else np.atleast_2d(curve).mean(0)
        steps = np.arange(len(by_step)) + 1
        ax.plot(
            steps,
            np.convolve(by_step, np.ones(smooth))[: len(steps)] / np.minimum(steps, smooth),
            label=_literal(name),
        )
    ax.set_ylim(bottom=0)
    return _percent_by_count(ax)


def stream_error(history: Any, drifts: Sequence[int] = (), *, ax: Axes | None = None) -> Axes:
    """An `OnlineClassifier`'s `history()`, with a line at each of its `drifts_`."""
    ax = _axes(ax, xlabel="rows", ylabel="error")
    ax.stairs(history["error"], np.r_[0, np.cumsum(history["rows"])], baseline=None, label="error")
    if len(drifts):
        whole = ax.get_xaxis_transform()
        ax.vlines(drifts, 0, 1, "C3", "dashed", label="drift", linewidth=1, transform=whole)
    ax.set_ylim(bottom=0)
    _percent_by_count(ax).xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return ax


def confusion(shares: Any, classes: Sequence[Any], *, ax: Axes | None = None) -> Axes:
    """A forecast's `confusion`, with a row for each true class."""
    ax = _axes(ax, xlabel="predicted", ylabel="true")
    ax.figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), format=PercentFormatter(1))
    if len(classes) <= MOST_TICKS:
        names = [_literal(label) for label in classes]
        ax.set_xticks(range(len(names)), names, rotation=90)
        ax.set_yticks(range(len(names)), names)
    return ax


def reliability(confidence: Any, accuracy: Any, rows: Any, *, ax: Axes | None = None) -> Axes:
    """Bins of predictions: each one's accuracy, with a 90% interval, against its mean confidence.

    Bars show each bin's share of the `rows`.
    """
    ax = _axes(ax, xlabel="confidence", ylabel="accuracy")
    ends = [interval(*each, np.zeros(0), 0) for each in zip(accuracy, rows, strict=True)]
    ax.bar(confidence, np.divide(rows, np.sum(rows)), 0.03, color="0.85", label="share of the rows")
    ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1, label="perfect calibration")
    ax.vlines(confidence, [low for low, _ in ends], [high for _, high in ends], "C0")
    ax.plot(confidence, accuracy, "o", color="C0", label="accuracy, with a 90% interval")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    # Bins may lie anywhere, so the legend goes above them all.
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax
