"""A classifier's options as one value, and their checks."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import TYPE_CHECKING, Any

from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.choices import CONTRASTS, CORRECTIONS, PLACEMENTS, PRIORS, SPANS
from jaxcl._host.ids import Id, listing
from jaxcl._host.limits import parse_bytes
from jaxcl._host.notices import warn
from jaxcl.estimators._weights import check_class_weight, check_numbers
from jaxcl.rules.registry import FAMILIES
from jaxcl.stats.budget import Budget
from jaxcl.stats.store import FORMS
from jaxcl.tables.schema import Names, column_names
from jaxcl.tables.sentences import DEFAULT_MODEL

if TYPE_CHECKING:
    from jaxcl.estimators.continual_state import Learned

CHOICES = {
    "rule": tuple(FAMILIES),
    "task_classes": ("own", "all"),
    "unknown_task": ("error", "shared"),
    "covariance": ("auto", *FORMS),
    "span": SPANS,
    "contrasts": CONTRASTS,
    "priors": PRIORS,
    "correction": CORRECTIONS,
    "placement": PLACEMENTS,
    "optimizer": ("lbfgs", "adam", "sgd"),
}
LEAST = {"folds": 1, "rank": 1, "random_features": 0, "seed": 0, "keep_rows": 0}
# The defaults of options that only some rules use.
PARTICULAR = {"shrinkage": None, "span": "pair", "contrasts": "one-vs-one", "priors": "equal"}
PARTICULAR |= {"correction": "trace", "placement": "midpoint", "optimizer": "lbfgs"}


@dataclass(frozen=True)
class Options:
    """`ContinualClassifier`'s arguments, but for `feature_map`, which only learning reads."""

    rule: str
    shrinkage: float | None
    task_classes: str
    unknown_task: str
    memory: int | str
    covariance: str
    rank: int
    forgettable: bool
    folds: int
    random_features: int
    seed: int
    task_weights: Mapping[Id, float] | None
    span: str
    contrasts: str
    priors: str
    correction: str
    placement: str
    optimizer: str
    class_weight: Mapping[Id, float] | str | None = None
    retune: float = 0.0
    keep_rows: int = 0
    missing: str = "error"
    categorical: Names = None
    text: Names = None
    text_model: str = DEFAULT_MODEL

    @staticmethod
    def of(model: Any) -> "Options":
        """A model's options now."""
        return Options(*map(_comparable, _read_all(model)))

    @staticmethod
    def saved(options: Mapping[str, Any]) -> "Options":
        """Those in a file, which may be older than some of them."""
        return Options(**{name: options[name] for name in options.keys() - {"feature_map"}})

    def checked(self, learned: "Learned | None") -> "Options":
        """Refuse options that are wrong, or that cannot change once `learned` exists."""
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name, least in LEAST.items():
            check_count(name, getattr(self, name), least)
        parse_bytes(self.memory)
        check_choice("missing", self.missing, ("error", "impute"))
        column_names("categorical", self.categorical)
        column_names("text", self.text)
        shrinkage = self.shrinkage
        if shrinkage is not None and not (
            isinstance(shrinkage, Real) and 0 < float(shrinkage) <= 1
        ):
            raise ValueError(f"shrinkage must be in (0, 1] or None, not {shrinkage!r}")
        if isinstance(self.retune, bool) or not (
            isinstance(self.retune, Real) and float(self.retune) >= 0
        ):
            raise ValueError(
                f"retune must be a share of the rows, such as 0.2, not {self.retune!r}"
            )
        if self.task_weights:
            check_numbers("task_weights", self.task_weights, "task")
        check_class_weight(self.class_weight)
        if learned is not None:
            self._check_against(learned)
        return self

    def _check_against(self, learned: "Learned") -> None:
        count, seed = learned.projection
        own = (
            learned.store.folds,
            learned.store.rank,
            learned.lifted.count if learned.lifted else count,
            seed,
        )
        for name, value in zip(("folds", "rank", "random_features", "seed"), own, strict=True):
            if getattr(self, name) != value:
                raise ValueError(f"{name} was {value} while learning; only fit can change it")
        if self.keep_rows > learned.sample.most:
            raise ValueError(
                f"keep_rows was {learned.sample.most} while learning; only fit can raise it"
            )
        if self.rule == "kernel" and learned.lifted is None:
            raise ValueError(
                "rule='kernel' must be set before the first rows; only fit can begin it"
            )

    def noting_unused(self) -> "Options":
        """Warn of options that were set, and that this rule does not read."""
        for name, default in PARTICULAR.items():
            rules = [rule for rule, family in FAMILIES.items() if name in family.options]
            if (value := getattr(self, name)) != default and self.rule not in rules:
                advice = " This rule takes class_weight." * (name == "priors")
                warn(
                    f"{name}={value!r} has no effect with rule={self.rule!r}. "
                    f"It is for {listing(rules)}.{advice}"
                )
        return self

    @property
    def budget(self) -> Budget:
        """What the statistics may take, and may give up."""
        return Budget(parse_bytes(self.memory), self.covariance, self.forgettable)


def _comparable(value: Any) -> Any:
    """Mappings and lists are copied, since users may edit them in place."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if getattr(value, "ndim", 0) else value


_read_all = operator.attrgetter(*(field.name for field in fields(Options)))
