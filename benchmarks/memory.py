"""Peak memory at the largest sizes that are promised, each in a process of its own."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxcl
from benchmarks.common import harness, image_streams
from jaxcl import ContinualClassifier

random = np.random.default_rng(0)


def noise(*shape):
    return random.standard_normal(shape, np.float32)


def stream(model, means, rows, tasks, shift=0.0):
    """Teach Gaussian tasks with `rows` rows a class, and return test rows of the last one."""
    y = np.arange(len(means) * rows) % len(means)
    for task in tasks:
        own = means + shift * noise(1, means.shape[1])
        model.partial_fit(own[y] + noise(len(y), means.shape[1]), y, task=task)
    y = np.arange(1000) % len(means)
    return own[y] + noise(len(y), means.shape[1]), y


def oscl_shared(_):
    """OSCL: 100 classes x 10 tasks x 512 features, one covariance."""
    model = ContinualClassifier("oscl", covariance="shared")
    test = stream(model, 0.25 * noise(100, 512), 20, range(10), 0.1)
    return model.score(*test)


def permuted(folder):
    """Permuted MNIST's 100 cells."""
    model, tasks = ContinualClassifier(), image_streams.permuted(folder, 0, stride=5)
    for number, task in enumerate(tasks):
        model.partial_fit(task.X, task.y, task=number)
    return model.score(tasks[0].X_test, tasks[0].y_test)


def many_classes(_):
    """1,000 classes x 2,048 features, 60,000 rows."""
    model = ContinualClassifier()
    test = stream(model, 0.15 * noise(1000, 2048), 10, [None] * 6)
    return model.score(*test)


def many_people(_):
    """5,000 people x 6 classes x 561 features: learn, personalise and forget."""
    model = ContinualClassifier(covariance="low_rank", rank=4, folds=2, task_classes="all")
    means, y = 0.15 * noise(6, 561), np.tile(np.arange(6), 100 * 12)
    for first in range(0, 5000, 100):
        person, own = np.arange(len(y)) // 72, means + 0.3 * noise(100, 1, 561)
        model.partial_fit(own[person, y] + noise(len(y), 561), y, task=first + person)
    accuracy = model.score(own[-1, y] + noise(len(y), 561), y, task=4999)
    model.forget(*range(100))
    return accuracy


def measure(case, folder):
    return case(folder), harness.peak_gib()


def command_peak(*arguments):
    subprocess.run(
        [sys.executable, "-m", "jaxcl", *map(str, arguments)], check=True, capture_output=True
    )
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20


def apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def commands():
    row = harness.table("The commands on a CSV of 8 features, GiB", "rows", "learn", "predict")
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            data, model = Path(folder, "data.csv"), Path(folder, "model")
            y = random.integers(0, 5, rows)
            np.savetxt(
                data,
                np.column_stack([noise(rows, 8) + y[:, None], y]),
                ["%.3f"] * 8 + ["%d"],
                ",",
                header=",".join("abcdefghy"),
                comments="",
            )
            peaks = (
                apart(command_peak, "learn", model, data, "--label", "y"),
                apart(command_peak, "predict", model, data),
            )
            row(f"{jaxcl.load(model).counts_.sum():,}", *(f"{peak:.2f}" for peak in peaks))


CASES = {case.__name__: case for case in (oscl_shared, permuted, many_classes, many_people)}


def main(arguments):
    row = harness.table("Learning and predicting", "case", "peak, GiB", "accuracy, %")
    for case in filter(None, map(CASES.get, arguments.cases)):
        accuracy, peak = apart(measure, case, arguments.data)
        row(case.__doc__, f"{peak:.2f}", harness.percent(accuracy))
    if "commands" in arguments.cases:
        commands()


if __name__ == "__main__":
    harness.run(main, quick={"cases": ["oscl_shared", "permuted"]}, cases=[*CASES, "commands"])
