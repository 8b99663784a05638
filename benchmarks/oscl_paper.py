"""The OSCL paper's figures 1, 2, 3 and 5 and its tables' OSCL rows, measured beside published."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import cnn, harness
from benchmarks.common.image_streams import STREAMS
from jaxcl import ContinualClassifier, oscl, plots
from jaxcl.evaluation import Accuracies, accuracy_matrix, simulations

# stream, whether the task is known, features: the published mean accuracy
PUBLISHED = {
    ("split MNIST", False, "HOG"): "91.2 ± 0.10",
    ("split MNIST", True, "HOG"): "98.0 ± 0.43",
    ("permuted MNIST", False, "pixels"): "77.41 ± 0.81",
    ("rotated MNIST", False, "HOG"): "72.7 ± 0.42",
    ("split Fashion-MNIST", False, "HOG"): "90.0 ± 0.22",
    ("split MNIST", False, "CNN"): "95.3",
    ("split MNIST", True, "CNN"): "99.1",
    ("rotated MNIST", False, "CNN"): "79.2",
    ("permuted MNIST", True, "pixels"): "",
    ("rotated MNIST", True, "HOG"): "",
}
PUBLISHED_STAGES = {
    "split MNIST": "98.3 96.2 92.9 90.3 86.0",
    "split Fashion-MNIST": "99.4 89.7 89.1 86.8 85.0",
    "permuted MNIST": "81.4 80.6 79.9 78.9 78.2 77.1 76.0 75.1 73.9 73.2",
    "rotated MNIST": "85.4 84.0 80.5 78.2 74.9 71.4 68.0 62.6 61.8 60.9",
}
PUBLISHED_FORGETTING = {
    "permuted MNIST": "-1.02 -0.92 -0.47 -0.49 -0.15 -0.27 -0.21 -0.15 -0.22",
    "rotated MNIST": "-1.63 -1.84 -0.66 -0.48 -0.44 -0.33 -0.11 -0.22 -0.13",
}
FEATURES, TEST_ROWS = 100, 4000


def tables(arguments):
    @functools.lru_cache(1)
    def stream(name, features, seed):
        options = (
            {"describe": cnn.features(arguments.data, arguments.epochs)}
            if features == "CNN"
            else {}
        )
        return STREAMS[name](arguments.data, seed, **options)

    runs, times = {key: [] for key in PUBLISHED}, {key: [] for key in PUBLISHED}
    for seed in range(arguments.seeds):
        for key in sorted(PUBLISHED, key=lambda key: key[::2]):
            tasks, start = stream(key[0], key[2], seed), time.perf_counter()
            runs[key].append(accuracy_matrix(ContinualClassifier("oscl"), tasks, known_task=key[1]))
            times[key].append(time.perf_counter() - start)

    row = harness.table(
        "OSCL's accuracy, %",
        "stream",
        "task",
        "features",
        "mean",
        "published",
        "final",
        "seconds, first",
        "later",
    )
    for key, published in PUBLISHED.items():
        mean, final = (
            harness.percent([getattr(run, part) for run in runs[key]]) for part in ("mean", "final")
        )
        row(
            key[0],
            "known" if key[1] else "unknown",
            key[2],
            mean,
            published,
            final,
            f"{times[key][0]:.0f}",
            f"{min(times[key]):.1f}",
        )

    average = {
        key[:2]: Accuracies(np.mean([run.matrix for run in runs[key]], 0))
        for key in runs
        if key[2] != "CNN"
    }
    row = harness.table(
        "Accuracy after each task, %, task unknown", "stream", "measured", "published"
    )
    for name, published in PUBLISHED_STAGES.items():
        row(name, " ".join(map(harness.percent, average[name, False].by_stage)), published)
    row = harness.table(
        "Forgetting after tasks 2 to 10, points, task known", "stream", "measured", "published"
    )
    for name, published in PUBLISHED_FORGETTING.items():
        each = np.array(
            [
                run.forgetting_by_stage
                for key in runs
                if key[:2] == (name, True)
                for run in runs[key]
            ]
        )
        row(name, ", ".join(harness.percent(stage, 2) for stage in each.T), published)

    axes = harness.panels(3)
    as_tasks_arrive(axes[0]).set_title("synthetic: the first task")
    for ax, name in zip(axes[1:], PUBLISHED_FORGETTING, strict=True):
        plots.accuracy_by_task(average[name, True], ax=ax).set_title(name)
    harness.save(axes[0], arguments.out, "oscl-figure-2")


def fresh_rows(means):
    """Test rows of one task, and their classes."""
    y = np.arange(TEST_ROWS) % len(means)
    return np.asarray(means)[y] + np.random.default_rng(0).normal(
        size=(TEST_ROWS, means.shape[1])
    ), y


def truth(means, rows, **options):
    return oscl.population(
        means, jnp.eye(FEATURES), jnp.broadcast_to(rows, means.shape[:2]), **options
    )


def sample(means, rows, seed=0, **options):
    return oscl.problem(
        simulations.gaussian_cells(jax.random.key(seed), means, rows, 1000), **options
    )


def as_tasks_arrive(ax):
    means = simulations.related_means([1.0, 0.9, 0.8, 0.95, 0.7, 0.85, 0.6, 0.9], FEATURES)
    X, y = fresh_rows(means[0])

    @jax.jit
    def accuracies(rows):
        problem = truth(means, rows)
        fit = oscl.optimize(problem)

        def measured(seed):
            drawn = sample(means, rows, seed)
            return (oscl.predict(oscl.classifier(drawn, oscl.optimize(drawn)), X, 0) == y).mean()

        return 1 - oscl.error(problem, fit.labels)[0, 0], jax.lax.map(
            measured, jnp.arange(30)
        ).mean()

    predicted, measured = np.transpose(
        [accuracies(50 * (np.arange(8) <= stage)[:, None]) for stage in range(8)]
    )
    return plots.accuracy_by_stage({"predicted": predicted, "measured": measured}, ax=ax)


def figures(arguments):
    means = simulations.related_means([1.0, 0.3], FEATURES)
    rows, axes = jnp.array([[1000], [200]]), harness.panels(2, sharey=False)
    problem = sample(means, rows)
    fits = {"SPCA": oscl.plain(problem), "OSCL": oscl.optimize(problem, jnp.array([0.0, 1.0]))}
    for ax, (name, fit) in zip(axes, fits.items(), strict=True):
        plots.score_densities(problem, fit, *fresh_rows(means[1]), task=1, ax=ax)
        ax.set_title(f"{name}: predicted error {oscl.error(problem, fit.labels)[0, 1]:.1%}")
    harness.save(axes[0], arguments.out, "oscl-figure-1")

    problem = truth(means, rows)
    curves = {
        "OSCL, weight 0.8 to 0.2 on the first": oscl.trade_off(
            problem, jnp.linspace(0.8, 0.2, 13)
        ).errors,
        "SPCA": oscl.error(problem, oscl.plain(problem).labels),
    }
    harness.save(plots.trade_off(curves, ax=harness.panels(1)[0]), arguments.out, "oscl-figure-3")

    own = jnp.diag(jnp.array([2.0, 3.0, 4.0])) @ jnp.eye(3, FEATURES)
    other = 3 * jnp.eye(3, FEATURES, 3)
    means = jnp.stack([0.5 * own + other, own])
    problem = sample(means, jnp.array([[500, 200, 300], [100, 300, 50]]), contrasts="one-vs-all")
    plain = oscl.classifier(problem, oscl.plain(problem))
    best = oscl.classifier(problem, oscl.optimize(problem, jnp.array([0.0, 1.0])))
    X, y = fresh_rows(means[1])
    variants = {
        "plain": (plain, False),
        "centred and scaled": (plain, True),
        "optimised": (best, True),
    }
    axes = harness.panels(3)
    for ax, (name, (classifier, scaled)) in zip(axes, variants.items(), strict=True):
        predicted = (
            oscl.predict(classifier, X, 1) if scaled else (X @ classifier.directions.T).argmax(1)
        )
        plots.one_vs_all(classifier, X, y, task=1, scaled=scaled, ax=ax)
        ax.set_title(f"{name}: error {(predicted != y).mean():.1%}")
    harness.save(axes[0], arguments.out, "oscl-figure-5")


def main(arguments):
    for part in arguments.parts:
        {"figures": figures, "tables": tables}[part](arguments)


if __name__ == "__main__":
    harness.run(
        main,
        quick={"seeds": 1, "parts": ["figures"]},
        seeds=5,
        epochs=2,
        parts=["figures", "tables"],
    )
