"""Proxies: smooth, cheap functions from the task weights to each judged task's error.

A proxy is a `jax.tree_util.Partial`, so its arrays are arguments of the compiled descent. It takes
weights (tasks,) whose mean is one, and returns errors (judged tasks,).
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxcl._core import empirical
from jaxcl._core.arrays import Tensor, cholesky, divide, solve_lower
from jaxcl._core.containers import container, static
from jaxcl._core.padding import padded
from jaxcl.rules import covariances, registry
from jaxcl.rules.errors import smooth_mistakes
from jaxcl.rules.fitted import ABSENT
from jaxcl.selection.choice import Settings
from jaxcl.selection.held_out import HeldOut, Splits, turns
from jaxcl.stats.moments import Dense, Moments, Ragged

MOST_DIRECTIONS, LEAST_DIRECTIONS = 64, 8
MOST_NUMBERS = 2**23  # in all of one turn's reduced scatters
SHRINKAGE = 0.1  # of the covariance that directions are ranked against


@container
class Questions:
    """Held-out rows, with all that scoring them needs. Rows that only pad have no weight."""

    X: Tensor
    label: Tensor
    weight: Tensor
    task: Tensor  # each row's number among the judged tasks
    told: Tensor  # the task's number that the rule is told, or -1
    allowed: Tensor  # (rows, classes)
    tasks: int = static()
    squared: bool = static(default=False)  # whether to count squared errors, and not mistakes

    @staticmethod
    def of(rows: HeldOut, splits: Splits) -> "Questions":
        """Gather each row's class, task and allowed classes."""
        moments, part = splits.judged.natural, rows.part
        told, allowed = np.full(len(part), -1), np.ones((len(part), moments.classes), bool)
        for task, own, own_classes in splits.by_task(part) if splits.known else ():
            told[own], allowed[own] = task, own_classes
        weight = (rows.weight / rows.weight.max()).astype(np.float32)
        label, owner = moments.label[part], moments.task[part]
        return Questions(rows.X, label, weight, owner, told, allowed, moments.tasks)

    def tally(self, scores: Array) -> Array:
        """Sum each task's weighted mistakes, and its weights: (2, tasks)."""
        if self.squared:
            fitted = jnp.where(scores > ABSENT / 2, scores, 0)
            mistakes = ((fitted - jax.nn.one_hot(self.label, scores.shape[1])) ** 2).sum(1)
        else:
            mistakes = smooth_mistakes(scores, self.label, self.weight, empirical.PROXY_SMOOTHING)
        both = jnp.stack([self.weight * mistakes, self.weight], 1)
        return jax.ops.segment_sum(both, self.task, self.tasks).T


def of_rule(settings: Settings, splits: Splits, squared: bool = False) -> Callable:
    """Make a proxy of a rule in a few directions. The splits must have no task weights."""
    target, reduced = settings.keywords["target"], []
    for moments, rows in turns(splits, exact=True):
        basis = _leading_directions(moments, target)
        asked = Questions.of(replace(rows, X=rows.X @ basis), splits)
        reduced.append((_projected(moments, basis), replace(asked, squared=squared)))
    keywords = settings.keywords | {"target": "identity"}
    if "components" in keywords:
        # Weights move a cell's Gaussian only through its prior, which is no guide to what they
        # will do once the rule is chosen again.
        keywords |= {"components": "class", "rank": None}
    # Numbers are traced, so that a round with other numbers does not compile again.
    numbers = {name: keywords.pop(name) for name, x in settings.pairs if isinstance(x, float)}
    stacked = jax.tree.map(_stacked, *reduced)
    return jax.tree_util.Partial(_errors, stacked, numbers, Settings.of(settings.rule, **keywords))


def least_squares(splits: Splits) -> Callable:
    """Make a proxy of ridge's squared error, which shows the tasks that harm any rule.

    Every judged row counts in it, whereas only rows near a boundary count in the error. It also
    sees labels that are mere noise, which blur a linear rule's scores without moving its boundary.
    """
    penalty = empirical.PROXY_PENALTY * float(splits.trained.whole.weights.sum())
    ridge = Settings.of("ridge", penalty=penalty, target="variance")
    return of_rule(ridge, replace(splits, known=False), squared=True)


def _errors(stacked: tuple, numbers: dict, settings: Settings, task_weights: Array) -> Array:
    @jax.checkpoint  # The gradient keeps one turn at a time.
    def tally(turn: tuple[Moments, Questions]) -> Array:
        moments, asked = turn
        moments = moments.weighted(task_weights[moments.task])
        scorer = registry.module(settings.rule).fit(moments, **numbers, **settings.keywords)
        allowed = asked.allowed & (moments.by_class.weights > 0)
        return asked.tally(jnp.where(allowed, scorer.scores(asked.X, asked.told, allowed), ABSENT))

    return divide(*lax.map(tally, stacked).sum(0))


def _stacked(*arrays: np.ndarray) -> np.ndarray:
    return np.stack([padded(array, max(map(len, arrays))) for array in arrays])


def _leading_directions(moments: Moments, target: str) -> np.ndarray:
    """Find a basis (features, directions) in which a rule behaves much as it does in all features.

    First come the directions that tell cells apart, then those of most variance. They are
    orthonormal once the columns are scaled by the target, which thus becomes the identity.
    """
    features, scale = moments.features, np.sqrt(covariances.target_diagonal(moments, target))
    affordable = max(int((MOST_NUMBERS / len(moments.multipliers)) ** 0.5), LEAST_DIRECTIONS)
    count, cells = min(MOST_DIRECTIONS, affordable), moments.by_cell
    if features <= count:
        return np.diag(1 / scale)
    offsets = np.sqrt(cells.weights / cells.weights.sum())[:, None] * (cells.means - moments.mean)
    whitener = cholesky(covariances.shrunk(moments, "cell", SHRINKAGE, target))
    total = covariances.whitened(whitener, moments.covariance("cell") + offsets.T @ offsets)
    _, vectors = scipy.linalg.eigh(total, subset_by_index=(features - count, features - 1))
    directions = solve_lower(whitener, vectors.T, transposed=True)
    return np.linalg.qr((directions * scale).T)[0] / scale[:, None]


def _projected(moments: Moments, basis: np.ndarray) -> Moments:
    """Return the moments of `rows @ basis`, with their scatters in one dense array."""
    assert isinstance(moments.scatters, Ragged)
    own_units = moments.scatters.gain[:, None] * basis
    matrices = np.zeros((len(moments.multipliers), *basis.shape[1:] * 2), np.float32)
    for group in np.flatnonzero(moments.multipliers):
        matrices[group] = moments.scatters.scatters[group].projected(own_units)
    return replace(moments, means=moments.means @ basis, scatters=Dense(matrices))
