"""What a search finds. It is plain data, and is saved with the model."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.containers import container, static


@container
class Settings:
    """A rule's name, and the keywords of its `fit`."""

    rule: str = static()
    pairs: tuple[tuple[str, Any], ...] = static(default=())

    @staticmethod
    def of(rule: str, **keywords: Any) -> "Settings":
        """Equal keywords give equal settings, in whatever order they come."""
        return Settings(rule, tuple(sorted(keywords.items())))

    @property
    def keywords(self) -> dict[str, Any]:
        """The settings by name."""
        return dict(self.pairs)

    def but(self, **changes: Any) -> "Settings":
        """These settings with some changed."""
        return Settings.of(self.rule, **self.keywords | changes)

    @property
    def is_quadratic(self) -> bool:
        """Whether classes have covariances of their own."""
        return bool(self.keywords.get("blend"))

    @property
    def linear_part(self) -> "Settings":
        """The same rule with one covariance for all."""
        return self.but(blend=0.0) if self.is_quadratic else self

    def __str__(self) -> str:
        rest = self.keywords
        if self.rule == "kernel":
            penalties = ", ".join(f"{each:g}" for each in rest["penalties"])
            return f"kernel, penalties {penalties} for the columns and each block of features"
        # The estimator divides columns by their spans, so that is what the identity stands for.
        scale = {"identity": "span", "variance": "variance"}.get(rest.pop("target", None))
        components, _ = rest.pop("components", None), rest.pop("rank", None)
        words = [self.rule, *[f"a Gaussian for each {components}"] * bool(components)]
        words += [
            f"{k} {v:g}" if isinstance(v, int | float) else f"{k} {v}" for k, v in rest.items()
        ]
        link = "toward" if "shrinkage" in rest else "in units of"
        return ", ".join(words) + (f" {link} each column's {scale}" if scale else "")


@container
class Outcomes:
    """A rule's answers for new rows: measured on kept ones, or simulated and equally weighted."""

    label: np.ndarray
    predicted: np.ndarray
    task: np.ndarray
    fold: np.ndarray  # that was held out; -1 if the class is in no other fold, so cannot be judged
    rows: int = static()  # the real rows behind them
    allowance: float = static()  # how far off their error may be, as real rows are not surrogates
    weight: np.ndarray | None = None
    odds: np.ndarray | None = None  # the log odds that each row's true class was given

    @property
    def measured(self) -> bool:
        """Whether they are real rows'."""
        return self.odds is not None

    @property
    def loss(self) -> float:
        """If they are: the error, plus the squared doubt of the truth, which is steadier."""
        assert self.odds is not None
        doubt = np.exp(-np.logaddexp(0, self.odds))
        return float(np.average((self.label != self.predicted) + doubt**2, weights=self.weight))


@container
class Choice:
    """A rule's settings, and how it fares with them."""

    settings: Settings
    temperature: float = static(default=1.0)
    outcomes: Outcomes | None = None  # None if there were too few rows to try it
    baseline: Settings | None = None  # the best linear rule, from which a mixture's gain counts
    spread: float = static(default=1.0)  # how much wider that rule's real margins are
    knee: float | None = static(default=None)  # as a `Rule` has it

    def doubted(self, allowance: float) -> "Choice":
        """With outcomes that may be at least this far off."""
        if self.outcomes is None or allowance <= self.outcomes.allowance:
            return self
        return replace(self, outcomes=replace(self.outcomes, allowance=allowance))


@container
class KnownTask:
    """The choices for a task that is known."""

    shared: Choice | None  # the rule for an unknown task, now told the task
    transfer: Choice | None
    transfer_is_better: bool = static(default=False)
