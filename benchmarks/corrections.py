"""Personalise a shipped model for new people: the gain, the share made worse, and the speed."""

import functools
import itertools
import time

import jax
import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.common import harness, people
from jaxcl import (
    ContinualClassifier,
    PersonalizedClassifier,
    PersonalizedEnsemble,
    corrections,
    sharding,
    votes_of,
)
from jaxcl._core import empirical
from jaxcl._core.codes import ranks

# For each way of teaching: the chance that a right answer is labelled, that a mistake is corrected
# and that a correction is wrong, and whether the other rows are given as let pass.
LESSONS = {
    "all labels": (1, 1, 0, True),
    "corrections alone": (0, 1, 0, False),
    "3 in 10 corrected": (0, 0.3, 0, True),
    "10% wrong": (0, 1, 0.1, True),
}
JOGGING = 1  # the class that WISDM's people add
OWN_WEIGHT = 10  # of a person's rows in retraining
SWEPT = {"relevance": 2, "shipped_relevance": 2, "noise": 2, "pass_noise": 3, "pass_bias": 3}
SWEPT |= {"takeover": 2, "caution": 2, "memory": 10}
SWEPT |= {"SETTINGS_PULL": 10, "SAME_PLACE": 3, "UNDOING_REACH": 2, "SCALE_OF_ONE_ROW": 3}
SWEPT |= {"COST_OF_HARM": 4, "COST_OF_SURPRISE": 4}
SWEPT |= {"ROWS_TO_SHOW": 3, "UNSHOWN_REACH": 2, "HABITUAL_MISTAKE": 2}


def labels_of(fold, rows, answers, lesson):
    """What people say of these answers to their rows: a label, or -1 for nothing."""
    right, corrected, wrong, _ = lesson
    y, classes = fold.y[rows], fold.shipped.shape[1]
    notice, slip, other = np.random.default_rng(0).random((3, len(fold.y)))[:, rows]
    said = np.where(slip < wrong, (y + 1 + (other * (classes - 1)).astype(int)) % classes, y)
    return np.where(notice < np.where(answers == y, right, corrected), said, -1)


def labelled(fold, lesson):
    """The early rows that get a label when people judge the shipped answers, and those labels."""
    y = labels_of(fold, fold.early, fold.shipped[fold.early].argmax(1), lesson)
    return fold.early[y >= 0], y[y >= 0]


def given(fold, rows):
    return {"X": fold.X[rows], "shipped": fold.shipped[rows], "user": fold.person[rows]}


# A method takes a fold, and returns a function from a lesson to the late rows' probabilities.


def shipped(fold):
    return lambda lesson: fold.shipped[fold.late]


def personalized(fold, fit="people", own_answers=False, settings=None):
    """With `own_answers`, people judge the personalised answers, and not the shipped ones."""
    start = PersonalizedClassifier(list(range(fold.shipped.shape[1])), settings=settings)
    if fit == "people":
        start.fit(y=fold.y[fold.offline], **given(fold, fold.offline))
    elif fit == "scales":
        start.fit(fold.X[fold.offline])

    def run(lesson):
        model = clone(start).merge(start) if fit else clone(start)
        turns = ranks(fold.person[fold.early])
        for turn in range(turns.max() + 1 if own_answers else 1):
            rows = fold.early[turns == turn] if own_answers else fold.early
            answers = (model if own_answers else start).predict(**given(fold, rows))
            y = labels_of(fold, rows, answers, lesson)
            kept = (y >= 0) | lesson[3]
            model.partial_fit(y=np.where(y < 0, None, y)[kept], **given(fold, rows[kept]))
        return model.predict_proba(**given(fold, fold.late))

    return run


def for_each_person(fold, fit, X, share=1.0):
    """Fit a classifier to each person's labelled rows. It has this share beside the shipped one."""

    def run(lesson):
        rows, y = labelled(fold, lesson)
        found = np.pad(fold.shipped, [(0, 0), (0, fold.y.max() + 1 - fold.shipped.shape[1])])
        for late in people.by_person(fold.late, fold.person):
            if (own := fold.person[rows] == fold.person[late[0]]).any():
                model = fit(rows[own], y[own])
                found[late] *= 1 - share
                found[np.ix_(late, model.classes_)] += share * model.predict_proba(X[late])
        return found[fold.late]

    return run


def retrained(fold):
    def fit(rows, y):
        weights = np.r_[np.ones(len(fold.offline)), np.full(len(y), OWN_WEIGHT)]
        X, y = fold.X[np.r_[fold.offline, rows]], np.r_[fold.y[fold.offline], y]
        return clone(fold.model).fit(X, y, sample_weight=weights)

    return for_each_person(fold, fit, fold.X)


def neighbours(fold, share):
    Z = StandardScaler().fit(fold.X[fold.offline]).transform(fold.X)

    def fit(rows, y):
        return KNeighborsClassifier(min(len(y), 3), weights="distance").fit(Z[rows], y)

    return for_each_person(fold, fit, Z, share)


def ensemble(fold, signed):
    """Signed, the shipped model is the one expert. Otherwise each offline person adds an LDA."""
    votes, classes = fold.shipped[:, None], list(range(fold.shipped.shape[1]))
    if not signed:
        owns = people.by_person(fold.offline, fold.person)
        lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        experts = [clone(lda).fit(fold.X[x], fold.y[x]) for x in owns if len(set(fold.y[x])) > 1]
        votes = np.hstack([votes, votes_of(experts, fold.X, vote_classes=classes)])

    def run(lesson):
        rows, y = labelled(fold, lesson)
        model = PersonalizedEnsemble(vote_classes=classes, signed=signed)
        model.partial_fit(votes[rows], y, user=fold.person[rows])
        return model.predict_proba(votes[fold.late], fold.person[fold.late])

    return run


def transfer(fold):
    def run(lesson):
        rows, y = labelled(fold, lesson)
        rows, y = np.r_[fold.offline, rows], np.r_[fold.y[fold.offline], y]
        model = ContinualClassifier(task_classes="all", unknown_task="shared")
        model.fit(fold.X[rows], y, task=fold.person[rows])
        return model.predict_proba(fold.X[fold.late], task=fold.person[fold.late])

    return run


OURS = {
    "shipped": shipped,
    "jaxcl": personalized,
    "jaxcl, scales only": functools.partial(personalized, fit="scales"),
    "jaxcl, no fit": functools.partial(personalized, fit=None),
}
REAL_PEOPLE = {
    "jaxcl, judged on its own answers": functools.partial(personalized, own_answers=True),
    "3 nearest own rows": functools.partial(neighbours, share=1.0),
    "the same, averaged with shipped": functools.partial(neighbours, share=0.5),
    "signed ensemble of one": functools.partial(ensemble, signed=True),
    "ensemble of experts": functools.partial(ensemble, signed=False),
    "transfer rule": transfer,
}


def judged(folds, method, lessons):
    """For each lesson: the people's mean accuracy, their share made worse, and the log loss."""
    results = [[] for _ in lessons]
    for fold in folds:
        run, y, person = method(fold), fold.y[fold.late], fold.person[fold.late]
        for result, lesson in zip(results, lessons, strict=True):
            found = np.pad(run(lesson), [(0, 0), (0, 1)])
            losses = -np.log(found[np.arange(len(y)), y].clip(1e-6))
            scores = np.c_[found.argmax(1) == y, fold.shipped[fold.late].argmax(1) == y, losses]
            result += [scores[person == each].mean(0) for each in np.unique(person)]
    return [
        f"{100 * ours.mean():.1f} ({np.mean(ours < theirs - 0.02):.0%}) {loss.mean():.2f}"
        for ours, theirs, loss in np.transpose(results, (0, 2, 1))
    ]


def cells(folds, variants, method):
    """A row of a table: each lesson, and then each variant of the folds with all labels."""
    more = [judged(each, method, [LESSONS["all labels"]])[0] for each in variants.values()]
    return [*judged(folds, method, LESSONS.values()), *more]


def accuracy(name, arguments):
    def folds(**options):
        return [*itertools.islice(people.folds(name, arguments.data, **options), arguments.folds)]

    plain, methods = folds(), OURS | (REAL_PEOPLE if name in ("WISDM", "HAR") else {})
    variants = {"half the classes": [*map(people.half_shown, plain)]}
    if name == "WISDM":
        variants["one cut"] = [*map(people.cut_once, plain)]
        variants["an added class"] = folds(hidden=JOGGING)
    if name in ("WISDM", "HAR") and not arguments.quick:
        methods["LightGBM, retrained"] = retrained
    title = f"{name}: accuracy in % (people made over two points worse) and log loss"
    row = harness.table(title, "method", *LESSONS, *variants)
    for label, method in methods.items():
        row(label, *cells(plain, variants, method))


def sweep(arguments):
    """Divide and multiply each default by a factor, on early rows of WISDM and the writers."""
    folds = [next(people.folds(name, arguments.data)) for name in ("WISDM", "writers")]
    folds = [*map(people.without_test_rows, folds)]
    variants = {"half the classes": [*map(people.half_shown, folds)]}
    row = harness.table("Other defaults", "setting", "value", *LESSONS, *variants)
    fits = {name: "people" if name.isupper() else "scales" for name in SWEPT}
    fits["SCALE_OF_ONE_ROW"] = None
    for name, factor in SWEPT.items():
        usual = getattr(empirical if name.isupper() else corrections.Settings(), name)
        for value in usual / factor, usual * factor, usual:
            if name.isupper():
                setattr(empirical, name, value)
                jax.clear_caches()
            settings = {} if name.isupper() else {name: value}
            method = functools.partial(personalized, fit=fits[name], settings=settings)
            row(name, f"{value:g}", *cells(folds, variants, method))


def speed(arguments):
    random, size = np.random.default_rng(0), (arguments.people, arguments.rows)
    X = random.standard_normal((*size, 64), np.float32)
    P, y = random.dirichlet(np.ones(10), size).astype(np.float32), random.integers(-1, 10, size)
    ids, title = np.indices(size)[0], f"{size[0]:,} people, {size[1]} rows each"
    row = harness.table(f"{title}, 64 features and 10 classes", "", "")

    start, model = time.perf_counter(), PersonalizedClassifier(list(range(10)))
    model.fit(*(np.concatenate(each[:100]) for each in (X, y.clip(0), P, ids)))
    row("seconds to fit 100 people, with compiling", f"{time.perf_counter() - start:.1f}")
    settings = model.settings_
    simulate = functools.partial(corrections.simulate, settings=settings, mesh=sharding.mesh())
    call, compiling = harness.compiled(simulate, X, P, y)
    took, run = harness.seconds(call)
    row("simulate: rows a second", f"{y.size / took:,.0f}, after {compiling:.1f} s of compiling")
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(run.state))
    row("KiB of a person's state", f"{held / len(y) / 1024:.0f}")
    row("simulate: peak GiB", f"{harness.peak_gib():.1f}")
    del run

    rows = [np.concatenate(each) for each in (X, np.where(y < 0, None, y), P, ids)]
    model.partial_fit(*(each[: size[1]] for each in rows))
    took, _ = harness.seconds(model.partial_fit, *rows)
    row("partial_fit: rows a second", f"{y.size / took:,.0f}")
    x, label, shares, user = (each[:1] for each in rows)
    calls = {
        "predict": lambda: model.predict(x, shares, user),
        "partial_fit": lambda: model.partial_fit(x, label, shares, user),
    }
    for name, least in harness.race(calls, 100).items():
        row(f"{name} of one row, microseconds", f"{1e6 * least:.0f}")


def main(arguments):
    for part in arguments.parts:
        if part in people.DATA:
            accuracy(part, arguments)
        else:
            {"settings": sweep, "speed": speed}[part](arguments)


if __name__ == "__main__":
    quick = {"parts": ["WISDM", "speed"], "folds": 1, "people": 500}
    parts = [*people.DATA, "speed", "settings"]
    harness.run(main, quick=quick, parts=parts, folds=people.FOLDS, people=10_000, rows=100)
