"""People for whom a shipped model is personalised: real ones, and some that are made up.

Each data set gives `X`, `y` from 0 and `person`, with each person's rows in time order.
"""

from dataclasses import dataclass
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


def folds(name, folder, hidden=None, by_class=True):
    """The data set's folds. No model is taught the class `hidden`, which is then numbered last.

    Unless it is `by_class`, a person's rows are cut just once, in the middle.
    """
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
        halves = [_halves(np.flatnonzero(person == each), y * by_class) for each in new]
        early, late = map(np.concatenate, zip(*halves, strict=True))
        yield Fold(X, y, person, fitted, shipped, offline, early, late)


def _halves(rows, y):
    halves = [np.array_split(rows[y[rows] == label], 2) for label in np.unique(y[rows])]
    early, late = (np.sort(np.concatenate(half)) for half in zip(*halves, strict=True))
    return early[np.linspace(0, len(early) - 1, min(len(early), MOST_EARLY)).astype(int)], late
