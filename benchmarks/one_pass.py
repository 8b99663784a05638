"""All 60,000 rows in one pass, one class at a time, on fixed random convolutions."""

import numpy as np

from benchmarks.common import harness, image_streams
from jaxcl import ContinualClassifier, features


def main(arguments):
    def describe(images):
        return np.asarray(features.random_convolutions(images, arguments.filters))

    row = harness.table("Final accuracy, %", "data", "features", "accuracy", "forecast", "rule")
    for name in ("mnist", "fashion_mnist"):
        X, y, X_test, y_test = image_streams.images(name, arguments.data)
        model = ContinualClassifier(covariance="shared")
        for label in range(10):
            model.partial_fit(describe(X[y == label]), y[y == label], task=label)
        accuracy = harness.percent(model.score(describe(X_test), y_test), 2)
        row(name, model.n_features_in_, accuracy, model.forecast(), model.describe_rule())


if __name__ == "__main__":
    harness.run(main, quick={"filters": 16}, filters=128)
