"""UCI HAR as a personalisation problem: nearest-neighbour experts, each on three features.

In the order of their numbers, 8 subjects train the experts, 4 give the offline rows, and the
other 18 are the new users.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from benchmarks.common import tables
from jaxcl import datasets

PAIRS = {"upstairs/downstairs": (2, 3), "laying/standing": (6, 5), "sitting/standing": (4, 5)}
TRAINERS, OFFLINE = range(1, 9), range(9, 13)
NEIGHBOURS = 5


@dataclass(frozen=True)
class Votes:
    """Every expert's vote on the rows of the subjects who did not train it."""

    votes: np.ndarray  # (rows, experts) labels
    y: np.ndarray
    subject: np.ndarray

    def where(self, rows):
        return Votes(self.votes[rows], self.y[rows], self.subject[rows])

    def split(self, seed):
        """The offline rows and the users' rows: shuffled, or with no seed as recorded."""
        offline = self.where(np.isin(self.subject, OFFLINE))
        online = self.where(~np.isin(self.subject, OFFLINE))
        offline = offline.where(np.random.default_rng(seed or 0).permutation(len(offline.y)))
        if seed is not None:
            online = online.where(np.random.default_rng(seed).permutation(len(online.y)))
        return offline, online

    def agreement(self):
        return np.where(self.votes == self.y[:, None], 1, -1).astype(np.int8)

    def ballots(self, labels):
        """Each subject's votes and labels as positions among `labels`, and which rows are real."""
        users = [np.flatnonzero(self.subject == subject) for subject in np.unique(self.subject)]
        steps = max(map(len, users))
        rows = np.stack([np.pad(own, (0, steps - len(own)), constant_values=-1) for own in users])
        votes = np.where(rows[..., None] < 0, -1, labels.searchsorted(self.votes)[rows])
        return votes, labels.searchsorted(self.y)[rows], rows >= 0

    def streams(self, steps=None):
        """Agreements (users, steps, experts), padded with zeros."""
        users = [self.where(self.subject == s).agreement() for s in np.unique(self.subject)]
        steps = steps or max(map(len, users))
        return np.stack([np.pad(rows, ((0, steps - len(rows)), (0, 0))) for rows in users])


def expert_votes(data, classes, experts=187):
    """Train experts on consecutive triples of features, evenly spaced if there are more triples."""
    wanted, trains = np.isin(data.y, classes), np.isin(data.subject, TRAINERS)
    train, rest = wanted & trains, wanted & ~trains
    votes = [
        KNeighborsClassifier(NEIGHBOURS).fit(columns[train], data.y[train]).predict(columns[rest])
        for first in 3 * np.linspace(0, data.X.shape[1] // 3 - 1, experts).round().astype(int)
        for columns in [data.X[:, first : first + 3]]
    ]
    return Votes(np.stack(votes, 1), data.y[rest], data.subject[rest])


def wisdm_votes(folder):
    """The same for WISDM's 36 subjects and 14 triples."""
    saved = tables.load("WISDM", folder)
    data = datasets.Dataset(scale(saved["X"].astype(float)), saved["y"], None, saved["subject"])
    return expert_votes(data, range(6), 14)
