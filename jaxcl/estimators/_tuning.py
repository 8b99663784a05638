"""Task weights by task id: choosing them for a goal, and trading two tasks off."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcl._core.checks import check_choice
from jaxcl._core.codes import positions
from jaxcl._host import ids
from jaxcl._host.ids import Id
from jaxcl.estimators._weights import check_numbers
from jaxcl.estimators.continual_state import Learned
from jaxcl.estimators.predictor import Predictor
from jaxcl.selection import weighting
from jaxcl.selection.choice import Choice, Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.proxies import least_squares_proxy
from jaxcl.selection.weighting import Goal, Measured


class Tuner:
    """Measures a model under any task weights, on its own folds or on another model's rows."""

    def __init__(
        self, predictor: Predictor, held_out: Learned | None, known_task: bool, errors: str
    ) -> None:
        check_choice("errors", errors, ("auto", "classes", "pairs"))
        self._options, self._known = predictor.options, bool(known_task)
        self._learned = learned = predictor.learned
        self._held_out = learned.beside(held_out) if held_out else None
        self._judged = (held_out or learned).tasks
        own, cells = ({key[1:] for key in x.store.parts} for x in (learned, held_out or learned))
        is_oscl = self._options.rule == "oscl"
        self._by_pairs = errors == "pairs" or (errors == "auto" and is_oscl and cells <= own)
        if self._by_pairs and not is_oscl:
            raise ValueError(f"errors='pairs' needs rule='oscl', not {self._options.rule!r}")
        if self._by_pairs:
            ids.check_known("(task, class) in held_out:", cells, own)
            self._judged = learned.tasks
        ids.check_known("class in held_out:", {cell[1] for cell in cells}, set(learned.classes))
        if known_task and self._options.unknown_task == "error":
            ids.check_known("task in held_out:", self._judged, learned.store.limits)

    def tune(self, goal: str, caps: Mapping[Id, float]) -> tuple[dict[Id, float], dict[Id, float]]:
        """The weights for a goal, scaled to average 1, and the judged tasks' errors with them."""
        check_choice("goal", goal, weighting.GOALS)
        check_numbers("caps", caps, "task")
        ids.check_known("task in caps:", caps, positions(self._judged))
        tasks = self._learned.tasks
        limits = np.array([caps.get(task, np.inf) for task in self._judged], float)
        if self._by_pairs:
            weights, errors, met = self._pairs().tune(goal, limits)
        else:
            start, aim = self._measure(np.ones(len(tasks))), Goal(goal, limits)
            self._check_judged(start, caps)
            best = start
            if len(tasks) > 1:
                best = weighting.tune(
                    self._measure, start, aim, self._other_proxies(), self._keeps_all_classes
                )
            weights, errors, met = best.weights, best.errors, aim.cost(best)[0] == 0
        found = dict(zip(self._judged, errors.tolist(), strict=True))
        if not met:
            missed = ", ".join(
                f"task {task!r} reaches {found[task]:.4g} against {cap:g}"
                for task, cap in caps.items()
                if found[task] > cap
            )
            raise ValueError(f"the caps cannot be met: at best {missed}")
        return dict(zip(tasks, (weights / weights.mean()).tolist(), strict=True)), found

    def trade_off(self, first: Id, second: Id, shares: Any) -> np.ndarray:
        """Two tasks' errors along the line between their weights."""
        trained, judged = positions(self._learned.tasks), positions(self._judged)
        ids.check_known("task", (first, second), trained)
        ids.check_known("task in held_out:", (first, second), judged)
        if first == second:
            raise ValueError(f"first and second must be two tasks, not both {first!r}")
        shares = np.asarray(shares, float)
        if shares.ndim != 1 or not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError("shares must be a list of numbers in [0, 1]")
        if self._by_pairs:
            return self._pairs().trade_off(trained[first], trained[second], shares)
        curve, weights = np.zeros((len(shares), 2)), np.zeros((len(shares), len(trained)))
        weights[:, trained[first]], weights[:, trained[second]] = shares, 1 - shares
        for point, own in zip(curve, weights, strict=True):
            measured = self._measure(own)
            self._check_judged(measured, (first, second))
            point[:] = measured.errors[[judged[first], judged[second]]]
        return curve

    def _with(self, weights: np.ndarray) -> Predictor:
        """The model with these weights. A search that it has made already is not made again."""
        task_weights: Any = dict(zip(self._learned.tasks, weights.tolist(), strict=True))
        # For OSCL, equal weights give known tasks shared labels, and no weights do not.
        if not self._options.votes and (weights == weights[0]).all():
            task_weights = None
        options = replace(self._options, task_weights=task_weights, retune=0.0)
        return Predictor(self._learned, options, self._learned.selection)

    def _other_proxies(self) -> list[weighting.Proxy]:
        if self._held_out is None:
            return []
        equal = self._with(np.ones(len(self._learned.tasks)))
        return [least_squares_proxy(self._splits(equal))]

    def _keeps_all_classes(self, weights: np.ndarray) -> bool:
        """A class that `held_out` lacks is only a rival there, but must not be lost for that."""
        kept, parts = (
            set(itertools.compress(self._learned.tasks, weights > 0)),
            self._learned.store.parts,
        )
        return {key[2] for key in parts if key[1] in kept} == {key[2] for key in parts}

    def _pairs(self) -> Any:
        from jaxcl.selection.oscl_weighting import PairErrors

        return PairErrors(
            self._learned,
            self._options,
            self._held_out.store if self._held_out else None,
            self._known,
        )

    def _splits(self, predictor: Predictor) -> Splits:
        """Every judged task gets the same weight, and so as many surrogates as any other."""
        method, held_out = predictor.method, self._held_out
        judged = method.folds if held_out is None else held_out.folds_beside(method.view)
        task, weights = judged.natural.task, judged.natural.weights
        totals = np.bincount(task, weights)
        judged = judged.emphasised((totals.min() / totals)[task])
        number = positions(self._learned.tasks)
        told = np.array([number.get(task, -1) for task in self._judged])
        return Splits(method.folds, judged, told, apart=held_out is not None, thorough=True)

    def _measure(self, weights: np.ndarray, like: Measured | None = None) -> Measured:
        """Count the mistakes of the rule that `predict` would choose with these weights.

        It is quicker to keep the choices of another measurement, `like`.
        """
        predictor = self._with(weights)
        method, splits = predictor.method, self._splits(predictor)
        assert splits.told is not None
        if like is not None:
            choices = like.choices
        elif self._options.votes:
            choices = [Choice(Settings(self._options.rule))] * len(splits.told)
        else:
            choices = [predictor.choice(x if self._known and x >= 0 else None) for x in splits.told]
        errors = np.full(len(choices), np.nan)
        for settings, choice in {each.settings: each for each in choices}.items():
            served = [each.settings == settings for each in choices]
            choice = replace(choice, spread=1.0) if splits.apart else choice
            trial = method.trial_of(choice, splits, self._known)
            errors[served] = trial.task_errors(choice)[served]
        worst = choices[int(np.nan_to_num(errors).argmax())].settings
        rows = float(splits.judged.natural.counts.sum())
        return Measured(
            weights, errors, rows, choices, lambda: method.proxy(worst, splits, self._known)
        )

    def _check_judged(self, measured: Measured, needed: Any) -> None:
        lacking = list(itertools.compress(self._judged, np.isnan(measured.errors)))
        if len(lacking) < len(self._judged):
            lacking = [task for task in lacking if task in needed]
        if lacking:
            raise ValueError(
                f"too few rows or folds to measure the error of task {ids.listing(lacking)}. "
                "Learn more rows, or pass held_out."
            )
