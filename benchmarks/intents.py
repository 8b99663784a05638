"""Intents from sentence embeddings, ten classes at a time, beside peers trained on all rows.

Each peer's setting is chosen on a fifth of the training rows.
"""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from benchmarks.common import harness, sentences, tables
from jaxcl import ContinualClassifier

OURS = {"default": {}, "keep_rows=100": {"keep_rows": 100}, "kernel": {"rule": "kernel"}}
NEW_CLASSES, EXAMPLES = 10, 5


def logistic(strength, **options):
    return LogisticRegression(C=strength, max_iter=300, **options)


class SharedCovariance(LinearDiscriminantAnalysis):
    """LDA that pools once. scikit-learn's forms a covariance for each class, which is slow."""

    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.unique(y), X.shape[1]
        means = np.array([X[y == label].mean(0) for label in self.classes_])
        centred = X - means[np.searchsorted(self.classes_, y)]
        pooled = (centred.T @ centred / len(X)).astype(float) * (1 - self.shrinkage)
        pooled += self.shrinkage * centred.var() * np.eye(len(pooled))
        self.coef_ = np.linalg.solve(pooled, means.T).T
        self.intercept_ = -(self.coef_ * means).sum(1) / 2
        return self


def klda(gamma, shrinkage):
    """Momeni, Mazumder and Liu, "Continual Learning Using a Kernel-Based Method...", 2025."""
    features = RBFSampler(gamma=gamma, n_components=5000, random_state=0)
    return make_pipeline(features, SharedCovariance(shrinkage=shrinkage))


PEERS = {
    "logistic regression": [logistic(strength) for strength in (10, 30, 100, 300)],
    "SVM": [SVC(C=10, gamma=gamma) for gamma in (0.5, 1, 2)],
    "KLDA": [klda(gamma, shrinkage) for gamma in (0.1, 0.3, 1) for shrinkage in (0.01, 0.3)],
}


def tuned(candidates, X, y, by_loss):
    cut = len(y) // 5

    def cost(model):
        model.fit(X[cut:], y[cut:])
        return (
            log_loss(y[:cut], model.predict_proba(X[:cut]))
            if by_loss
            else -model.score(X[:cut], y[:cut])
        )

    return min(candidates, key=cost).fit(X, y)


def accuracy(arguments):
    row = harness.table(
        "The standard split", "data", "model", "accuracy, %", "log loss", "forecast"
    )
    for name in arguments.sets:
        X, y, X_test, y_test = tables.split(*sentences.load(name, arguments), seed=0)
        for title in [*OURS, *arguments.peers]:
            if title in OURS:
                model = ContinualClassifier(**OURS[title])
                for task in np.unique(y // 10):
                    model.partial_fit(X[y // 10 == task], y[y // 10 == task], task=task)
            else:
                model = tuned(PEERS[title], X, y, by_loss=title == "logistic regression")
            has_loss = title not in ("SVM", "KLDA")
            loss = f"{log_loss(y_test, model.predict_proba(X_test)):.3f}" if has_loss else ""
            right = harness.percent(model.score(X_test, y_test))
            row(name, title, right, loss, model.forecast() if title in OURS else "")


def few_examples(arguments):
    X, y, X_test, y_test = tables.split(*sentences.load("Banking77", arguments), seed=0)
    models = {
        "default": ContinualClassifier(),
        'class_weight="balanced"': ContinualClassifier(class_weight="balanced"),
        **{
            f"balanced logistic, C = {x}": logistic(x, class_weight="balanced")
            for x in (1, 10, 100)
        },
    }
    row = harness.table("Ten new intents with five examples, accuracy in %", "model", "new", "old")
    for title, model in models.items():
        found = []
        for random in map(np.random.default_rng, range(arguments.seeds)):
            new = random.choice(77, NEW_CLASSES, replace=False)
            examples = [random.choice(np.flatnonzero(y == x), EXAMPLES, False) for x in new]
            rows, is_new = np.r_[np.flatnonzero(~np.isin(y, new)), *examples], np.isin(y_test, new)
            right = model.fit(X[rows], y[rows]).predict(X_test) == y_test
            found.append((right[is_new].mean(), right[~is_new].mean()))
        row(title, *map(harness.percent, np.transpose(found)))


def main(arguments):
    for part in arguments.parts:
        globals()[part](arguments)


if __name__ == "__main__":
    harness.run(
        main,
        quick={"sets": ["Banking77"], "peers": ["logistic regression"], "seeds": 1},
        parts=["accuracy", "few_examples"],
        sets=["Banking77", "CLINC150"],
        peers=[*PEERS],
        seeds=5,
    )
