"""The options of `ContinualClassifier`, which documents them.

They are a class of their own, so that a saved model can predict without importing scikit-learn.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxcl._core import choices
from jaxcl._core.checks import (
    BOOLEAN,
    NONE,
    Constraint,
    instance,
    mapping_of,
    number,
    one_of,
    whole,
)
from jaxcl._host.ids import Id, listing
from jaxcl._host.limits import parse_bytes
from jaxcl._host.notices import warn
from jaxcl.estimators.options import Options, option, with_options
from jaxcl.features import FourierMap
from jaxcl.rules.registry import FAMILIES, RULE_OPTIONS
from jaxcl.stats.store import FORMS, Budget
from jaxcl.tables.schema import COLUMN_NAMES, Names
from jaxcl.tables.sentences import DEFAULT_MODEL

BYTES = Constraint("a size", lambda _: True, lambda name, value: parse_bytes(value, name))
WEIGHT = number("[0, inf)")
WEIGHTS = NONE | mapping_of(replace(WEIGHT | BOOLEAN, words=WEIGHT.words))  # A mask will do too.
FEATURE_MAP = instance(FourierMap, "a model's feature_map_") | NONE


@with_options
class ContinualOptions(Options):
    """Each option's default, and the values that it may take."""

    rule: str = option("auto", one_of(*FAMILIES), kw_only=False)
    shrinkage: float | None = option(None, number("(0, 1]") | NONE)
    task_classes: str = option("own", one_of("own", "all"))
    unknown_task: str = option("error", one_of("error", "shared"))
    memory: Any = option("2GiB", BYTES)
    covariance: str = option("auto", one_of("auto", *FORMS))
    rank: int = option(32, whole(1))
    forgettable: bool = option(True, BOOLEAN)
    folds: int = option(5, whole(1))
    random_features: int = option(0, whole(0))
    seed: int = option(0, whole(0))
    task_weights: Mapping[Id, float] | None = option(None, WEIGHTS)
    class_weight: Mapping[Id, float] | str | None = option(None, one_of("balanced") | WEIGHTS)
    retune: float = option(0.0, number("[0, inf]"))
    keep_rows: int = option(0, whole(0))
    feature_map: FourierMap | None = option(None, FEATURE_MAP)
    missing: str = option("error", one_of("error", "impute"))
    categorical: Names = option(None, COLUMN_NAMES)
    text: Names = option(None, COLUMN_NAMES)
    text_model: str = option(DEFAULT_MODEL)
    span: str = option("pair", one_of(*choices.SPANS))
    contrasts: str = option("one-vs-one", one_of(*choices.CONTRASTS))
    priors: str = option("equal", one_of(*choices.PRIORS))
    correction: str = option("trace", one_of(*choices.CORRECTIONS))
    placement: str = option("midpoint", one_of(*choices.PLACEMENTS))
    optimizer: str = option("lbfgs", one_of(*choices.OPTIMIZERS))

    def check(self, state: Any) -> None:
        """Refuse a change that would need rows or statistics which the model has not kept."""
        has_kernel = is_kernel = FAMILIES[self.rule].learns_from == "fourier"
        if state is not None:
            has_kernel, most = state.kernel is not None, state.kept.most
            count = state.kernel.count if has_kernel else state.relu_features
            self.check_unchanged(folds=state.store.folds, rank=state.store.rank)
            self.check_unchanged(random_features=count, seed=state.seed)
            if self.keep_rows > most:
                raise ValueError(f"keep_rows was {most} while learning; only fit can raise it")
        if is_kernel and not has_kernel:
            raise ValueError("set rule='kernel' before the first rows; only fit can begin it")
        if self.feature_map is not None and not has_kernel:
            raise ValueError("feature_map needs rule='kernel'")

    def _warn_of_unused(self) -> None:
        """Warn of each option that was set, but that the rule does not read."""
        for name in RULE_OPTIONS:
            value = getattr(self, name)
            if value != getattr(ContinualOptions, name) and name not in FAMILIES[self.rule].options:
                rules = [rule for rule, family in FAMILIES.items() if name in family.options]
                advice = " This rule takes class_weight." if name == "priors" else ""
                warn(
                    f"{name}={value!r} has no effect with rule={self.rule!r}. "
                    f"It is for {listing(rules)}.{advice}"
                )


def budget_of(options: ContinualOptions) -> Budget:
    """Gather the options that say how much the statistics may take, and what they may give up."""
    return Budget(options.memory, options.covariance, options.forgettable)
