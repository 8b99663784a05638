"""What a search is asked for, and what it finds. All of it is plain data, saved with the model."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core import empirical
from jaxcl._core.checks import number, one_of, whole
from jaxcl._core.containers import array, container, static
from jaxcl.rules.registry import FAMILIES
from jaxcl.stats.summary import Statistics

LEAST_WEIGHT = 1e-18  # A smaller share of the largest weight counts as zero.

Pairs = tuple[tuple[str, Any], ...]  # names and values: unlike a dict, it can be hashed


def relative(weights: np.ndarray) -> tuple[float, ...]:
    """Scale weights so that the largest is 1, as a `Request` holds them."""
    shares = weights / weights.max()
    return tuple(np.where(shares < LEAST_WEIGHT, 0, shares).tolist())


@container
class Request:
    """The estimator's options that bear on its rule. Equal requests give equal choices."""

    rule: str = static(one_of(*FAMILIES))
    options: Pairs = static()  # those that are passed on just as the user gave them
    memory: int = static()  # in bytes
    task_weights: tuple[float, ...] | None = static()  # by task number; the largest is 1
    class_weights: tuple[float, ...] | None = static()  # by class number; the largest is 1
    balanced: bool = static()  # whether class weights should make all classes weigh the same


@container
class Settings:
    """A rule's name, and the keywords of its `fit`."""

    rule: str = static(one_of(*FAMILIES))
    pairs: Pairs = static(default=())

    @staticmethod
    def of(rule: str, **keywords: Any) -> "Settings":
        """Make settings that are equal whatever the order of the keywords."""
        return Settings(rule, tuple(sorted(keywords.items())))

    @property
    def keywords(self) -> dict[str, Any]:
        """The settings by name."""
        return dict(self.pairs)

    def but(self, **changes: Any) -> "Settings":
        """Return these settings with some changed."""
        return Settings.of(self.rule, **self.keywords | changes)

    @property
    def is_quadratic(self) -> bool:
        """Whether classes have covariances of their own."""
        return bool(self.keywords.get("blend"))

    @property
    def linear_part(self) -> "Settings":
        """The same rule with one covariance for all classes."""
        return self.but(blend=0.0) if self.is_quadratic else self


@container
class Outcomes:
    """A rule's answers for held-out rows, measured on kept rows or modelled with surrogates.

    The arrays have one entry for each outcome. Only measured outcomes have `weight` and `odds`.
    """

    label: np.ndarray = array(None, kind="i", low=0)
    predicted: np.ndarray = array("label", kind="i", low=0)
    task: np.ndarray = array("label", kind="i", low=0)
    fold: np.ndarray = array("label", kind="i", low=-1)  # -1 if its class is in no other fold
    rows: int = static(whole(0))  # the number of real rows behind them
    allowance: float = static()  # how far off their error may be, as surrogates are not real rows
    weight: np.ndarray | None = array("label", low=0, default=None)
    odds: np.ndarray | None = None  # the log odds that the rule gave the true class

    @property
    def measured(self) -> bool:
        """Whether they come from real rows."""
        return self.odds is not None


@container
class Choice:
    """A rule's settings, its calibration, and its outcomes with them."""

    settings: Settings
    temperature: float = static(number("(0, inf)"), default=1.0)
    outcomes: Outcomes | None = None  # None if there were too few rows to try it
    baseline: Settings | None = None  # the best linear rule, from which a mixture's gain counts
    spread: float = static(default=1.0)  # how much wider that rule's real margins are
    knee: float | None = static(default=None)  # see `rules.fitted.softened`

    def with_uncertainty(self, allowance: float) -> "Choice":
        """Return the choice with outcomes whose error may be off by at least this much."""
        if self.outcomes is None or allowance <= self.outcomes.allowance:
            return self
        return replace(self, outcomes=replace(self.outcomes, allowance=allowance))


@container
class KnownTask:
    """The two choices for a task that is known. At least one of them exists."""

    shared: Choice | None  # the rule for an unknown task, now told the task
    transfer: Choice | None  # the rule that adapts to the task
    transfer_is_better: bool = static(default=False)


@container
class Extent:
    """How much has been learned. Learning more rows never lowers any of the numbers."""

    rows: int = static(whole(1))
    tasks: int = static()
    classes: int = static()
    classes_with_rows: int = static()
    form: str = static()  # of the stored covariances

    @staticmethod
    def of(statistics: Statistics) -> "Extent":
        """Measure some statistics."""
        rows, taught = int(statistics.rows.sum()), len(np.unique(statistics.label))
        return Extent(rows, statistics.tasks, statistics.classes, taught, statistics.form)


@container
class Selection:
    """A search's choices, with the amount of learning that they were made for."""

    extent: Extent
    choice: Choice  # for an unknown task
    known: KnownTask | None = None  # chosen when a task is first named

    def still_holds(self, extent: Extent, retune: float) -> bool:
        """Tell whether nothing is new but rows, and those grew by less than the share `retune`."""
        growth = extent.rows / self.extent.rows - 1
        had_spread = self.extent.rows > self.extent.classes_with_rows
        is_recent = growth == 0 or (growth < retune - 1e-12 and had_spread)
        return is_recent and replace(self.extent, rows=extent.rows) == extent

    def for_task(self, rows_by_class: np.ndarray) -> Choice:
        """Return the choice for a known task. A small task always adapts, if tasks differ."""
        assert self.known is not None
        is_small = rows_by_class[rows_by_class > 0].mean() < empirical.SMALL_TASK
        transfer = self.known.transfer if self.known.transfer_is_better or is_small else None
        return transfer or self.known.shared or self.choice
