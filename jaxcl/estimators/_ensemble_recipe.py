"""What all of an ensemble's users share: the learner, and the layout of its records."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from jaxcl import ensemble, ist
from jaxcl._core.checks import check_choice, check_count
from jaxcl._host.ids import check_known
from jaxcl._host.limits import check_limit
from jaxcl.ensemble import Settings
from jaxcl.ensemble.contrasts import KINDS
from jaxcl.ist.methods import METHODS

# Models that record no settings were learned with these, whatever the defaults become.
FIRST_SETTINGS = Settings(
    margins=(0.5, 0.3),
    prior_shares=(0.5, 0.0),
    least_averaging_rate=0.01,
    rates=(0.04, 0.01),
    slope=4.0,
    trust=0.3,
    memory=0.998,
    sharpness=8.0,
)
ONE_FOR_EACH_MEMBER = ("margins", "prior_shares", "rates", "signed_rates", "signed_prior_shares")
POSITIVE = "finite and above 0", lambda value: 0 < value < np.inf
RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "margins": ("in [0, 1]", lambda value: 0 <= value <= 1),
    "prior_shares": ("in [0, 1)", lambda value: 0 <= value < 1),
    "signed_prior_shares": ("in [0, 1]", lambda value: 0 <= value <= 1),
    "least_averaging_rate": ("in [0, 1]", lambda value: 0 <= value <= 1),
    "memory": ("in [0, 1]", lambda value: 0 <= value <= 1),
    "trust": ("finite and at least 0", lambda value: 0 <= value < np.inf),
}


def plain_settings(settings: Any) -> Settings:
    """`Settings`, or a mapping of some of them, checked and as Python's own numbers."""
    given = vars(settings) if isinstance(settings, Settings) else settings
    if not isinstance(given, Mapping):
        raise ValueError(f"settings must be ensemble.Settings or a dict, not {settings!r}")
    defaults = vars(Settings())
    plain: dict[str, Any] = {}
    check_known("setting", given, defaults)
    for name, value in (defaults | dict(given)).items():
        several, values = name in ONE_FOR_EACH_MEMBER, np.asarray(value)
        allowed, holds = RANGES.get(name, POSITIVE)
        shaped = values.dtype.kind in "iuf" and values.ndim <= several and values.size > 0
        if not (shaped and all(map(holds, values.flat))):
            what = "numbers that are" if several else "one number that is"
            raise ValueError(f"the setting {name} must be {what} {allowed}, not {value!r}")
        plain[name] = tuple(map(float, values.flat)) if several else float(values)
    result = Settings(**plain)
    result.committee()  # It refuses lengths that do not match.
    return result


@dataclass(frozen=True)
class Recipe:
    """An estimator's options, once checked."""

    experts: int
    window: int
    single: tuple[float, float] | None  # one tableau's margin and prior share; None: the committee
    method: str
    max_pivots: int | None
    gate: tuple[int, float] | None
    signed: bool = False
    settings: Settings = FIRST_SETTINGS
    added: tuple[int, ...] = ()  # experts that came later, and get no share of an equal prior

    @staticmethod
    def of(model: Any, experts: int, recorded: "Recipe | None") -> "Recipe":
        """Check a `PersonalizedEnsemble`'s options. What they leave open is as `recorded`."""
        check_count("window", model.window)
        check_limit("window", model.window, "A pivot's cost grows with it.")
        check_limit("experts", experts, "Are the columns all votes?")
        check_choice("contrasts", model.contrasts, KINDS)
        check_choice("method", model.method, METHODS)
        check_count("gate_batch", model.gate_batch)
        for name in ("max_pivots", "gate_threshold"):
            if getattr(model, name) is not None:
                check_count(name, getattr(model, name), least=0)
        if not isinstance(model.signed, bool | np.bool_):
            raise ValueError(f"signed must be True or False, not {model.signed!r}")
        threshold = model.gate_threshold
        gate = None if threshold is None else (int(model.gate_batch), float(threshold))
        given = model.settings
        settings, added = (recorded.settings, recorded.added) if recorded else (Settings(), ())
        settings = settings if given is None else plain_settings(given)
        options = model.method, model.max_pivots, gate, bool(model.signed), settings, added
        return Recipe(experts, int(model.window), _single(model), *options)

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Recipe":
        """From JSON, or from the attributes of an earlier release's recipe."""
        known: dict[str, Any] = {
            each.name: tuple(value) if isinstance(value, list) else value
            for each in dataclasses.fields(Recipe)
            for value in [fields.get(each.name, each.default)]
        }
        known["settings"] = plain_settings(known["settings"])
        return Recipe(**known)

    @property
    def width(self) -> int:
        """The number of weights. The last of a signed ensemble's is the bias."""
        return self.experts + self.signed

    def learner(self) -> ensemble.Learner:
        """Each user's, for each contrast."""
        tableau: dict[str, Any] = {
            name: getattr(self, name) for name in ("window", "max_pivots", "method")
        }
        if self.single:
            return ensemble.Tableau(*self.single, self.gate and ist.Gate(*self.gate), **tableau)
        return self.settings.committee(self.signed, **tableau)

    @functools.cached_property
    def fields(self) -> np.dtype:
        """A record's arrays, as `ensemble.records` names them, but for its window."""
        margins, rates, signed_rates = (
            np.size(getattr(self.settings, name)) for name in ("margins", "rates", "signed_rates")
        )
        tableaus, experts = 1 if self.single else margins, self.experts
        fields: list[Any] = [
            ("weights", "<f4", (self.width,)),
            ("entered", "<i4"),
            ("seen", "<i4"),
            ("status", "<i4"),
            ("basis", "i1", (tableaus, experts + self.window + 1)),
        ]
        if self.gate:
            fields += [("queue", "<f4", (self.gate[0], experts)), ("queued", "<i4")]
        if not self.single:
            members = tableaus + rates + self.signed * signed_rates
            fields += [("averages", "<f4", (tableaus, experts)), ("pull", "<f4", (experts,))]
            fields += [("squares", "<f4"), ("losses", "<f4", (members,))]
        if self.signed:
            fields += [("coefficients", "<f4", (signed_rates, self.width))]
            fields += [("surprise", "<f4", (signed_rates,))]
        return np.dtype(fields)


def _single(model: Any) -> tuple[float, float] | None:
    if not (isinstance(model.prior_share, Real) and 0 <= float(model.prior_share) < 1):
        raise ValueError(f"prior_share must be in [0, 1), not {model.prior_share!r}")
    if model.margin == "auto":
        if model.prior_share or model.gate_threshold is not None:
            raise ValueError("prior_share and gate_threshold need a number as margin, not 'auto'")
        return None
    if not (isinstance(model.margin, Real) and 0 <= float(model.margin) <= 1):
        raise ValueError(f"margin must be 'auto' or in [0, 1], not {model.margin!r}")
    if model.signed or model.settings is not None:
        raise ValueError("signed and settings are the committee's, and need margin='auto'")
    return float(model.margin), float(model.prior_share)
