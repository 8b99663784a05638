"""A store as moments: numbered in sorted order, with columns centred and scaled by their range."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxcl._host.ids import Id, ordered, positions
from jaxcl.estimators.continual.storage import columns, wild
from jaxcl.estimators.continual.storage.store import FORMS, Key, Store, widths
from jaxcl.selection import few_rows
from jaxcl.selection.folds import Folds
from jaxcl.stats.forms import Ragged
from jaxcl.stats.moments import Moments


class View:
    """The units and the class numbers in which rules see rows."""

    def __init__(self, store: Store, classes: Sequence[Id], ignored: Collection[Id] = ()) -> None:
        """Tasks that are `ignored` have no say in the units."""
        self._class_number = positions(classes)
        store, keys, far = self._tamed(store)
        heeded = [key for key in keys if key[1] not in ignored]
        heeded = [key for key in heeded if key not in far] or heeded
        self.centre = columns.centre(store, heeded)
        limits = store.extremes({key[1] for key in heeded})
        # A column that never varied says nothing, whatever it holds later.
        varies, scale = columns.varying(store, heeded, limits), widths(limits)
        few = _are_few(store, heeded)
        if few and varies.any():
            # A few rows' range is mostly chance, or else just what tells the classes apart.
            squares = columns.by_class(store, heeded)
            share = few_rows.unlikeness(squares.within[varies], squares.freedom)
            scale = scale**share * scale[varies].max() ** (1 - share)
        self.scale: np.ndarray = scale.astype(store.dtype)
        self.gain: np.ndarray = np.where(varies, 1 / self.scale, 0).astype(store.dtype)
        self.folds = self._folds(store, keys, few)

    def folds_of(self, other: Store) -> Folds:
        """Another store with some of these classes, in these units."""
        return self._folds(*self._tamed(other)[:2], few=False)

    def _tamed(self, store: Store) -> tuple[Store, list[Key], set[Key]]:
        """As `wild.tamed`, with the keys sorted by task, class and fold."""
        task_number, class_number = positions(ordered(store.limits)), self._class_number
        keys = sorted(store.parts, key=lambda k: (task_number[k[1]], class_number[k[2]], k[0]))
        store, far = wild.tamed(store, keys)
        return store, [key for key in keys if key in store.parts], far

    def _folds(self, store: Store, keys: list[Key], few: bool) -> Folds:
        task_number = positions(ordered(store.limits))
        parts, classes = [store.parts[key] for key in keys], len(self._class_number)
        by_part = [
            task_number[task] * classes + self._class_number[label] for _, task, label in keys
        ]
        codes, cell = np.unique(by_part, return_inverse=True)
        means = np.empty((len(keys), store.features), self.gain.dtype)
        for row, part in zip(means, parts, strict=True):
            np.subtract(part.mean, self.centre, out=row, casting="unsafe")
        means *= self.gain
        groups = positions(dict.fromkeys(map(store.group, keys)))
        moments = Moments(
            weights=np.array([part.weight for part in parts], np.float32),
            counts=np.array([part.weight / part.typical for part in parts], np.float32).clip(1),
            means=means.astype(np.float32, copy=False),
            cell=cell,
            codes=codes,
            group=np.array([groups[store.group(key)] for key in keys]),
            multipliers=np.ones(len(groups), np.float32),
            scatters=Ragged.of([store.scatters[group] for group in groups], self.scale, self.gain),
            tasks=len(task_number),
            classes=classes,
            own_scatters=FORMS[store.form] == "cell",
            unbiased=True,
        )
        fold, rows = np.array([key[0] for key in keys]), np.array([part.rows for part in parts])
        return Folds(moments, fold, rows, store.form, few=few)


def _are_few(store: Store, keys: list[Key]) -> bool:
    classes = len({key[2] for key in keys})
    copies = len(keys) == classes and not columns.within_parts(store, keys).any()
    return copies or sum(store.parts[key].rows for key in keys) <= few_rows.FEW_ROWS * classes
