"""`novelty` beside the Mahalanobis distance: for unseen classes, and for out-of-scope queries."""

import warnings

import numpy as np
from sklearn.covariance import EmpiricalCovariance, LedoitWolf
from sklearn.metrics import roc_auc_score

from benchmarks.common import harness, tables
from jaxcl import ContinualClassifier

TABLES = "USPS", "WISDM", "UCI HAR", "letter", "satimage", "segment", "texture", "penbased"
RATES = (0.01, 0.05)


def mahalanobis(kind, X, y, queries):
    scale = np.where(X.std(0) > 0, X.std(0), 1).astype(float)
    X, queries, labels = X / scale, queries / scale, np.unique(y)
    means = np.array([X[y == label].mean(0) for label in labels])
    precision = kind().fit(X - means[np.searchsorted(labels, y)]).precision_
    to_means = (means @ precision * means).sum(1) - 2 * queries @ precision @ means.T
    return to_means.min(1) + (queries @ precision * queries).sum(1)


def trials(name, arguments):
    """Rows to learn, their labels, queries, and which of those are novel."""
    X, y, _ = tables.rows(name, arguments.data)
    X, y, X_test, y_test = tables.split(X, y, None, seed=1)
    if name == "Banking77":
        queries = np.r_[X_test, tables.load(name, arguments.data)["out_of_scope"]]
        yield X, y, queries, np.arange(len(queries)) >= len(X_test)
        return
    for unseen in np.unique(y)[: arguments.classes]:
        yield X[y != unseen], y[y != unseen], X_test, y_test == unseen


def main(arguments):
    warnings.filterwarnings("ignore", ".*lies far outside")
    alarms = [f"at {rate:.0%}{kept}" for kept in ("", ", keep_rows=100") for rate in RATES]
    title = "AUROC, and false alarms in %"
    row = harness.table(title, "data", "novelty", "Mahalanobis", "with Ledoit-Wolf", *alarms)
    for name in arguments.tables:
        areas, rates = [], []
        for X, y, queries, is_novel in trials(name, arguments):
            models = [ContinualClassifier(keep_rows=kept).fit(X, y) for kept in (0, 100)]
            peers = (mahalanobis(kind, X, y, queries) for kind in (EmpiricalCovariance, LedoitWolf))
            areas.append([roc_auc_score(is_novel, x) for x in (models[0].novelty(queries), *peers)])
            usual = queries[~is_novel]
            rates.append([model.is_novel(usual, rate).mean() for model in models for rate in RATES])
        row(
            name, *(f"{x:.3f}" for x in np.mean(areas, 0)), *map(harness.percent, np.mean(rates, 0))
        )


if __name__ == "__main__":
    harness.run(main, quick={"classes": 2}, tables=["Banking77", *TABLES], classes=6)
