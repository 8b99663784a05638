"""Smooth, cheap models of how each judged task's error answers to the task weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core.arrays import Tensor, divide
from jaxcl._core.containers import container, static
from jaxcl.rules.families import FAMILIES
from jaxcl.rules.fitted import ABSENT
from jaxcl.rules.smooth_error import smooth_mistakes
from jaxcl.selection import reduction, surrogates
from jaxcl.selection.choice import Settings
from jaxcl.selection.folds import Splits
from jaxcl.selection.surrogates import Surrogates
from jaxcl.stats.moments import Moments

# Far more than `rules.error` has, so that rows which are right, but not by much, have a say.
SMOOTHING = 0.3
RELATIVE_PENALTY = 0.01  # of a column's scatter


@container
class Questions:
    """Surrogates, with all that scoring them needs. Padding has no weight."""

    X: Tensor
    label: Tensor
    weight: Tensor
    task: Tensor  # among the judged tasks
    told: Tensor  # the number that the rule is told, or -1
    allowed: Tensor  # (rows, classes)
    tasks: int = static()

    @staticmethod
    def of(
        made_up: Surrogates, splits: Splits, allowed: Callable[[int], np.ndarray] | None
    ) -> "Questions":
        """Rules are told the task if there is a function for the classes that it has `allowed`."""
        moments, part = splits.judged.natural, made_up.part
        told, mask = np.full(len(part), -1), np.ones((len(part), moments.classes), bool)
        for task, rows in splits.by_task(part) if allowed else ():
            told[rows], mask[rows] = task, allowed and allowed(task)
        weight = (made_up.weight / made_up.weight.max()).astype(np.float32)
        label, task = moments.label[part], moments.task[part]
        return Questions(made_up.X, label, weight, task, told, mask, moments.tasks)

    def tally(self, scores: Array, *, squared: bool = False) -> Array:
        """(2, tasks): each task's smooth mistakes or `squared` errors, and its weight."""
        if squared:
            fitted = jnp.where(scores > ABSENT / 2, scores, 0)
            mistakes = ((fitted - jax.nn.one_hot(self.label, scores.shape[1])) ** 2).sum(1)
        else:
            mistakes = smooth_mistakes(scores, self.label, self.weight, SMOOTHING)
        both = jnp.stack([self.weight * mistakes, self.weight], 1)
        return jax.ops.segment_sum(both, self.task, self.tasks).T


@container
class RuleProxy:
    """A rule in a few directions, for each turn. Its arrays have a first axis of turns."""

    moments: Moments  # without task weights
    questions: Questions
    numbers: dict[str, float]
    settings: Settings  # those that are not numbers
    known: bool = static()
    squared: bool = static(default=False)

    def errors(self, task_weights: Array) -> Array:
        """(judged tasks,)."""

        @jax.checkpoint
        def tally(turn: tuple[Moments, Questions]) -> Array:
            moments, questions = turn
            moments = moments.weighted(task_weights[moments.task])
            scorer = FAMILIES[self.settings.rule].fit(
                moments, **self.numbers, **self.settings.keywords
            )
            allowed = questions.allowed & (moments.by_class.weights > 0)
            scores = scorer.scores(questions.X, questions.told if self.known else None, allowed)
            return questions.tally(jnp.where(allowed, scores, ABSENT), squared=self.squared)

        return divide(*lax.map(tally, (self.moments, self.questions)).sum(0))


def rule_proxy(
    settings: Settings, splits: Splits, allowed: Callable[[int], np.ndarray] | None
) -> RuleProxy:
    """A proxy for a rule that `splits` train without task weights."""
    keywords = settings.keywords
    target = keywords.get("target", "identity")
    if settings.rule == "mixture":
        # Weights move a cell's Gaussian only through its prior, which is no guide to what they
        # will do once the rule is chosen again.
        keywords |= {"components": "class", "rank": None}
    turns = []
    for moments, made_up in surrogates.turns(splits, exact=True):
        basis = reduction.leading_directions(moments, target)
        questions = Questions.of(replace(made_up, X=made_up.X @ basis), splits, allowed)
        turns.append((reduction.reduced(moments, basis), questions))
    keywords |= {"target": "identity"} if "target" in keywords else {}
    numbers = {name: keywords.pop(name) for name, x in settings.pairs if isinstance(x, float)}
    moments, questions = jax.tree.map(_stacked, *turns)
    return RuleProxy(
        moments, questions, numbers, Settings.of(settings.rule, **keywords), bool(allowed)
    )


def least_squares_proxy(splits: Splits) -> RuleProxy:
    """Ridge's squared error, which shows the tasks that do harm to any rule.

    Every judged row has a say in it, where only those near a boundary have one in the error. And it
    sees labels that are mere noise, which blur a linear rule's scores without moving its boundary.
    """
    penalty = RELATIVE_PENALTY * float(splits.trained.whole.weights.sum())
    ridge = Settings.of("ridge", penalty=penalty, target="variance")
    return replace(rule_proxy(ridge, splits, None), squared=True)


def _stacked(*arrays: Any) -> np.ndarray:
    stack = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[: len(array)] = array
    return stack
