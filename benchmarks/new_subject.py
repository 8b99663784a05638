"""A new UCI HAR subject with a few labelled rows a class, beside the other subjects' model."""

import copy

import numpy as np

from benchmarks.common import harness
from jaxcl import ContinualClassifier, datasets

KNOWN_SUBJECTS = 12  # The other 18 are new, one at a time.


def main(arguments):
    data = datasets.har(arguments.data)
    known, random = data.subject <= KNOWN_SUBJECTS, np.random.default_rng(0)
    others = ContinualClassifier().fit(data.X[known], data.y[known], task=data.subject[known])
    linear = ContinualClassifier("discriminant").merge(others)
    row = harness.table(
        "Accuracy on the subject's other rows, %",
        "rows a class",
        "others' model",
        "with those rows",
        "others' discriminant",
    )
    for shots in (1, 3):
        results = []
        for subject in np.unique(data.subject[~known]).tolist()[: arguments.subjects]:
            X, y = data.X[data.subject == subject], data.y[data.subject == subject]
            given = np.concatenate(
                [
                    random.choice(np.flatnonzero(y == label), shots, replace=False)
                    for label in np.unique(y)
                ]
            )
            # Neighbouring rows overlap by half, so a given row's neighbours are not tested.
            rest = ~np.isin(np.arange(len(y)), [given - 1, given, given + 1])
            model = copy.copy(others).partial_fit(X[given], y[given], task=subject)
            results.append(
                [
                    each.score(X[rest], y[rest], task=task)
                    for each, task in [(others, None), (model, subject), (linear, None)]
                ]
            )
        row(shots, *map(harness.percent, np.mean(results, 0)))


if __name__ == "__main__":
    harness.run(main, quick={"subjects": 2}, subjects=18)
