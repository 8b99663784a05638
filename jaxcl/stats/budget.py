"""Which form of storage fits the memory budget."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxcl._host.limits import check_limit, format_bytes
from jaxcl.stats.batch import Key
from jaxcl.stats.store import Store

# What each form can still be turned into, the most informative first.
CHEAPER = {
    "cell": ("cell", "low_rank", "task", "shared", "diagonal"),
    "low_rank": ("low_rank", "task", "shared", "diagonal"),
    "task": ("task", "shared", "diagonal"),
    "shared": ("shared",),
    "diagonal": ("diagonal",),
}
ROOM_TO_GROW = 4  # Low rank is chosen only with this much room, as no later form is exact again.


def check_counts(classes: int, cells: int, needed: int) -> None:
    """Refuse too many classes or cells, whose statistics would need at least these bytes."""
    advice = (
        f"They would need at least {format_bytes(needed)}. "
        "Are the labels and the tasks (--label, --task, classes=) the right ones?"
    )
    check_limit("classes", classes, advice)
    check_limit("cells", cells, advice)


@dataclass(frozen=True)
class Budget:
    """The options of the same names, with `memory` in bytes."""

    memory: int
    covariance: str
    forgettable: bool
    taken: int = 0  # of the memory, by whatever else the model holds
    thrifty: bool = False  # whether a scatter for each cell must leave room to grow

    def less(self, size: int) -> "Budget":
        """What is left beside so many more bytes."""
        return replace(self, taken=self.taken + size)

    def for_features(self) -> "Budget":
        """That of the kernel rule's features, which are many, and need their whole covariance."""
        whole = self.covariance not in ("low_rank", "diagonal")
        return replace(self, covariance=self.covariance if whole else "task", thrifty=True)

    def form(self, store: Store, counts: Mapping[Key, int]) -> str:
        """The form in which to hold parts with these counts, or a refusal with the options."""

        def size(form: str, at_most: bool = False) -> int:
            return self.taken + replace(store, form=form).size(counts, at_most=at_most)

        needed = size(store.form)
        check_counts(len({key[2] for key in counts}), len({key[1:] for key in counts}), needed)

        forms = self._allowed(store.form)
        crowded = self.thrifty and ROOM_TO_GROW * needed > self.memory
        if crowded and forms[:2] == ["cell", "task"] and size("task") < needed:
            forms = forms[1:]
        if (needed if forms[0] == store.form else size(forms[0])) <= self.memory:
            return forms[0]
        fitting = [form for form in forms[1:] if size(form) <= self.memory]
        if "task" in fitting and ROOM_TO_GROW * size("low_rank", at_most=True) > self.memory:
            return "task"
        if fitting:
            return fitting[0]
        others = (
            f"covariance='diagonal' ({format_bytes(size('diagonal'))}), covariance='low_rank' "
            "with a smaller rank, or fewer folds" + " or keep_rows" * (self.taken > 0)
        )
        raise MemoryError(
            f"the statistics would need {format_bytes(min(map(size, forms)))}, more than "
            f"memory={format_bytes(self.memory)!r}. Raise memory, or store less: "
            f"forgettable=False ({format_bytes(size('shared'))}, one covariance for all tasks), "
            f"{'or fewer random_features' if self.thrifty else others}."
        )

    def merged_form(self, ours: Store, theirs: Store) -> str:
        """The form in which to hold both stores' rows."""
        common = next((form for form in CHEAPER[ours.form] if form in CHEAPER[theirs.form]), None)
        if common is None or (common == "shared" != ours.form and self.forgettable):
            raise ValueError(
                f"statistics in the {theirs.form!r} form cannot be merged into the "
                f"{ours.form!r} form" + (" unless forgettable=False" if common else "")
            )
        return self.form(replace(ours, form=common), ours.counts() + theirs.counts())

    def _allowed(self, current: str) -> list[str]:
        if self.covariance == "auto":
            barred = {"diagonal", "shared"} if self.forgettable else {"diagonal"}
            barred |= {"low_rank"} if self.thrifty else set()
            return [form for form in CHEAPER[current] if form == current or form not in barred]
        if self.covariance not in CHEAPER[current]:
            raise ValueError(
                f"covariance={self.covariance!r} needs more than the {current!r} form has kept"
            )
        return [self.covariance]
