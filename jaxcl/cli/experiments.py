"""The five experiments of `jaxcl demo`, on data that needs no download.

Every figure is measured on rows that the model had not learned when it predicted them.
"""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_moons
from sklearn.model_selection import train_test_split

from jaxcl import ContinualClassifier, OnlineClassifier, ensemble, lp, plots
from jaxcl._host.terminal import progress, say
from jaxcl.cli.findings import Section, print_section
from jaxcl.cli.models import start_jax
from jaxcl.evaluation import Task, accuracy_matrix, baselines, mistakes, simulations

SERIES, DAYS, KEPT_DAYS, LEVELS = 200, 500, 80, (0.1, 0.9)
TASKS, MISLABELLED, TRUSTED_ROWS = 9, (1, 4, 7), 100
USERS, STEPS, WINDOW, BROKEN = 2000, 150, 20, 0.4
BETAS, RATES = (0.5, 0.7, 0.8, 0.9, 0.95), (0.05, 0.1, 0.2, 0.4, 0.8)  # for the users' rivals
TURNS, ROWS_PER_TURN = 3, 1000
MEMORIES, NEIGHBOURS = (25, 50, 100, 200, 400), 5  # for the stream's rival
DIGITS = train_test_split(*load_digits(return_X_y=True), random_state=0)

Experiment = tuple[Section, Callable[[Axes], Any]]  # a table, and a function that draws a picture


def _linear_programs() -> Experiment:
    """Put an interval around a forecast that drifts, by solving a quantile regression every day."""
    random, days = np.random.default_rng(0), np.arange(DAYS)
    forecast = 100 + 25 * np.sin(days / 12 + random.uniform(0, 7, (SERIES, 1)))
    noise = random.normal(size=forecast.shape) * (forecast - 60) / 10
    y = forecast * (1 + 0.12 * days / DAYS) + noise
    X, later = np.stack([np.ones_like(y), forecast], -1), slice(KEPT_DAYS, None)
    rolling, frozen = [], []
    for level in LEVELS:
        rows = lp.Rows(X, y, below=level, above=1 - level)
        run = lp.simulate(lp.Program(np.zeros(2)), rows, KEPT_DAYS, snapshots_every=KEPT_DAYS)
        rolling.append(np.asarray(run.scores))
        frozen.append((X * np.asarray(run.snapshots)[:, :1]).sum(2))
    intervals = {"solved again every day": rolling, f"frozen at day {KEPT_DAYS}": frozen}
    held = {name: ((low <= y) & (y <= high))[:, later] for name, (low, high) in intervals.items()}

    def draw(ax: Axes) -> None:
        for name, (low, high) in intervals.items():
            ax.fill_between(days[later], low[0, later], high[0, later], alpha=0.4, label=name)
        ax.plot(days[later], y[0, later], "k.", markersize=2, label="one series' outcomes")
        ax.set(xlabel="day", ylabel="outcome")
        ax.margins(x=0, y=0.2)
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize="small", ncols=3, loc="upper center")

    title = f"{len(LEVELS) * y.size:,} linear programs: rolling quantile regression"
    shares = [(name, own.mean()) for name, own in held.items()]
    return Section(title, ["", "outcomes in the 80% interval"], shares), draw


def _new_classes() -> Experiment:
    """Learn the ten digits as five tasks, and score all digits so far after each."""
    X, X_test, y, y_test = DIGITS
    tasks = [
        Task(X[y // 2 == k], y[y // 2 == k], X_test[y_test // 2 == k], y_test[y_test // 2 == k])
        for k in range(5)
    ]
    runs = {
        "the default rule": accuracy_matrix(ContinualClassifier(), tasks),
        "OSCL": accuracy_matrix(ContinualClassifier("oscl", span="all"), tasks),
    }
    title, columns = "New classes: digits, two at a time", ["", "mean accuracy", "final accuracy"]
    rows = [(name, float(each.mean), float(each.final)) for name, each in runs.items()]
    return Section(title, columns, rows), lambda ax: plots.accuracy_by_stage(runs, ax=ax)


def _task_weights() -> Experiment:
    """Mislabel some tasks, and let a few trusted rows find weights that ignore them."""
    X, X_rest, y, y_rest = DIGITS
    test, task = (X_rest[TRUSTED_ROWS:], y_rest[TRUSTED_ROWS:]), np.arange(len(X)) % TASKS
    labels = np.where(np.isin(task, MISLABELLED), (y + 1) % 10, y)
    model = ContinualClassifier("discriminant").fit(X, labels, task)
    trusted = ContinualClassifier("discriminant").fit(X_rest[:TRUSTED_ROWS], y_rest[:TRUSTED_ROWS])
    before = 1 - model.score(*test)
    model.tune_task_weights("mean", held_out=trusted)
    after, weights = 1 - model.score(*test), dict(model.task_weights or {})

    def draw(ax: Axes) -> None:
        bars = ax.bar(list(weights), list(weights.values()), label=f"tuned: {after:.1%} error")
        ax.bar_label(bars, fmt="%.1f")
        ax.axhline(1, color="C1", linestyle="--", label=f"equal: {before:.1%} error")
        ax.set_xticks(range(TASKS), [f"{k + 1}" + "\nwrong" * (k in MISLABELLED) for k in weights])
        ax.set(xlabel="task", ylabel="weight")
        ax.margins(y=0.3)
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize="small", ncols=2, loc="upper center")

    title = f"Task weights by gradient: {len(MISLABELLED)} of {TASKS} tasks are mislabelled"
    rows = [
        (f"weights tuned on {TRUSTED_ROWS} trusted rows", after),
        ("equal weights", before),
        ("the trusted rows alone", 1 - trusted.score(*test)),
    ]
    return Section(title, ["", "error"], rows), draw


def _users() -> Experiment:
    """Adapt an ensemble to many simulated users, beside rivals that are tuned in hindsight."""
    draw = jax.jit(lambda key: simulations.shifted_users(key, USERS, STEPS, broken=BROKEN))
    offline, agreement, _ = jax.device_get(draw(jax.random.key(0)))
    y = np.random.default_rng(0).integers(2, size=(USERS, STEPS))
    votes = np.where(agreement > 0, y[..., None], 1 - y[..., None])
    adapted = ensemble.simulate(votes, y, classes=2, signed=True, window=WINDOW, max_pivots=2)
    accuracies = (offline > 0).mean(0)
    frozen = np.maximum(np.log(accuracies / (1 - accuracies)), 0)  # the best offline vote

    def at_its_best(rival: Any, numbers: tuple[float, ...]) -> np.ndarray:
        return min((mistakes(rival(agreement, number)) for number in numbers), key=np.mean)

    wrong = {
        "the signed ensemble": mistakes(adapted.logits, y),
        "logistic regression, best rate in hindsight": at_its_best(baselines.logistic, RATES),
        "Hedge, best rate in hindsight": at_its_best(baselines.hedge, BETAS),
        "frozen weights": mistakes(baselines.fixed(agreement, frozen)),
    }
    title = f"{USERS:,} simulated users, {BROKEN:.0%} of each one's experts broken"
    rows = [(name, float(own.mean()), float(own[:, -50:].mean())) for name, own in wrong.items()]
    columns = ["", "error", "in the last 50 rows"]
    return Section(title, columns, rows), lambda ax: plots.running_error(wrong, smooth=5, ax=ax)


def _drift() -> Experiment:
    """Follow two moons that turn by a right angle after every thousand rows."""
    X, y = make_moons(TURNS * ROWS_PER_TURN, noise=0.2, random_state=0)
    turned = ((X - X.mean(0)) @ [1, 1j]) * 1j ** (np.arange(len(X)) // ROWS_PER_TURN)
    X, stream = np.column_stack([turned.real, turned.imag]), OnlineClassifier()
    # Before any label has come there is no answer, which counts as wrong.
    first = stream.predict_then_learn(X[:ROWS_PER_TURN], y[:ROWS_PER_TURN]).filled(-1)
    frozen = stream.predict(X[ROWS_PER_TURN:])
    rest = stream.predict_then_learn(X[ROWS_PER_TURN:], y[ROWS_PER_TURN:])
    rivals = [_neighbours(X, y, memory) != y for memory in MEMORIES]
    wrong = {
        "OnlineClassifier": np.r_[first, rest] != y,
        f"{NEIGHBOURS}-NN, best window in hindsight": min(rivals, key=np.mean),
        f"frozen at row {ROWS_PER_TURN:,}": np.r_[first, frozen] != y,
    }

    def draw(ax: Axes) -> None:
        plots.running_error(wrong, smooth=100, ax=ax).set(xlabel="rows", ylim=(0, 1))
        ax.legend(frameon=False, fontsize="small", loc="center right")
        ax.lines[0].set_zorder(3)

    rows = [(name, own.mean()) for name, own in wrong.items()]
    return Section("A drifting stream: two moons that turn twice", ["", "error"], rows), draw


def _neighbours(X: np.ndarray, y: np.ndarray, memory: int) -> np.ndarray:
    """Predict each row by a vote of its nearest neighbours among the `memory` rows before it."""
    predictions = [-1]
    for row in range(1, len(X)):
        latest = slice(max(row - memory, 0), row)
        nearest = cdist(X[row, None], X[latest])[0].argsort()[:NEIGHBOURS]
        predictions.append(int(y[latest][nearest].mean() > 0.5))
    return np.array(predictions)


def run(figure: Path) -> None:
    """Run the experiments side by side, print their tables, and draw their pictures in one file."""
    start_jax()
    say("Compiling and running; this takes under a minute the first time.")
    experiments = (_linear_programs, _new_classes, _task_weights, _users, _drift)
    with progress() as bars, ThreadPoolExecutor() as pool:  # They mostly wait for the compiler.
        running = pool.map(operator.call, experiments)
        results = list(bars.track(running, len(experiments), description="Experiments"))

    drawing = Figure(figsize=(11, 9.5), layout="constrained")
    panels = drawing.subplot_mosaic("AA;BC;DE", height_ratios=[3, 4, 4]).values()
    for (table, draw), ax in zip(results, panels, strict=True):
        print_section(table)
        draw(ax)
        ax.set_title(table.title, loc="left", fontsize="medium", fontweight="bold")
    drawing.savefig(figure, dpi=90)
    say(f"Wrote {figure}.")
