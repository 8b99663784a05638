"""Which form of storage fits the memory budget."""

from collections.abc import Mapping
from dataclasses import replace

from jaxcl.estimators._limits import check_limit
from jaxcl.estimators.continual._store import Key, Store, cells_of
from jaxcl.runners._memory import format_bytes

# What each form can still be turned into, the most informative first.
CHEAPER = {
    "cell": ("cell", "low_rank", "task", "shared", "diagonal"),
    "low_rank": ("low_rank", "task", "shared", "diagonal"),
    "task": ("task", "shared", "diagonal"),
    "shared": ("shared",),
    "diagonal": ("diagonal",),
}
ROOM_TO_GROW = 4  # Low rank is chosen only with this much room, as no later form is exact again.


def choose_form(
    store: Store, counts: Mapping[Key, int], covariance: str, budget: int, forgettable: bool
) -> str:
    """The form in which to hold parts with these counts, or a refusal that names the options."""

    def size(form: str, at_most: bool = False) -> int:
        return replace(store, form=form).size(counts, at_most=at_most)

    needed = size(store.form)
    advice = (
        f"They would need {format_bytes(needed)} before any rule is built. "
        "Are the label and task columns (--label, --task) the right ones?"
    )
    check_limit("classes", len({key[2] for key in counts}), advice)
    check_limit("cells", len(cells_of(counts)), advice)

    if covariance != "auto":
        if covariance not in CHEAPER[store.form]:
            raise ValueError(
                f"covariance={covariance!r} needs more than the {store.form!r} form has kept"
            )
        forms = [covariance]
    else:
        given_up = {"diagonal", "shared"} if forgettable else {"diagonal"}
        forms = [form for form in CHEAPER[store.form] if form == store.form or form not in given_up]
    if (needed if forms[0] == store.form else size(forms[0])) <= budget:
        return forms[0]
    fitting = [form for form in forms[1:] if size(form) <= budget]
    if "task" in fitting and ROOM_TO_GROW * size("low_rank", at_most=True) > budget:
        return "task"
    if fitting:
        return fitting[0]
    raise MemoryError(
        f"the statistics would need {format_bytes(min(map(size, forms)))}, more than "
        f"memory={format_bytes(budget)!r}. Raise memory, or store less: forgettable=False "
        f"({format_bytes(size('shared'))}, one covariance for all tasks), covariance='diagonal' "
        f"({format_bytes(size('diagonal'))}), covariance='low_rank' with a smaller rank, "
        "or fewer folds."
    )
