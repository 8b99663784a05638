"""Correct a single model of UCI HAR with a signed ensemble, for several values of `rehearsal`."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from benchmarks.common import harness
from jaxcl import PersonalizedEnsemble, datasets, votes_of

EXPERTS = {
    "linear discriminant": LinearDiscriminantAnalysis(),
    "naive Bayes": GaussianNB(),
    "tree": DecisionTreeClassifier(max_depth=4, random_state=0),
}
REHEARSALS = (None, 1.0, 5.0, 25.0)


def main(arguments):
    data = datasets.har(arguments.data)
    y, person, classes = data.y[data.is_test], data.subject[data.is_test], np.unique(data.y)
    halves = [np.array_split(np.flatnonzero(person == each), 2) for each in np.unique(person)]
    early, late = map(np.concatenate, zip(*halves, strict=True))
    columns = "expert", "labels", "alone", *(f"rehearsal={each}" for each in REHEARSALS)
    row = harness.table("Error on each person's later half, %", *columns)
    for name, expert in EXPERTS.items():
        expert.fit(data.X[~data.is_test], data.y[~data.is_test])
        votes = votes_of([expert], data.X[data.is_test], vote_classes=classes)
        is_wrong = classes[votes[:, 0].argmax(1)] != y
        wrong = early[is_wrong[early]]
        lessons = {
            "one correction": wrong[np.unique(person[wrong], return_index=True)[1]],
            "all, as recorded": early,
            "corrections only": wrong,
        }
        for labels, rows in lessons.items():
            errors = [is_wrong[late].mean()]
            for rehearsal in REHEARSALS:
                settings = {"rehearsal": rehearsal}
                model = PersonalizedEnsemble(signed=True, vote_classes=classes, settings=settings)
                model.partial_fit(votes[rows], y[rows], user=person[rows])
                errors.append(1 - model.score(votes[late], y[late], person[late]))
            row(name, labels, *(harness.percent(error, 1) for error in errors))


if __name__ == "__main__":
    harness.run(main, quick={})
