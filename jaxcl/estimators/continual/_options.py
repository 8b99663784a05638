"""A classifier's options: checking them, and building the rule and the budget that they name."""

from numbers import Real
from typing import TYPE_CHECKING, Any

import optax

from jaxcl._core import check_choice, check_count
from jaxcl.estimators.continual._learned import Learned
from jaxcl.estimators.continual.rules import task_weights
from jaxcl.estimators.continual.rules.base import Rule
from jaxcl.estimators.continual.rules.gaussian import GaussianRule
from jaxcl.estimators.continual.rules.oscl import OsclOptions, OsclRule
from jaxcl.estimators.continual.storage.budget import Budget
from jaxcl.estimators.continual.storage.store import FORMS
from jaxcl.estimators.continual.storage.view import View
from jaxcl.oscl._classifier import PLACEMENTS
from jaxcl.oscl._problem import CONTRASTS, CORRECTIONS, PRIORS, SPANS
from jaxcl.runners._memory import parse_bytes

if TYPE_CHECKING:
    from jaxcl.estimators.continual._classifier import ContinualClassifier

OPTIMIZERS = {"lbfgs": None, "adam": optax.adam(0.02), "sgd": optax.sgd(0.3, momentum=0.5)}
CHOICES = {
    "rule": ("auto", "discriminant", "mixture", "transfer", "oscl", "spca"),
    "task_classes": ("own", "all"),
    "unknown_task": ("error", "shared"),
    "covariance": ("auto", *FORMS),
    "span": SPANS,
    "contrasts": CONTRASTS,
    "priors": PRIORS,
    "correction": CORRECTIONS,
    "placement": PLACEMENTS,
    "optimizer": tuple(OPTIMIZERS),
}


def check(model: "ContinualClassifier", learned: Learned | None) -> None:
    """Refuse options that are wrong, or that cannot change once `learned` exists."""
    for name, choices in CHOICES.items():
        check_choice(name, getattr(model, name), choices)
    for name, least in {"folds": 1, "rank": 1, "random_features": 0, "seed": 0}.items():
        check_count(name, getattr(model, name), least)
    parse_bytes(model.memory)
    shrinkage = model.shrinkage
    if shrinkage is not None and not (isinstance(shrinkage, Real) and 0 < float(shrinkage) <= 1):
        raise ValueError(f"shrinkage must be in (0, 1] or None, not {shrinkage!r}")
    if model.task_weights:
        task_weights.check_by_task("task_weights", model.task_weights)
        if model.rule != "oscl":
            raise ValueError(f"task_weights need rule='oscl', not {model.rule!r}")
    if learned is not None:
        own = learned.store.folds, learned.store.rank, *learned.projection
        for name, value in zip(("folds", "rank", "random_features", "seed"), own, strict=True):
            if getattr(model, name) != value:
                raise ValueError(f"{name} was {value} while learning; only fit can change it")


def budget(model: "ContinualClassifier") -> Budget:
    """What the statistics may take, and may give up."""
    return Budget(parse_bytes(model.memory), model.covariance, model.forgettable)


def rule(model: "ContinualClassifier", learned: Learned) -> Rule:
    """The rule that the options name. It is kept with `learned` until they change."""
    check(model, learned)
    weights = model.task_weights and dict(model.task_weights)
    key: Any = [getattr(model, name) for name in CHOICES], model.shrinkage, model.memory, weights
    cached = learned.cache.get("rule")
    if cached is None or cached[0] != key:
        cached = learned.cache["rule"] = key, _build(model, learned.view)
    return cached[1]


def _build(model: "ContinualClassifier", view: View) -> Rule:
    all_classes = model.task_classes == "all"
    if model.rule not in ("oscl", "spca"):
        strangers = model.unknown_task == "shared"
        return GaussianRule(view, all_classes, model.rule, model.shrinkage, strangers)
    options = OsclOptions(
        optimised=model.rule == "oscl",
        span=model.span,
        contrasts=model.contrasts,
        priors=model.priors,
        correction=model.correction,
        placement="optimal" if model.rule == "oscl" else model.placement,
        optimizer=OPTIMIZERS[model.optimizer],
        budget=parse_bytes(model.memory),
    )
    return OsclRule(view, all_classes, options, task_weights.in_order(view, model.task_weights))
