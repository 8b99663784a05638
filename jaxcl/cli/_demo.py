"""`jaxcl demo`: both halves of the library, on data that needs no download."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxcl import ContinualClassifier, ist, plots, sharding
from jaxcl.cli import _terminal
from jaxcl.evaluation import Accuracies, Task, accuracy_matrix, baselines, mistakes, simulations

USERS, STEPS, BROKEN = 2000, 500, 0.4
BETAS = (0.5, 0.9, 0.95, 0.97, 0.99)
MODELS = {
    "plain SPCA": ContinualClassifier("spca"),
    "OSCL": ContinualClassifier("oscl", span="all"),
}


def _digits(progress: Progress) -> dict[str, Accuracies]:
    X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    tasks = [
        Task(X[y // 2 == k], y[y // 2 == k], X_test[y_test // 2 == k], y_test[y_test // 2 == k])
        for k in range(5)
    ]
    bar = progress.add_task("Learning digits", total=len(MODELS) * len(tasks))
    return {
        name: accuracy_matrix(model, tasks, progress=lambda: progress.advance(bar))
        for name, model in MODELS.items()
    }


def _users(progress: Progress) -> dict[str, np.ndarray]:
    bar = progress.add_task(f"Adapting to {USERS:,} users", total=None)
    draw = jax.jit(lambda key: simulations.shifted_users(key, USERS, STEPS, broken=BROKEN))
    offline, agreement, _ = draw(jax.random.key(0))
    accuracies = (offline > 0).mean(0)
    # The best vote for the offline rows.
    frozen = np.maximum(np.log(accuracies / (1 - accuracies)), 0)
    hedged = {beta: mistakes(baselines.hedge(agreement, beta)) for beta in BETAS}
    best = min(hedged, key=lambda beta: hedged[beta].mean())
    scores = ist.simulate(agreement, mesh=sharding.mesh()).scores
    assert scores is not None
    errors = {
        "frozen weights": mistakes(baselines.fixed(agreement, frozen)),
        f"Hedge, best β = {best}": hedged[best],
        "IST": mistakes(scores),
    }
    progress.update(bar, total=1, completed=1)
    return errors


def demo(figure: Path) -> None:
    """Print two tables and draw two panels."""
    _terminal.say("Compiling and running; this takes under a minute the first time.")
    with _terminal.progress() as progress, ThreadPoolExecutor() as pool:  # Both mostly compile.
        adapting = pool.submit(_users, progress)
        digits, users = _digits(progress), adapting.result()
    titles = (
        "Digits, two classes at a time",
        f"{USERS:,} users, {BROKEN:.0%} of each one's experts broken",
    )
    rows = [(name, f"{run.mean:.1%}", f"{run.final:.1%}") for name, run in digits.items()]
    _terminal.show_table(titles[0], ("", "mean accuracy", "final accuracy"), rows)
    rows = [
        (name, f"{wrong.mean():.1%}", f"{wrong[:, -100:].mean():.1%}")
        for name, wrong in users.items()
    ]
    _terminal.show_table(titles[1], ("", "error", "in the last 100 rows"), rows)

    drawing = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = drawing.subplots(1, 2)
    plots.accuracy_by_stage(digits, ax=left).set_title(titles[0])
    plots.running_error(users, ax=right).set_title(titles[1])
    drawing.savefig(figure, dpi=100)
    _terminal.say(f"Wrote {figure}.")
