"""Choose the form of a store, so that it fits the memory allowed."""

from collections.abc import Mapping
from dataclasses import replace

from jaxcl._core.checks import format_bytes
from jaxcl._core.containers import container
from jaxcl.stats.store import FORMS, Store

# Low rank is chosen only if this many times its size would fit, since no later form is exact again.
ROOM_TO_GROW = 4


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

        forms, needed = self._allowed(store.form), size(store.form)
        is_crowded = self.for_kernel and ROOM_TO_GROW * needed > self.memory
        if is_crowded and forms[:2] == ["cell", "task"] and size("task") < needed:
            forms = forms[1:]
        fitting = [form for form in forms if size(form) <= self.memory]
        if fitting[:2] == ["low_rank", "task"] and forms[0] != "low_rank":
            has_room = ROOM_TO_GROW * size("low_rank", at_most=True) <= self.memory
            return "low_rank" if has_room else "task"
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
            f"{'or fewer random_features' if self.for_kernel else others}."
        )

    def merged(self, ours: Store, theirs: Store) -> Store:
        """Return the store of both stores' rows, in a form that both can reach and that fits."""
        common = next((x for x in _reachable(ours.form) if x in _reachable(theirs.form)), None)
        if common is None or (common == "shared" != ours.form and self.forgettable):
            raise ValueError(
                f"statistics in the {theirs.form!r} form cannot be merged into the "
                f"{ours.form!r} form" + (" unless forgettable=False" if common else "")
            )
        form = self.form(replace(ours, form=common), ours.counts() + theirs.counts())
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
