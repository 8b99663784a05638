"""The store in which a `ContinualClassifier` keeps its statistics.

A *cell* is one class of one task. A *part* is the rows of one cell that fell in one fold. The store
holds a `Part` for each part, and a `Scatter` for each *group* of parts. Its *form* says which parts
share a group, and a `Budget` chooses the form. Tasks and classes are numbers here: the estimator
knows their ids.

A store never changes. An update returns a new store that shares every array it did not touch. So a
refused call loses nothing, and another thread sees the old model or the new one. That is also why
each part has its own arrays: with all means in one array, every new row would copy them all.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.checks import format_bytes, number, one_of, require, whole
from jaxcl._core.containers import LARGEST, array, checked, container
from jaxcl.stats.scatter import Scatter, picked, thin_limit, total

# A part's *key* is one integer that holds its task, class and fold, so keys sort in that order.
# These masks pick out the fields. `key & CELL` is the key of the part's cell.
TASK, LABEL, FOLD = 0x7FFFFF << 40, 0xFFFF << 24, 0xFFFFFF
CELL = TASK | LABEL
# For each form, from the most detailed, the fields that the parts of one group have in common.
FORMS = {
    "cell": CELL | FOLD,
    "low_rank": CELL | FOLD,
    "task": TASK | FOLD,
    "shared": FOLD,
    "diagonal": TASK | FOLD,
}
BOOKKEEPING = 600  # bytes of Python objects for each part or scatter
# Low rank is chosen only if this many times its size would fit, since no later form is exact again.
ROOM_TO_GROW = 4
PARTS_AT_ONCE = 1024  # Pooling more in one step would take much memory.
TINY = 1e-12  # Squares of a narrower column's deviations come near to underflowing float32.
FAINT = 1e-30  # A smaller deviation comes near to underflowing float32 itself.
# A part keeps the fingerprints of this many different rows. Among more, a single stray row hardly
# matters, and it keeps only a sample. That is enough to catch a stray batch of 1% of a cell.
MOST_PRINTS, SAMPLED_PRINTS = 1024, 128


def key_of(task: Any, label: Any, fold: Any) -> Any:
    """Pack numbers, or arrays of them, into keys."""
    return task << 40 | label << 24 | fold


def task_of(key: Any) -> Any:
    """Return the task's number in a key, or in each of an array of keys."""
    return key >> 40


def label_of(key: Any) -> Any:
    """Return the class's number in a key, or in each of an array of keys."""
    return (key & LABEL) >> 24


def keys_by(field: Callable[[int], int], keys: Iterable[int]) -> dict[int, list[int]]:
    """List keys under what a function such as `task_of` makes of them."""
    members = defaultdict(list)
    for key in keys:
        members[field(key)].append(key)
    return members


@container
class Part:
    """All that is kept of some rows, except for their scatter.

    Attributes:
        rows: How many there are.
        weight: The sum of their weights.
        typical: The weighted mean of their weights.
        mean: Their weighted mean, in float64 so that a large offset costs no precision.
        spread: Each column's standard deviation, and its *lean*: its third central moment over its
            second. One row has none, and nor has a part that began before file format 3.
        prints: The rows' different fingerprints, rising, above the number of rows that have each.
            A large part keeps only the smallest. They show whether a row was learned. A part that
            began before file format 4 has none, and nor have the kernel rule's.
    """

    rows: int = checked(whole(1))
    weight: float = checked(number("(0, inf)"))
    typical: float = checked(number("(0, inf)"))
    mean: np.ndarray = array("features")
    spread: np.ndarray | None = array(2, "features", low=[[0], [-LARGEST]], default=None)
    prints: np.ndarray | None = array(2, None, kind="i", low=0, default=None)

    @property
    def has_spread(self) -> bool:
        """Whether the columns' second and third moments are known, as they are for one row."""
        return self.spread is not None or abs(self.rows) == 1

    @property
    def knows_its_rows(self) -> bool:
        """Whether it has the fingerprint of every one of its rows."""
        return self.prints is not None and bool(self.prints[1].sum() == self.rows)

    @property
    def ends(self) -> np.ndarray:
        """The only two values (2, features) that a column could take and have these moments.

        Their distance is the column's *span*. That is the range of a binary column, and two
        standard deviations of a symmetric one. Unlike a range, a span can be unlearned.
        """
        deviation, lean = np.zeros((2, 1)) if self.spread is None else self.spread.astype(float)
        return self.mean + (lean + np.array([[-1], [1]]) * np.hypot(2 * deviation, lean)) / 2

    def times(self, factor: float) -> "Part":
        """Return the part with every row's weight multiplied."""
        return Part(self.rows, self.weight * factor, self.typical * factor, self.mean, self.spread)


# Some rows of one part: their statistics, what they add to the scatter of the part's group, and
# their least and greatest values (2, features).
Piece = tuple[Part, Scatter, np.ndarray]


def spread_of(second: np.ndarray, third: np.ndarray, unit: np.ndarray | float) -> np.ndarray:
    """Return a part's `spread`, given the central moments of its columns divided by `unit`."""
    lean = np.divide(third, second, np.zeros_like(third), where=second > 0)
    spread = unit * np.array([np.sqrt(np.maximum(second, 0)), lean], float)
    return spread if ((spread[0] > 0) & (spread[0] < FAINT)).any() else spread.astype(np.float32)


def pooled(parts: Sequence[Part]) -> Part:
    """Return the part that holds the rows of all these parts."""
    if len(parts) > PARTS_AT_ONCE:
        starts = range(0, len(parts), PARTS_AT_ONCE)
        return pooled([pooled(parts[start : start + PARTS_AT_ONCE]) for start in starts])
    rows, weights = sum(part.rows for part in parts), np.array([part.weight for part in parts])
    # Measured from the heaviest part, a column that is constant stays exactly so.
    weight, anchor = float(weights.sum()), parts[int(weights.argmax())].mean
    shares, offsets = weights / weight, np.array([part.mean - anchor for part in parts])
    shift, typical = shares @ offsets, float(shares @ [part.typical for part in parts])
    if rows == 1 or not all(part.has_spread for part in parts):
        return Part(rows, weight, typical, anchor + shift)

    none = np.zeros((2, len(anchor)))
    deviations, leans = np.stack([none if x.spread is None else x.spread for x in parts], 1)
    unit = np.maximum(np.abs(offsets), deviations).max(0)  # Plain cubes could overflow or vanish.
    unit[unit == 0] = 1
    offsets, deviations, leans = np.array([offsets - shift, deviations, leans]) / unit
    second = shares @ (deviations**2 + offsets**2)
    third = shares @ (deviations**2 * (leans + 3 * offsets) + offsets**2 * offsets)
    return Part(rows, weight, typical, anchor + shift, spread_of(second, third, unit))


def tallied(prints: np.ndarray) -> np.ndarray:
    """Return a part's `prints`, given its rows' fingerprints, which are sorted in place."""
    prints.sort()
    is_new = prints[1:] != prints[:-1]
    if is_new.all():
        return _bounded(np.array([prints, np.ones(len(prints), np.int64)]))
    return _bounded(np.array(np.unique(prints, return_counts=True)))


def joined_prints(a: Part, b: Part, sign: int = 1) -> np.ndarray | None:
    """Add `b`'s fingerprints to `a`'s, or take them away. One that `a` lacks is then negative."""
    if a.prints is None or b.prints is None:
        return None
    prints, copies = np.concatenate([a.prints, b.prints * [[1], [sign]]], 1)
    order = prints.argsort(stable=True)
    prints = prints[order]
    starts = np.concatenate([[True], prints[1:] != prints[:-1]]).nonzero()[0]
    both = np.array([prints[starts], np.add.reduceat(copies[order], starts)])
    # A sample says nothing of the fingerprints beyond its last.
    if ends := [x.prints[0, -1] for x in (a, b) if x.prints is not None and not x.knows_its_rows]:
        both = both[:, both[0] <= min(ends)]
    both = both.compress(both[1], 1) if sign < 0 else _bounded(both, is_sample=bool(ends))
    return both if both.size else None


def _bounded(prints: np.ndarray, is_sample: bool = False) -> np.ndarray:
    is_sample |= prints.shape[1] > MOST_PRINTS
    return prints[:, :SAMPLED_PRINTS].copy() if is_sample else prints


def combine(a: Part, b: Part, sign: int = 1) -> tuple[Part, np.ndarray]:
    """Add `b`'s rows to `a`'s, or with the sign -1 take them away. This is Chan's update.

    Returns:
        The new part, and a row `shift` (1, features). The new part's scatter is `a`'s, plus `sign`
        times the sum of `b`'s and `shift' shift`.
    """
    both = pooled([a, Part(sign * b.rows, sign * b.weight, b.typical, b.mean, b.spread)])
    prints = joined_prints(a, b, sign)
    result = Part(both.rows, both.weight, both.typical, both.mean, both.spread, prints)
    return result, (a.weight * b.weight / result.weight) ** 0.5 * (b.mean - a.mean)[None]


def widths(limits: np.ndarray) -> np.ndarray:
    """Return each column's range from its limits (2, features), or 1 if it has no range."""
    width = limits[1] - limits[0]
    return np.where(width > 0, width, 1)


def _wider(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array([np.fmin(a[0], b[0]), np.fmax(a[1], b[1])])


@container
class Store:
    """The statistics of every fold of every cell.

    Attributes:
        features: The length of a row.
        folds: The number of folds.
        form: How scatters are kept: one of `FORMS`.
        rank: The number of directions that the low-rank form keeps.
        parts: The parts, by key.
        scatters: For each group, the scatter of its rows about the means of their own parts.
        limits: For each task, the least and the greatest value of each feature. They are NaN where
            the task has had only gaps.
    """

    features: int = checked(whole(1))
    folds: int = checked(whole(1))
    form: str = checked(one_of(*FORMS))
    rank: int = checked(whole(1))
    parts: dict[int, Part]
    scatters: dict[int, Scatter]
    limits: dict[int, np.ndarray] = array(2, "features", gaps=True)

    def check(self) -> None:
        """Refuse a file whose parts, scatters and limits do not belong together."""
        keys = self.keys
        require((keys >= 0).all() and (keys & FOLD < self.folds).all(), "a part is in no fold")
        require({*map(self.group, self.parts)} == {*self.scatters}, "a part has no scatter")
        require({*map(task_of, self.parts)} == {*self.limits}, "a task has no rows, or no limits")
        for each in self.limits.values():
            require(np.all((each[0] <= each[1]) | np.isnan(each).all(0)), "its limits cross")

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """The parts' keys, sorted. Every array over parts is in this order."""
        return np.sort(np.fromiter(self.parts, np.int64))

    @functools.cached_property
    def ordered(self) -> list[Part]:
        """The parts, in the order of `keys`."""
        return [self.parts[key] for key in self.keys.tolist()]

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The number of rows in each part."""
        return np.array([part.rows for part in self.ordered], int)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """The weight of each part."""
        return np.array([part.weight for part in self.ordered])

    def means(self, columns: Any = slice(None)) -> np.ndarray:
        """Return the parts' means (parts, columns)."""
        return np.array([part.mean[columns] for part in self.ordered])

    def variances(self, columns: Any = slice(None)) -> np.ndarray:
        """Return some of the diagonal of the sum of all scatters."""
        return np.asarray(sum(each.variances(columns) for each in self.scatters.values()))

    def extremes(self) -> np.ndarray:
        """Return each feature's least and greatest value (2, features), over all tasks."""
        return functools.reduce(_wider, self.limits.values(), np.full((2, self.features), np.nan))

    def group(self, key: Any) -> Any:
        """Return the key of a part's group, or of each of an array of parts."""
        return key & FORMS[self.form]

    def counts(self) -> Counter[int]:
        """Count the rows of each part, by key."""
        return Counter({key: part.rows for key, part in self.parts.items()})

    def size(self, counts: Mapping[int, int], *, at_most: bool = False) -> int:
        """Return the bytes that parts with these counts take; `at_most`, however they grow."""
        keys, rows = np.fromiter(counts, np.int64), np.fromiter(counts.values(), float)
        rows += np.inf if at_most else 0
        sizes = np.bincount(np.unique(self.group(keys), return_inverse=True)[1], rows)
        if self.form in ("low_rank", "diagonal"):
            vectors = np.minimum(sizes, self.rank if self.form == "low_rank" else 0) + 1
        else:
            vectors = np.where(sizes > thin_limit(self.features), self.features, sizes)
        # In vectors of float32: a mean takes two, a spread two, and a task's limits four.
        tasks = np.count_nonzero(np.bincount(task_of(keys)))
        vectors = vectors.sum() + 2 * len(keys) + 2 * np.count_nonzero(rows > 1) + 4 * tasks
        return int(4 * self.features * vectors) + BOOKKEEPING * (len(keys) + len(sizes))

    def plus(self, pieces: Mapping[int, Iterable[Piece]]) -> "Store":
        """Return the store with more rows, by key. Learning, merging and renaming all come here."""
        parts, scatters, limits = dict(self.parts), dict(self.scatters), dict(self.limits)

        def absorbed(members: list[int]) -> Iterator[Scatter]:
            """Update the parts and the limits, and yield all that the scatter must gain."""
            for key in members:
                task = task_of(key)
                for part, scatter, extremes in pieces[key]:
                    limits[task] = _wider(limits.get(task, extremes), extremes)
                    deviation = widths(limits[task]).min() * min(part.typical, 1) ** 0.5
                    dtype = np.float64 if deviation < TINY else np.float32
                    yield replace(scatter, factor=scatter.factor.astype(dtype, copy=False))
                    if key in parts:
                        part, shift = combine(parts[key], part)
                        yield Scatter(shift.astype(dtype))
                    parts[key] = part

        for group, members in keys_by(self.group, pieces).items():
            scatter = total(absorbed(members), self.features, start=scatters.get(group))
            if self.form in ("low_rank", "diagonal"):
                scale = widths(limits[task_of(group)]).astype(scatter.dtype)
                scatters[group] = scatter.truncated(self.rank * (self.form == "low_rank"), scale)
            else:
                scatters[group] = scatter.exact()
        return replace(self, parts=parts, scatters=scatters, limits=limits)

    def pieces(self, new_keys: np.ndarray | None = None) -> dict[int, list[Piece]]:
        """Take the store apart for `plus`, perhaps with a new key for each entry of `parts`.

        A group's scatter goes with its first part.
        """
        scatters, empty = dict(self.scatters), Scatter.empty(self.features)
        pieces, keys = defaultdict(list), list(self.parts)
        for key, new in zip(keys, keys if new_keys is None else new_keys.tolist(), strict=True):
            scatter = scatters.pop(self.group(key), empty)
            pieces[new].append((self.parts[key], scatter, self.limits[task_of(key)]))
        return pieces

    def merged(self, other: "Store") -> "Store":
        """Return the store with the rows of another, which must be in the same form."""
        shared = np.isin(other.group(other.keys), list(self.scatters))
        new = other.only(other.keys[~shared])  # These are taken over as they are, with no copy.
        parts, scatters = self.parts | new.parts, self.scatters | new.scatters
        limits = {task: _wider(self.limits.get(task, x), x) for task, x in other.limits.items()}
        both = replace(self, parts=parts, scatters=scatters, limits=self.limits | limits)
        return both.plus(other.only(other.keys[shared]).pieces())

    def in_form(self, form: str) -> "Store":
        """Return the same statistics in a form that is no more detailed."""
        if form == self.form:
            return self
        return replace(self, form=form, parts={}, scatters={}).plus(self.pieces())

    def only(self, keys: np.ndarray, new_keys: np.ndarray | None = None) -> "Store":
        """Return the store of some parts, with their scatters and limits, perhaps by new keys."""
        new_keys = keys if new_keys is None else new_keys

        def moved(entries: dict[int, Any], old: np.ndarray, new: np.ndarray) -> dict[int, Any]:
            return dict(zip(new.tolist(), map(entries.__getitem__, old.tolist()), strict=True))

        parts = moved(self.parts, keys, new_keys)
        scatters = moved(self.scatters, self.group(keys), self.group(new_keys))
        limits = moved(self.limits, task_of(keys), task_of(new_keys))
        return replace(self, parts=parts, scatters=scatters, limits=limits)

    def renumbered(self, tasks: np.ndarray, classes: np.ndarray) -> "Store":
        """Give each task and class a new number. Those given -1 go, and classes may become one."""
        # The parts keep their order, so that a file shows no sign of what was forgotten.
        keys = np.fromiter(self.parts, np.int64)
        new = key_of(tasks[task_of(keys)], classes[label_of(keys)], keys & FOLD)
        if (np.bincount(classes[classes >= 0]) > 1).any():
            return replace(self, parts={}, scatters={}).plus(self.pieces(new))
        return self.only(keys[new >= 0], new[new >= 0])

    def with_columns(self, order: np.ndarray) -> "Store":
        """Return the store with these of its features, and with zeros where `order` is -1."""
        parts = {
            key: replace(part, mean=picked(part.mean, order), spread=picked(part.spread, order))
            for key, part in self.parts.items()
        }
        scatters = {group: each.with_columns(order) for group, each in self.scatters.items()}
        limits = {task: picked(each, order) for task, each in self.limits.items()}
        return Store(len(order), self.folds, self.form, self.rank, parts, scatters, limits)


def _reachable(form: str) -> list[str]:
    """List what a form can still be turned into. Only the shared form has lost the tasks."""
    return [form] if form == "shared" else list(FORMS)[list(FORMS).index(form) :]


@container
class Budget:
    """What a store may take, and what it may give up to fit.

    Attributes:
        memory: The estimator's option of this name, in bytes.
        covariance: The estimator's option: a form, or `"auto"`.
        forgettable: The estimator's option.
        taken: The bytes that the rest of the model already uses.
        for_kernel: Whether the store is the kernel rule's. Its features are many, and the rule
            needs their whole covariance.
    """

    memory: int
    covariance: str
    forgettable: bool
    taken: int = 0
    for_kernel: bool = False

    def form(self, store: Store, counts: Mapping[int, int]) -> str:
        """Return the form for parts with these counts, or raise `MemoryError`."""

        def size(form: str, at_most: bool = False) -> int:
            return self.taken + replace(store, form=form).size(counts, at_most=at_most)

        forms = self._allowed(store.form)
        if self.for_kernel and forms[:2] == ["cell", "task"]:
            is_crowded = ROOM_TO_GROW * size("cell") > self.memory
            forms = forms[1:] if is_crowded and size("task") < size("cell") else forms
        # Usually there is room for each part to have a whole matrix, which is quick to tell.
        plenty = 4 * store.features * (store.features + store.rank + 9) + 2 * BOOKKEEPING
        if self.taken + len(counts) * plenty <= self.memory or size(forms[0]) <= self.memory:
            return forms[0]
        fitting = [form for form in forms if size(form) <= self.memory]
        if fitting[:2] == ["low_rank", "task"]:
            has_room = ROOM_TO_GROW * size("low_rank", at_most=True) <= self.memory
            return "low_rank" if has_room else "task"
        if fitting:
            return fitting[0]
        others = (
            f"covariance='diagonal' ({format_bytes(size('diagonal'))}), covariance='low_rank' "
            f"with a smaller rank, or fewer folds{' or keep_rows' if self.taken else ''}"
        )
        raise MemoryError(
            f"the statistics would need {format_bytes(min(map(size, forms)))}, more than "
            f"memory={format_bytes(self.memory)!r}. Raise memory, or store less: "
            f"forgettable=False ({format_bytes(size('shared'))}, one covariance for all tasks), "
            f"{'or fewer random_features' if self.for_kernel else others}."
        )

    def merged(self, ours: Store, theirs: Store) -> Store:
        """Return the store of both stores' rows, in a form that both can reach and that fits."""
        common = next((x for x in _reachable(ours.form) if x in _reachable(theirs.form)), None)
        may_share = "shared" in (ours.form, self.covariance) or not self.forgettable
        if common is None or (common == "shared" and not may_share):
            raise ValueError(
                f"statistics in the {theirs.form!r} form cannot be merged into the "
                f"{ours.form!r} form" + (" unless forgettable=False" if common else "")
            )
        counts = ours.counts()
        counts.update(theirs.counts())
        form = self.form(replace(ours, form=common), counts)
        return ours.in_form(form).merged(theirs.in_form(form))

    def _allowed(self, current: str) -> list[str]:
        if self.covariance == "auto":
            barred = {"diagonal", "shared"} if self.forgettable else {"diagonal"}
            barred |= {"low_rank"} if self.for_kernel else set()
            return [form for form in _reachable(current) if form == current or form not in barred]
        is_partial = self.for_kernel and self.covariance in ("low_rank", "diagonal")
        wanted = "task" if is_partial else self.covariance
        if wanted not in _reachable(current):
            raise ValueError(f"covariance={wanted!r} needs more than the {current!r} form has kept")
        return [wanted]
