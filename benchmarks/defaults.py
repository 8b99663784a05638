"""`ContinualClassifier()` beside peers tuned in hindsight, on four image streams and two checks.

On permuted and rotated MNIST each task is tested on every `stride`th test row, from its own start.
"""

from collections import defaultdict

import numpy as np

from benchmarks.common import gaussian_peers, harness, tables
from benchmarks.common.image_streams import STREAMS
from jaxcl import ContinualClassifier
from jaxcl.evaluation import Accuracies, Task


def table_stream(name, folder, seed):
    """Two classes a task, tested on the standard test rows or on a random third."""
    data = tables.load(name, folder)
    X, y, random = data["X"].astype(np.float32), data["y"], np.random.default_rng(seed)
    is_test = data["is_test"] if "is_test" in data else random.random(len(y)) < 1 / 3
    tasks = []
    for task in np.unique(y // 2):
        own = y // 2 == task
        train, test = random.permutation(np.flatnonzero(own & ~is_test))[:1000], own & is_test
        tasks.append(Task(X[train], y[train], X[test], y[test]))
    return tasks


CHECKS = ("USPS", "WISDM")


def stream(name, arguments, seed):
    if name in CHECKS:
        return table_stream(name, arguments.data, seed)
    options = {} if "split" in name else {"stride": arguments.stride}
    return STREAMS[name](arguments.data, seed, **options)


def follow(tasks, with_peers):
    """Each method's accuracies, one for each of its settings."""
    model, stages = ContinualClassifier(), defaultdict(list)
    for stage, task in enumerate(tasks):
        model.partial_fit(task.X, task.y, task=stage)
        X, y, X_test, y_test = (
            np.concatenate([getattr(each, part) for each in tasks[: stage + 1]])
            for part in ("X", "y", "X_test", "y_test")
        )
        cuts = np.cumsum([len(each.y_test) for each in tasks[:stage]], dtype=int)
        predictions = {"default": model.predict(X_test)[None]}
        if with_peers:
            predictions |= gaussian_peers.predictions(X, y, X_test)
        for method, predicted in predictions.items():
            by_task = [right.mean(1) for right in np.split(predicted == y_test, cuts, 1)]
            stages[method].append(np.transpose(by_task).tolist())
    return {
        method: [Accuracies(list(setting)) for setting in zip(*each, strict=True)]
        for method, each in stages.items()
    }


def figures(runs, method):
    """The mean and the final accuracy, each at the setting that is best in hindsight."""
    every = np.array([[(each.mean, each.final) for each in run[method]] for run in runs])
    best = every[:, every.mean(0).argmax(0), [0, 1]]
    return " / ".join(harness.percent(each, 2) for each in best.T)


def main(arguments):
    methods = "default", *(gaussian_peers.PEERS if arguments.peers else ())
    row = harness.table("Mean / final accuracy, %", "stream", *methods)
    for name in arguments.streams:
        streams = (stream(name, arguments, seed) for seed in range(arguments.seeds))
        runs = [follow(each, arguments.peers) for each in streams]
        row(name, *(figures(runs, method) for method in methods))


if __name__ == "__main__":
    harness.run(
        main,
        quick={"seeds": 1, "streams": ["split MNIST", *CHECKS]},
        seeds=5,
        stride=5,
        peers=1,
        streams=[*STREAMS, *CHECKS],
    )
