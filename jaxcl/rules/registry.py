"""Every value of `ContinualClassifier`'s `rule`, and what each rule must provide.

To add a rule, write one module `_<rule>.py`, as `_ridge.py` is written, and add one line to
`FAMILIES`. The estimator then searches, calibrates, forecasts, weights, tunes and saves it, and
the suite in `tests/rules` checks it. The module needs three functions:

- `fit(moments, **settings)` returns a `Scorer`.
- `candidates(moments, shrinkage)` lists the settings to choose among, as dicts, the safest first.
  They keep the `shrinkage` unless it is None.
- `describe(**settings)` puts the rule and its settings into words, for `describe_rule`.
"""

import importlib
from typing import Any

from jaxcl._core.containers import container, static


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
    """

    linear: str = static()
    quadratic: str | None = static(default=None)
    for_task: str | None = static(default=None)
    options: tuple[str, ...] = static(default=())
    learns_from: str = static(default="moments")

    @property
    def votes(self) -> bool:
        """Whether the rule is a vote among contrasts, with no settings to choose."""
        return self.learns_from == "contrasts"


_SHRINKAGE, CONTRAST_OPTIONS = ("shrinkage",), ("span", "contrasts", "priors", "correction")

FAMILIES = {
    "auto": Family("discriminant", "mixture", "transfer", options=_SHRINKAGE),
    "discriminant": Family("discriminant", options=_SHRINKAGE),
    "mixture": Family("discriminant", quadratic="mixture", options=_SHRINKAGE),
    "transfer": Family("discriminant", for_task="transfer", options=_SHRINKAGE),
    "ridge": Family("ridge"),
    "kernel": Family("discriminant", "mixture", "transfer", learns_from="fourier"),
    "oscl": Family("oscl", options=(*CONTRAST_OPTIONS, "optimizer"), learns_from="contrasts"),
    "spca": Family("spca", options=(*CONTRAST_OPTIONS, "placement"), learns_from="contrasts"),
}
RULE_OPTIONS = sorted({name for family in FAMILIES.values() for name in family.options})


def module(rule: str) -> Any:
    """Return a rule's module. It loads on first use, since that of the voting rules needs optax."""
    name = "votes" if FAMILIES[rule].votes else f"_{rule}"
    return importlib.import_module(f"jaxcl.rules.{name}")
