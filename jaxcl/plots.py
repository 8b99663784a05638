"""Figures of how a model learns, drawn with Matplotlib.

Every function draws on the axes `ax`, or by default on those of a new figure, and returns the axes.
A new figure does not belong to `pyplot`, so it needs no display. Save it with `ax.figure.savefig`:

>>> ax = accuracy_by_stage({"mine": [0.98, 0.95, 0.93]})
>>> ax.get_xlabel(), len(ax.lines)
('tasks learned', 1)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxcl import oscl
from jaxcl._core.checks import require
from jaxcl.evaluation import Accuracies, OnlineErrors
from jaxcl.selection.forecast import interval

BINS = 40
MOST_TICKS = 30  # More classes than this are not named on an axis.


def _axes(ax: Axes | None, xlabel: str, ylabel: str, percent: str = "") -> Axes:
    """Label some axes, or new ones. `percent` names those of "x" and "y" that show percentages."""
    ax = ax or Figure(figsize=(5.5, 4), layout="constrained").subplots()
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    for name in percent:
        getattr(ax, f"{name}axis").set_major_formatter(PercentFormatter(1))
    return ax


def _literal(name: Any) -> str:
    """Spell a name so that Matplotlib will not read it as a formula."""
    return str(name).replace("$", r"\$")


def _finish_curves(ax: Axes, ticks: int = 10) -> Axes:
    """Give curves over a count whole numbers for ticks, and a legend that fits."""
    ax.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))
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
    """Draw histograms of one contrast's scores, under the Gaussians that theory predicts.

    Args:
        problem: The OSCL problem.
        fit: Its labels.
        X: Fresh rows (rows, features) of one task.
        y: Their class numbers (rows,).
        task: That task's number. The default is 0.
        contrast: The contrast's number. The default is 0.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "score", "density")
    scores = np.asarray(X) @ np.asarray(oscl.classifier(problem, fit).directions[contrast])
    means, variances = np.asarray(oscl.moments(problem, fit.labels))[:, contrast, task]
    grid = np.linspace(scores.min(), scores.max(), 200)
    for side, classes in enumerate(problem.layout.sides(problem.counts.shape[1])[contrast]):
        name = f"class {classes.argmax()}" if classes.sum() == 1 else "the rest"
        own, colour = classes[np.asarray(y)], f"C{side}"
        ax.hist(scores[own], BINS, density=True, color=colour, alpha=0.4, label=name)
        ax.plot(grid, scipy.stats.norm.pdf(grid, means[side], variances[side] ** 0.5), colour)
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
    """Draw histograms of each one-vs-all score: filled for its own class, outlined for the rest.

    Args:
        classifier: An OSCL classifier, of a problem with `contrasts="one-vs-all"`.
        X: Fresh rows (rows, features).
        y: Their class numbers (rows,).
        task: The rows' task number. By default it is unknown.
        scaled: Whether each score is centred and scaled, as it is to predict. By default it is.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    require(classifier.layout.one_vs_all, "the classifier must have contrasts='one-vs-all'")
    ax = _axes(ax, "centred and scaled score" if scaled else "score", "density")
    raw = np.asarray(X) @ np.asarray(classifier.directions).T
    by_class = np.asarray(oscl.scores(classifier, X, task) if scaled else raw).T
    for number, scores in enumerate(by_class):
        own, colour = np.asarray(y) == number, f"C{number}"
        ax.hist(scores[own], BINS, density=True, color=colour, alpha=0.35, label=f"class {number}")
        ax.hist(scores[~own], BINS, density=True, color=colour, histtype="step")
    ax.legend(frameon=False)
    return ax


def accuracy_by_stage(curves: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """Draw the mean accuracy after each task is learned, with a curve for each method.

    Args:
        curves: For each name, its `evaluation.Accuracies`, or a sequence of accuracies.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "tasks learned", "accuracy", percent="y")
    for name, curve in curves.items():
        values = curve.by_stage if isinstance(curve, Accuracies) else curve
        ax.plot(np.arange(len(values)) + 1, values, marker="o", label=_literal(name))
    return _finish_curves(ax)


def accuracy_by_task(accuracies: Accuracies, *, ax: Axes | None = None) -> Axes:
    """Draw each task's accuracy, from when it is learned to the end.

    Args:
        accuracies: From `evaluation.accuracy_matrix`.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    curves = {f"task {task + 1}": column for task, column in enumerate(accuracies.matrix.T)}
    return accuracy_by_stage(curves, ax=ax)


def trade_off(curves: Mapping[str, Any], *, ax: Axes | None = None) -> Axes:
    """Draw one task's error against another's, with a curve for each method.

    Args:
        curves: For each name, the two tasks' errors (points, 2). One pair is drawn as a cross.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "first task's error", "second task's error", percent="xy")
    for name, errors in curves.items():
        points = np.atleast_2d(errors)
        ax.plot(*points.T, ".-" if len(points) > 1 else "X", label=_literal(name))
    ax.legend(frameon=False)
    return ax


def running_error(curves: Mapping[str, Any], *, smooth: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the users' mean error against the number of rows that each has had.

    Args:
        curves: For each name, its `evaluation.OnlineErrors`, or its mistakes (users, steps).
        smooth: Each point is the mean over this many latest rows. The default is 20.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "rows from each user", "error", percent="y")
    for name, curve in curves.items():
        by_step = curve.by_step if isinstance(curve, OnlineErrors) else np.atleast_2d(curve).mean(0)
        steps = np.arange(len(by_step)) + 1
        recent = np.convolve(by_step, np.ones(smooth))[: len(steps)] / np.minimum(steps, smooth)
        ax.plot(steps, recent, label=_literal(name))
    ax.set_ylim(bottom=0)
    return _finish_curves(ax)


def stream_error(history: Any, drifts: Sequence[int] = (), *, ax: Axes | None = None) -> Axes:
    """Draw an `OnlineClassifier`'s error along its stream, with a dashed line at each drift.

    Args:
        history: The model's `history()`.
        drifts: The model's `drifts_`. By default none are drawn.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "rows", "error", percent="y")
    ax.stairs(history["error"], np.r_[0, np.cumsum(history["rows"])], baseline=None, label="error")
    if len(drifts):
        full_height = ax.get_xaxis_transform()
        ax.vlines(drifts, 0, 1, "C3", "dashed", label="drift", linewidth=1, transform=full_height)
    ax.set_ylim(bottom=0)
    return _finish_curves(ax, ticks=6)


def confusion(shares: Any, classes: Sequence[Any], *, ax: Axes | None = None) -> Axes:
    """Draw a confusion matrix.

    Args:
        shares: For each true class, the share of its rows that each class is predicted for
            (classes, classes). A forecast's `confusion` is such a matrix.
        classes: The classes' names.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "predicted", "true")
    ax.figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), format=PercentFormatter(1))
    if len(classes) <= MOST_TICKS:
        names = [_literal(label) for label in classes]
        ax.set_xticks(range(len(names)), names, rotation=90)
        ax.set_yticks(range(len(names)), names)
    return ax


def reliability(confidence: Any, accuracy: Any, rows: Any, *, ax: Axes | None = None) -> Axes:
    """Draw accuracy against confidence, for predictions that are sorted into bins by confidence.

    Each bin is a point with a 90% interval, over a bar that shows its share of the rows. A
    calibrated model's points lie on the diagonal.

    Args:
        confidence: Each bin's mean probability for the predicted class (bins,).
        accuracy: Each bin's share of right predictions (bins,).
        rows: Each bin's number of rows (bins,).
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "confidence", "accuracy", percent="xy")
    ends = [interval(*each, np.zeros(0), 0) for each in zip(accuracy, rows, strict=True)]
    ax.bar(confidence, np.divide(rows, np.sum(rows)), 0.03, color="0.85", label="share of the rows")
    ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1, label="perfect calibration")
    ax.vlines(confidence, [low for low, _ in ends], [high for _, high in ends], "C0")
    ax.plot(confidence, accuracy, "o", color="C0", label="accuracy, with a 90% interval")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    # The points may lie anywhere, so the legend goes above the axes.
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def fan(y: Any, quantiles: Any, levels: Any, times: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw one series' outcomes over the intervals that were predicted for them.

    Args:
        y: The outcomes (rows,).
        quantiles: Their predicted quantiles (rows, levels), as from `predict_then_learn`.
        levels: The quantiles' levels. The lowest and the highest make a band, and so on inwards.
        times: A date or a number for each row. By default the rows are counted.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax, times = _axes(ax, "", "outcome"), np.arange(len(y)) if times is None else times
    levels, curves = np.sort(levels), np.asarray(quantiles).T[np.argsort(levels)]
    bands = len(levels) // 2
    for at, colour in enumerate(colormaps["Blues"](np.linspace(0.25, 0.6, bands))):
        name = f"{100 * levels[at]:g}% to {100 * levels[~at]:g}%" if at in (0, bands - 1) else None
        ax.fill_between(times, curves[at], curves[~at], step="mid", color=colour, lw=0, label=name)
    if len(levels) % 2:
        ax.plot(
            times, curves[bands], "navy", ds="steps-mid", lw=0.8, label=f"{100 * levels[bands]:g}%"
        )
    ax.plot(times, y, "k.", markersize=4, label="outcome")
    return _finish_over_time(ax, times)


def coverage(hits: Mapping[str, Any], aim: float, times: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the share of outcomes that lay in their intervals, in up to 30 spans of time.

    Args:
        hits: For each name, whether each row's outcome lay in its interval (rows,).
        aim: The share that should lie in the intervals, such as 0.8.
        times: A date or a number for each row.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax, "", "coverage", percent="y")
    spans = min(30, len(times) // 50 + 1)  # Spans of fewer rows would show only noise.
    span = np.sort(times).searchsorted(times) * spans // len(times)
    for name, own in hits.items():
        means = pd.DataFrame({"time": times, "share": np.asarray(own)}).groupby(span).mean()
        ax.plot(means["time"], means["share"], ".-", label=_literal(name))
    ax.axhline(aim, color="0.4", linestyle="--", linewidth=1, label="the aim")
    return _finish_over_time(ax, times)


def _finish_over_time(ax: Axes, times: Any) -> Axes:
    """Give curves over time short ticks, and a legend above them."""
    ax.margins(x=0.01)
    if np.asarray(times).dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.legend(frameon=False, fontsize="small", ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return ax
