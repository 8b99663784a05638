"""Hyper-weighting on permuted MNIST with tasks of unequal sizes: test errors before and after."""

import numpy as np

from benchmarks.common import harness, image_streams
from jaxcl import ContinualClassifier

SIZES = (4000, 2000, 1000, 500, 250)


def main(arguments):
    errors = {"equal": [], "tuned for the worst task": []}
    for seed in range(arguments.seeds):
        tasks = image_streams.permuted(arguments.data, seed, SIZES)
        model = ContinualClassifier("oscl")
        for number, task in enumerate(tasks):
            model.partial_fit(task.X, task.y, task=number)
        for name, measured in errors.items():
            if name != "equal":
                model.tune_task_weights("worst")
            measured.append([1 - model.score(task.X_test, task.y_test) for task in tasks])
    row = harness.table(
        "Test error, %, task unknown",
        "weights",
        "worst task",
        "mean",
        *(f"{size} rows" for size in SIZES),
    )
    for name, measured in errors.items():
        row(
            name,
            harness.percent(np.max(measured, 1)),
            harness.percent(np.mean(measured, 1)),
            *map(harness.percent, np.mean(measured, 0)),
        )


if __name__ == "__main__":
    harness.run(main, quick={"seeds": 1}, seeds=5)
