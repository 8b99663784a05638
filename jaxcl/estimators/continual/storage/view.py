"""A store as moments: numbered in sorted order, with columns centred and scaled by their range."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from jaxcl._host.ids import Id, ordered, positions
from jaxcl.estimators.continual.storage.store import FORMS, Store, widths
from jaxcl.selection.folds import Folds
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments


class View:
    """The units and the class numbers in which rules see rows."""

    def __init__(self, store: Store, classes: Sequence[Id], ignored: Collection[Id] = ()) -> None:
        """Tasks that are `ignored` have no say in the units."""
        self._class_number = positions(classes)
        limits = [store.limits[task] for task in store.limits if task not in ignored]
        least = functools.reduce(np.minimum, (each[0] for each in limits))
        greatest = functools.reduce(np.maximum, (each[1] for each in limits))
        self.scale = widths(np.stack([least, greatest]))
        # A column that never varied says nothing, whatever it holds later.
        self.gain = np.where(greatest > least, 1 / self.scale, 0).astype(np.float32)
        parts = [store.parts[key] for key in self._sorted(store) if key[1] not in ignored]
        weight = sum(part.weight for part in parts)
        self.centre = sum(part.weight / weight * part.mean for part in parts)

    def folds(self, store: Store) -> Folds:
        """This store, or another with some of its classes, sorted by task, class and fold."""
        keys, task_number = self._sorted(store), positions(ordered(store.limits))
        parts, classes = [store.parts[key] for key in keys], len(self._class_number)
        by_part = [
            task_number[task] * classes + self._class_number[label] for _, task, label in keys
        ]
        codes, cell = np.unique(by_part, return_inverse=True)
        means = np.empty((len(keys), store.features), np.float32)
        for row, part in zip(means, parts, strict=True):
            np.subtract(part.mean, self.centre, out=row, casting="unsafe")
        means *= self.gain
        groups = positions(dict.fromkeys(map(store.group, keys)))
        moments = Moments(
            weights=np.array([part.weight for part in parts], np.float32),
            counts=np.array([part.weight / part.typical for part in parts], np.float32).clip(1),
            means=means,
            cell=cell,
            codes=codes,
            group=np.array([groups[store.group(key)] for key in keys]),
            multipliers=np.ones(len(groups), np.float32),
            scatters=Ragged([store.scatters[group] for group in groups], self.scale, self.gain),
            tasks=len(task_number),
            classes=classes,
            own_scatters=FORMS[store.form] == "cell",
            unbiased=True,
        )
        fold, rows = np.array([key[0] for key in keys]), np.array([part.rows for part in parts])
        return Folds(moments, fold, rows, store.form)

    def _sorted(self, store: Store) -> list[tuple[int, Id, Id]]:
        task_number, class_number = positions(ordered(store.limits)), self._class_number
        return sorted(store.parts, key=lambda k: (task_number[k[1]], class_number[k[2]], k[0]))
