"""People for whom a shipped model is personalised: real ones, and some that are made up.

Each data set gives `X`, `y` from 0 and `person`, with each person's rows in time order.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from lightgbm import LGBMClassifier
from scipy import ndimage
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB

from benchmarks.common import image_streams, tables
from jaxcl import datasets
from jaxcl._core.codes import rows_by_code
from jaxcl._core.padding import thinned

FOLDS, MOST_EARLY = 3, 120
TREES = LGBMClassifier(verbose=-1, n_jobs=1)
FOREST = RandomForestClassifier(30, random_state=0)


def wisdm(folder):
    data = tables.load("WISDM", folder)
    return data["X"], data["y"], data["subject"]


def har(folder):
    """Every fourth feature."""
    data = datasets.har(folder)
    return data.X[:, ::4], data.y - 1, data.subject


def writers(folder, count=24):
    """USPS digits. Each simulated writer turns, slants and shifts them in a way of their own."""
    X, y, _ = tables.rows("USPS", folder)
    random, person = np.random.default_rng(0), np.arange(200 * count) % count
    warps, shifts = np.eye(2) + random.normal(0, 0.3, (count, 2, 2)), random.normal(size=(count, 2))
    images = [
        ndimage.affine_transform(image, warp, 7.5 - 7.5 * warp.sum(1) + shift, order=1, cval=-1)
        for image, warp, shift in zip(
            X.reshape(-1, 16, 16), warps[person], shifts[person], strict=False
        )
    ]
    return np.reshape(images, (-1, 256)), y[: len(person)], person


def messages(folder, count=18):
    """Banking77's embeddings. Each simulated person files 12 of its 77 intents in 30 folders.

    A third of a person's intents go in a folder of their own choice, and not in the usual one.
    """
    X, intent, _ = tables.rows("Banking77", folder)
    random, rows, folders = np.random.default_rng(0), [], []
    unused = random.permutation(len(X))
    for _ in range(count):
        own, filing = random.choice(77, 12, replace=False), np.arange(77) % 30
        filing[own[:4]] = random.integers(0, 30, 4)
        rows.append(unused[np.isin(intent[unused], own)][:160])
        folders.append(filing[intent[rows[-1]]])
        unused = unused[~np.isin(unused, rows[-1])]
    return X[np.concatenate(rows)], np.concatenate(folders), np.arange(count).repeat(160)


def alike(folder, count=18):
    """USPS digits dealt out at random, so that people do not differ, and little can be gained."""
    X, y, _ = tables.rows("USPS", folder)
    return X[: 200 * count], y[: 200 * count], np.arange(200 * count) % count


def wardrobes(folder, count=18):
    """Fashion-MNIST at half size. Each simulated person has a lighting, and renames one class."""
    images, y = (each[: 200 * count] for each in image_streams.images("fashion_mnist", folder)[:2])
    random, person = np.random.default_rng(0), np.arange(len(y)) % count
    X = images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(len(y), -1)
    powers, glare = random.lognormal(0, 0.5, (count, 1)), random.uniform(0, 0.3, (count, 1))
    old, new = random.integers(0, 10, (2, count))[:, person]
    return X ** powers[person] + glare[person], np.where(y == old, new, y), person


def spells(name, count, folder):
    """A recorded stream, cut into spells of time that stand for people."""
    with np.load(datasets.locate(folder, "streams") / f"{name}.npz") as data:
        return data["X"], data["y"], np.arange(len(data["y"])) * count // len(data["y"])


# Each data set, and the kind of model that is shipped for it. Naive Bayes is far too confident.
DATA = {
    "WISDM": (wisdm, TREES),
    "HAR": (har, TREES),
    "writers": (writers, LogisticRegression(C=0.1, max_iter=300)),
    "messages": (messages, LogisticRegression(C=10, max_iter=300)),
    "alike": (alike, LogisticRegression(C=0.1, max_iter=300)),
    "typists": (partial(spells, "keystroke", 8), GaussianNB()),
    # Nothing was chosen on these three. Keep it so.
    "wardrobes": (wardrobes, LogisticRegression(C=0.1, max_iter=300)),
    "gas": (partial(spells, "gas_partial", 12), FOREST),
    "outdoor": (partial(spells, "outdoor", 12), FOREST),
}


@dataclass(frozen=True)
class Fold:
    """One model, trained on the offline people, and shipped to the others.

    Attributes:
        shipped: For a new person's row, the model's probabilities. For an offline person's row,
            those of a model that was trained without that person.
        early: The new people's rows to learn from: the first half of each of their classes, thinned
            evenly to at most `MOST_EARLY` rows a person.
        late: Their rows to test on: the second half of each class.
    """

    X: np.ndarray
    y: np.ndarray
    person: np.ndarray
    model: object
    shipped: np.ndarray
    offline: np.ndarray
    early: np.ndarray
    late: np.ndarray


def folds(name, folder, hidden=None):
    """The data set's folds. No model is taught the class `hidden`, which is then numbered last."""
    load, model = DATA[name]
    X, y, person = load(folder)
    X, y = X.astype(np.float32), y.astype(int)
    if hidden is not None:
        y = np.where(y == hidden, y.max(), y - (y > hidden))
    known = y < y.max() + (hidden is None)
    for fold in range(FOLDS):
        new = np.unique(person)[fold::FOLDS]
        offline = np.flatnonzero(~np.isin(person, new) & known)
        rows = X[offline], y[offline]
        fitted = clone(model).fit(*rows)
        shipped = np.zeros((len(y), y[known].max() + 1), np.float32)
        shipped[:, fitted.classes_] = fitted.predict_proba(X)
        shipped[np.ix_(offline, fitted.classes_)] = cross_val_predict(
            model, *rows, groups=person[offline], cv=GroupKFold(4), method="predict_proba"
        )
        halves = _halves(np.flatnonzero(np.isin(person, new)), person, y)
        yield Fold(X, y, person, fitted, shipped, offline, *halves)


def cut_once(fold):
    """Each new person's rows are cut in the middle, whatever their classes."""
    rows = np.flatnonzero(np.isin(fold.person, fold.person[fold.late]))
    early, late = _halves(rows, fold.person, 0 * fold.y)
    return replace(fold, early=early, late=late)


def half_shown(fold):
    """Each new person teaches a random half of their classes, and is tested on all of them."""
    random, kept = np.random.default_rng(0), []
    for own in by_person(fold.early, fold.person):
        classes = random.permutation(np.unique(fold.y[own]))
        kept.append(own[np.isin(fold.y[own], classes[: (len(classes) + 1) // 2])])
    return replace(fold, early=np.concatenate(kept))


def without_test_rows(fold):
    """The early rows are halved again, so that defaults can be compared on them alone."""
    early, late = _halves(fold.early, fold.person, fold.y)
    return replace(fold, early=early, late=late)


def by_person(rows, person):
    return [rows[at] for _, at in rows_by_code(person[rows])]


def _halves(rows, person, y):
    early, late = [], []
    for own in by_person(rows, person):
        halves = [np.array_split(own[at], 2) for _, at in rows_by_code(y[own])]
        first, second = (np.sort(np.concatenate(half)) for half in zip(*halves, strict=True))
        early.append(thinned(first, MOST_EARLY))
        late.append(second)
    return np.concatenate(early), np.concatenate(late)
