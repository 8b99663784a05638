"""The discriminant, mixture and transfer rules, with their settings chosen on held-out folds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxcl._core import matmul
from jaxcl.estimators._padding import bucket, by_chunks, padded
from jaxcl.estimators.continual._rule import Rule, Scorer
from jaxcl.estimators.continual._stand_ins import exact_size, held_out_folds
from jaxcl.estimators.continual._store import FORMS
from jaxcl.estimators.continual._trial import Trial, Verdict
from jaxcl.estimators.continual._view import Pooling, Training, View, component_slots
from jaxcl.rules import gaussians, transfer

# Both targets follow the columns' units, so no choice depends on those.
TARGETS = ("range", "variance")
SHRINKAGES = (0.3, 1.0, 0.9, 0.6, 0.1, 0.03, 0.01, 1e-3, 1e-4)
MIXTURE_SHRINKAGES = (1.0, 0.9, 0.5, 0.1, 0.01)
BLENDS = (0.0, 0.05, 0.1, 0.2, 0.5, 0.75, 0.9, 0.99)
MOST_RANK, LEAST_RANK = 64, 8
MOST_HANDICAP = 0.3
MOST_COMPONENTS = 512
MIXTURE_NUMBERS = 2**23  # components * rank * features
MOST_STAND_IN_NUMBERS = 2**26
TRANSFER_SHRINKAGE = (
    0.1  # at least: a few rows' mean is noisy along the directions of least variance
)
SMALL_TASK = 20  # rows for each class
TASKS_DIFFER = 1.5  # times the scatter between tasks that sampling alone would give


@dataclass(frozen=True)
class Setting:
    """One member of the family."""

    target: str = TARGETS[0]
    shrinkage: float = SHRINKAGES[0]
    components: str | None = None  # "class" or "cell"; None for the discriminant
    blend: float = 0.0


class _Fit:
    """Some folds' statistics, with the decompositions that settings share."""

    def __init__(self, training: Training) -> None:
        self.training, self.view = training, training.view
        self.axes = functools.cache(self._axes)
        self.rotated = functools.lru_cache(1)(self._rotated)

    def pooling(self, components: str | None) -> Pooling:
        return self.training.by_cell if components == "cell" else self.training.by_class

    def _axes(self, target: str, components: str = "class") -> gaussians.Axes:
        scale = self.training.variances() if target == "variance" else np.ones_like(self.view.scale)
        return gaussians.principal_axes(self.training.covariance(self.pooling(components)), scale)

    def _rotated(self, target: str, components: str) -> gaussians.Components:
        own = self.training.components(self.pooling(components), _rank(self.view, components))
        return gaussians.transform(own, self.axes(target).basis)

    def linear(self, *settings: Setting) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Discriminants with one target, all in one matrix product."""
        axes, classes, table = (
            self.axes(settings[0].target),
            self.training.by_class,
            self.training.class_table,
        )
        shrinkages = np.array([setting.shrinkage for setting in settings], np.float32)
        rule = gaussians.discriminants(
            axes, table(classes.means), table(classes.counts), shrinkages
        )
        return lambda X: np.split(
            by_chunks(lambda X: gaussians.linear_scores(X, *rule), X), len(settings), 1
        )

    def quadratic(self, setting: Setting) -> Callable[..., np.ndarray]:
        """The mixture's scores (blends, rows, classes), for rows in the axes' coordinates."""
        stretch = self.axes(setting.target).stretch(setting.shrinkage)
        mixture = gaussians.mixture(self.rotated(setting.target, setting.components), stretch)
        slots, whitener = self.view.slots, np.asarray(stretch)

        def scores(
            X: np.ndarray, blends: tuple[float, ...], allowed: np.ndarray | None = None
        ) -> np.ndarray:
            count = len(mixture.variances)
            options = (
                np.array(blends, np.float32),
                np.ones(count, bool) if allowed is None else padded(allowed, count),
            )
            return by_chunks(
                lambda X: gaussians.mixture_scores(X * whitener, mixture, *options, slots),
                X,
                axis=1,
            )

        return scores

    def rotate(self, X: np.ndarray, target: str) -> np.ndarray:
        return by_chunks(lambda X: matmul(X, self.axes(target).basis), X)

    def shared(self, setting: Setting) -> Scorer:
        """The rule for all tasks. Told the task, a mixture of cells keeps to that task's cells."""
        if setting.components is None:
            linear = self.linear(setting)
            return lambda X, _: linear(X)[0]
        quadratic = self.quadratic(setting)
        tasks, classes = divmod(self.pooling(setting.components).codes, len(self.view.classes))

        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            allowed = None
            if task is not None and setting.components == "cell":
                allowed = (tasks == task) | ~np.isin(classes, classes[tasks == task])
            return quadratic(self.rotate(X, setting.target), (setting.blend,), allowed)[0]

        return scores

    @functools.cached_property
    def between_tasks(self) -> np.ndarray | None:
        """The covariance of tasks' offsets from the class means, unless it is all noise."""
        training = self.training
        cells, classes = training.by_cell, training.by_class
        freedom = len(cells.codes) - len(classes.codes)
        if freedom == 0:
            return None
        observed, noise = (
            training.within(classes) - training.within(cells),
            freedom * training.covariance(cells),
        )
        weights = 1 / np.maximum(training.variances(), 1e-30)
        if weights @ observed.diagonal() <= TASKS_DIFFER * (weights @ noise.diagonal()):
            return None
        return (observed - noise) * np.float32(len(cells.codes) / freedom / training.rows)

    def transferred(self, setting: Setting) -> Scorer:
        """The transfer rule, which needs the task."""
        training, features = self.training, self.view.store.features
        between = (
            np.zeros((features, features), np.float32)
            if self.between_tasks is None
            else self.between_tasks
        )
        cells, class_means = training.by_cell, training.class_table(training.by_class.means)
        fitted = transfer.fit(
            self.axes(setting.target, "cell"), setting.shrinkage, between, class_means
        )
        overall = training.class_table(training.by_class.counts)
        tasks, classes = divmod(cells.codes, len(self.view.classes))

        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            means, counts, own = class_means.copy(), np.zeros_like(overall), tasks == task
            means[classes[own]], counts[classes[own]] = cells.means[own], cells.counts[own]
            # The task's own class frequencies count for more as its rows do.
            with np.errstate(divide="ignore"):
                priors = np.log(counts + SMALL_TASK * (overall > 0).sum() * overall / overall.sum())
            return by_chunks(lambda X: transfer.scores(X, fitted, means, counts), X) + priors

        return scores


def _rank(view: View, components: str) -> int:
    """How many directions each component may keep; 0 if a mixture is out of reach."""
    counts = np.bincount(view.cell if components == "cell" else view.label, view.counts)
    count, features = component_slots(int(np.count_nonzero(counts))), view.store.features
    if (
        FORMS[view.store.form] < 2
        or count > MOST_COMPONENTS
        or exact_size(view) > MOST_STAND_IN_NUMBERS
    ):
        return 0
    affordable = bucket(MIXTURE_NUMBERS // (count * features) + 1) // 2
    rank = min(MOST_RANK, affordable, bucket(int(counts.max()), 32))
    return min(rank, features) if rank >= min(LEAST_RANK, features) else 0


class GaussianRule(Rule):
    """`rule="auto"`, or one of the rules that it chooses among."""

    def __init__(self, view: View, all_classes: bool, name: str, shrinkage: float | None) -> None:
        super().__init__(view, all_classes)
        self.name, self.shrinkage = name, shrinkage
        self.kinds = [
            kind for kind in ("class", "cell") if name in ("auto", "mixture") and _rank(view, kind)
        ]
        if len(set(view.cell)) == len(set(view.label)):
            self.kinds = self.kinds[:1]
        if name == "mixture" and not self.kinds:
            raise ValueError(
                "rule='mixture' needs a covariance for each cell (covariance='cell' or 'low_rank') "
                f"and a moderate size; the model has the {view.store.form!r} form, "
                f"{len(view.classes)} classes and {view.store.features} features"
            )

    @functools.cached_property
    def _linear(self) -> tuple[Setting, Verdict | None]:
        """The best discriminant, and how it fares."""
        shrinkages = SHRINKAGES if self.shrinkage is None else (self.shrinkage,)
        trial: Trial[Setting] = Trial(self.view)
        for training, stand_ins in held_out_folds(self.view):
            fit = _Fit(training)
            trial.next_fold(stand_ins)
            for target in TARGETS:
                settings = [Setting(target, each) for each in shrinkages]
                for setting, scores in zip(
                    settings, fit.linear(*settings)(stand_ins.X), strict=True
                ):
                    trial.add(setting, scores)
        best = trial.best(Setting(shrinkage=shrinkages[0]))
        return best, trial.verdict(best)

    @functools.cached_property
    def _chosen(self) -> tuple[Setting, Verdict | None]:
        """The best of that discriminant and the mixtures on its axes, and how it fares."""
        linear = self._linear[0]
        if not self.kinds:
            return self._linear
        shrinkages = (*MIXTURE_SHRINKAGES[:-1], min(MIXTURE_SHRINKAGES[-1], linear.shrinkage))
        trial: Trial[Setting] = Trial(self.view)
        for training, stand_ins in held_out_folds(self.view, exact=True):
            fit = _Fit(training)
            trial.next_fold(stand_ins)
            if self.name == "auto":
                trial.add(linear, fit.linear(linear)(stand_ins.X)[0])
            X = fit.rotate(stand_ins.X, linear.target)
            self._try_mixtures(
                fit,
                X,
                linear.target,
                shrinkages if self.shrinkage is None else (self.shrinkage,),
                trial,
            )
        best = trial.best(
            linear if self.name == "auto" else replace(linear, components=self.kinds[-1], blend=0.5)
        )
        return best, trial.verdict(best)

    @property
    def setting(self) -> Setting:
        """That of the rule for an unknown task."""
        return self._chosen[0]

    def _try_mixtures(
        self,
        fit: _Fit,
        X: np.ndarray,
        target: str,
        shrinkages: tuple[float, ...],
        trial: Trial[Setting],
    ) -> None:
        for kind in self.kinds:
            for shrinkage in shrinkages:
                setting = Setting(target, shrinkage, kind)
                # Stand-ins flatter a mixture that whitens by a covariance of few rows a feature.
                crowding = min(4 * self.view.store.features / self.view.counts.sum(), MOST_HANDICAP)
                handicap = 1 + crowding * (1 - shrinkage)
                for blend, scores in zip(BLENDS, fit.quadratic(setting)(X, BLENDS), strict=True):
                    trial.add(
                        replace(setting, blend=blend), scores, control=setting, handicap=handicap
                    )

    @functools.cached_property
    def _known(self) -> tuple[str, dict[str, Verdict | None]]:
        """Which rule is better for a task that is known, and how each fares."""
        trial: Trial[str] = Trial(self.view)
        quadratic = self.setting.components is not None
        for training, stand_ins in held_out_folds(self.view, exact=quadratic):
            fit, stand_ins = _Fit(training), self.of_some_tasks(stand_ins)
            trial.next_fold(stand_ins)
            if self.name != "transfer":
                shared = self._restricted(fit.shared(self.setting))
                trial.add(
                    "shared",
                    self.score_by_task(shared, stand_ins),
                    control="control" if quadratic else None,
                )
            if self.name != "transfer" and quadratic:
                control = self._restricted(fit.shared(replace(self.setting, blend=0.0)))
                trial.add("control", self.score_by_task(control, stand_ins))
            if self._may_transfer:
                transferred = self._restricted(fit.transferred(self._transfer_setting))
                trial.add("transfer", self.score_by_task(transferred, stand_ins))
        rules = "shared", "transfer"
        best = trial.best("transfer" if self._may_transfer else "shared", among=rules)
        return best, {name: trial.verdict(name) for name in rules}

    @property
    def _transfer_setting(self) -> Setting:
        linear = self._linear[0]
        return replace(
            linear, shrinkage=self.shrinkage or max(linear.shrinkage, TRANSFER_SHRINKAGE)
        )

    @functools.cached_property
    def _may_transfer(self) -> bool:
        if self.name != "auto":
            return self.name == "transfer"
        return _Fit(Training(self.view)).between_tasks is not None

    def _transfers(self, task: int | None) -> bool:
        if task is None or not self._may_transfer:
            return False
        counts = self.view.task_counts(task)
        return (
            self.name == "transfer"
            or counts[counts > 0].mean() < SMALL_TASK
            or self._known[0] == "transfer"
        )

    def _restricted(self, scorer: Scorer) -> Scorer:
        def scores(X: np.ndarray, task: int | None) -> np.ndarray:
            allowed = self.allowed(task)
            return np.where(allowed, scorer(X, task)[:, : len(allowed)], -np.inf)

        return scores

    def fit(self, training: Training) -> Scorer:
        """The chosen settings, on these folds."""
        fit = _Fit(training)
        shared = functools.cache(lambda: fit.shared(self.setting))
        transferred = functools.cache(lambda: fit.transferred(self._transfer_setting))
        return self._restricted(
            lambda X, task: (transferred if self._transfers(task) else shared)()(X, task)
        )

    def verdict(self, known_task: bool) -> Verdict | None:
        """For a known task, that of the rule which the task of a middling row gets."""
        if not known_task:
            return self._chosen[1]
        sizes = np.bincount(self.view.task, self.view.counts)
        order = sizes.argsort()
        return self._known_verdict(
            int(order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)])
        )

    def _known_verdict(self, task: int) -> Verdict | None:
        return self._known[1]["transfer" if self._transfers(task) else "shared"]

    def temperature(self, task: int | None) -> float:
        """That of the rule which this task gets."""
        verdict = self._chosen[1] if task is None else self._known_verdict(task)
        return verdict.temperature if verdict else 1.0

    def describe(self) -> str:
        """The rule for an unknown task."""
        setting = self.setting
        shrunk = f"shrinkage {setting.shrinkage:g} toward each column's {setting.target}"
        if setting.components is None:
            return f"discriminant, {shrunk}"
        return (
            f"mixture, a Gaussian for each {setting.components}, blend {setting.blend:g}, {shrunk}"
        )
