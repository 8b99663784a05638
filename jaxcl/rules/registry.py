"""Every value of `ContinualClassifier`'s `rule`, and what each rule must provide.

To add a rule, write one module that follows `RuleModule`, as `_ridge.py` does, and add one line to
`FAMILIES`. The estimator then searches, calibrates, forecasts, weights, tunes and saves it, and
the suite in `tests/rules` checks it. No other code lists the rules' names.
"""

import functools
import importlib
from typing import Any, Protocol

from jaxcl._core.containers import container, static
from jaxcl.rules.fitted import Scorer
from jaxcl.stats.moments import Moments


class RuleModule(Protocol):
    """The functions of a rule's module."""

    def fit(self, statistics: Any, /, **settings: Any) -> Scorer:
        """Fit the rule to the kind of statistics that its `Family.learns_from` names."""

    def describe(self, **settings: Any) -> str:
        """Put the rule and its settings into words, for `describe_rule`."""

    def candidates(self, moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
        """List the settings to choose among, the safest first, keeping any `shrinkage` given.

        Only a rule that learns from moments needs it.
        """


@container
class Family:
    """How the estimator treats one value of `rule`.

    The search has up to three stages, and `linear`, `quadratic` and `for_task` name the rule that
    each stage tries. A stage that tries the family's own rule takes it. Any other stage takes its
    rule only if that does better than the stage before.

    Attributes:
        linear: The rule whose candidates are tried first.
        quadratic: A rule with a `blend` to try next, starting from the best linear settings.
        for_task: A rule to try when the task is known.
        options: The estimator's options that this rule reads, of those that only some rules do.
        learns_from: What `fit` takes: weighted `"moments"`, those of `"fourier"` features, or the
            `"contrasts"` between classes that OSCL poses.
        has_pair_errors: Whether task weights can be tuned on OSCL's errors over pairs of classes.
    """

    linear: str = static()
    quadratic: str | None = static(default=None)
    for_task: str | None = static(default=None)
    options: tuple[str, ...] = static(default=())
    learns_from: str = static(default="moments")
    has_pair_errors: bool = static(default=False)

    @property
    def votes(self) -> bool:
        """Whether the rule is a vote among contrasts, with no settings to choose."""
        return self.learns_from == "contrasts"


_SHRINKAGE, CONTRAST_OPTIONS = ("shrinkage",), ("span", "contrasts", "priors", "correction")
_Voting = functools.partial(Family, learns_from="contrasts")

FAMILIES = {
    "auto": Family("discriminant", "mixture", "transfer", options=_SHRINKAGE),
    "discriminant": Family("discriminant", options=_SHRINKAGE),
    "mixture": Family("discriminant", quadratic="mixture", options=_SHRINKAGE),
    "transfer": Family("discriminant", for_task="transfer", options=_SHRINKAGE),
    "ridge": Family("ridge"),
    "kernel": Family("discriminant", "mixture", "transfer", learns_from="fourier"),
    "oscl": _Voting("oscl", options=(*CONTRAST_OPTIONS, "optimizer"), has_pair_errors=True),
    "spca": _Voting("spca", options=(*CONTRAST_OPTIONS, "placement")),
}
RULE_OPTIONS = sorted({name for family in FAMILIES.values() for name in family.options})


def module(rule: str) -> RuleModule:
    """Return a rule's module, `_<rule>.py`. It loads on first use, since OSCL's needs optax."""
    return importlib.import_module(f"jaxcl.rules._{rule}")
