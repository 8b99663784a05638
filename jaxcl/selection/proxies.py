"""The proxy: a smooth, cheap function from task weights to each judged task's error.

Whatever the rule, its proxy is a discriminant in a few directions. That needs only sums over each
task's rows, so the program that JAX differentiates is small, and is soon compiled.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcl._core import empirical
from jaxcl._core.arrays import Tensor, cholesky, divide, matmul, segment_sum, solve_lower
from jaxcl._core.containers import container
from jaxcl.rules import covariances, registry
from jaxcl.rules.errors import smooth_mistakes
from jaxcl.rules.fitted import ABSENT
from jaxcl.selection.choice import Settings
from jaxcl.selection.held_out import HeldOut, Splits, evenly
from jaxcl.stats.moments import Dense, Moments, Ragged

MOST_DIRECTIONS, LEAST_DIRECTIONS = 64, 8
MOST_NUMBERS = 2**23  # in all the reduced scatters
SHRINKAGE = 0.1  # for a rule that has none, and of the covariance that directions are ranked by
LEAST_ROWS, ROWS_A_TASK = 400, 32  # drawn from each share


@container
class Proxy:
    """Sums over the learned rows, and the rows to judge by. Both are dealt into *shares* by fold.

    Each share's rows are scored in a *turn* that learns the other shares. If the judged rows are
    another model's, all learned rows are in one share, and there is one turn.
    """

    # (tasks, shares, classes + directions + 1, directions + 1): each class's sum of rows, and then
    # the sum of all outer products. A one is appended to each row, so last sums are weights.
    sums: Tensor
    X: Tensor  # (turns, rows, directions). The next four list the rows of all turns.
    label: Tensor
    task: Tensor
    share: Tensor
    allowed: Tensor  # (rows, classes)
    shrinkage: Tensor  # the discriminant's
    penalty: Tensor  # ridge's, for each unit of weight

    @staticmethod
    def of(rule: Settings, splits: Splits, rows: HeldOut, share: np.ndarray) -> "Proxy":
        """Take the `share` of each judged part. The splits must have no task weights."""
        judged, moments = splits.judged.natural, splits.trained.whole
        # A class that the judged rows lack could only cost them mistakes, and would be driven out.
        moments = moments.weighted(np.isin(moments.label, judged.label))
        basis = _leading_directions(moments, rule.keywords.get("target", "identity"))
        sums = _sums(moments, basis, 0 * moments.task if splits.apart else share)
        shrinkage = float(rule.keywords.get("shrinkage", 1 if rule.rule == "spca" else SHRINKAGE))
        variance = (moments.covariance("class") @ basis * basis).sum(0).mean()
        penalty = empirical.PROXY_PENALTY * variance

        count, shares = max(ROWS_A_TASK * judged.tasks, LEAST_ROWS), np.unique(share)
        drawn = [evenly(rows.weight * (share[rows.part] == each), count) for each in shares]
        rows = rows.take(np.concatenate(drawn))
        allowed = np.ones((len(rows.X), moments.classes), bool)
        for _, own, own_classes in splits.by_task(rows.part) if splits.known else ():
            allowed[own] = own_classes
        X = (rows.X @ basis).reshape(sums.shape[1], -1, basis.shape[1])
        label, task, share = (each[rows.part] for each in (judged.label, judged.task, share))
        return jax.device_put(Proxy(sums, X, label, task, share, allowed, shrinkage, penalty))

    def errors(self, weights: Array, seen: Array, tasks: int, squared: bool) -> Array:
        """Return the errors of so many judged `tasks`. Only the shares that are `seen` have a say.

        With `squared`, they are ridge's squared errors, which show the tasks that harm any rule.
        Every row counts in them, and they see labels that blur a boundary without moving it.
        """
        turns, classes = len(self.X), self.allowed.shape[1]
        pooled = matmul(weights, self.sums.reshape(len(weights), -1)).reshape(turns, -1)
        if turns > 1:  # A share that alone is seen has to learn itself.
            learned = seen & ~(np.eye(turns, dtype=bool) & (seen.sum() > 1))
            pooled = matmul(learned.astype(pooled.dtype), pooled)

        def turn(sums: Array, X: Array) -> Array:
            moments = _moments(sums, classes)
            setting = self.penalty * moments.weights.sum() if squared else self.shrinkage
            fit = registry.module("ridge" if squared else "discriminant").fit
            return fit(moments, setting, "identity").scores(X, None, self.allowed)

        scores = jax.vmap(turn)(pooled.reshape(self.sums.shape[1:]), self.X).reshape(-1, classes)
        counted = seen[self.share].astype(scores.dtype)
        if squared:
            losses = ((scores - jax.nn.one_hot(self.label, classes)) ** 2).sum(1)
        else:
            scores = jnp.where(self.allowed, scores, ABSENT)
            losses = smooth_mistakes(scores, self.label, counted, empirical.PROXY_SMOOTHING)
        return divide(*(segment_sum(x, self.task, tasks) for x in (counted * losses, counted)))


def _moments(sums: Array, classes: int) -> Moments:
    """Turn pooled sums into the moments of one task, whose classes share one scatter."""
    weights, totals, products = sums[:classes, -1], sums[:classes, :-1], sums[classes:-1, :-1]
    means, cell = divide(totals, weights[:, None]), np.arange(classes)
    scatter = Dense((products - matmul(means.T, totals))[None])
    counts, one = jnp.full_like(weights, jnp.inf), jnp.ones_like(weights[:1])
    parts = weights, counts, means, cell, cell, 0 * cell
    return Moments(*parts, one, scatter, 1, classes, own_scatters=False, unbiased=True)


def _sums(moments: Moments, basis: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Return a proxy's `sums` of `rows @ basis`, given each part's share."""
    assert isinstance(moments.scatters, Ragged)
    means, gain = np.c_[moments.means @ basis, np.ones(len(share))], moments.scatters.gain[:, None]
    scatters = [each.projected(gain * basis) for each in moments.scatters.scatters]
    # Parts that share a scatter each get their portion of it.
    spare = segment_sum(moments.spare, moments.group, len(scatters))
    portions = divide(moments.multipliers, spare)[moments.group] * moments.spare
    classes, count = moments.classes, means.shape[1]
    sums = np.zeros((moments.tasks, share.max() + 1, classes + count, count))
    for part, (weight, mean) in enumerate(zip(moments.weights, means, strict=True)):
        own = sums[moments.task[part], share[part]]
        own[moments.label[part]] += weight * mean
        own[classes:] += weight * mean[:, None] * mean
        own[classes:-1, :-1] += portions[part] * scatters[moments.group[part]]
    return sums / moments.weights.sum()


def _leading_directions(moments: Moments, target: str) -> np.ndarray:
    """Find a basis (features, directions) in which a rule behaves much as it does in all features.

    First come the directions that tell cells apart, then those of most variance. They are
    orthonormal once the columns are scaled by the target, which thus becomes the identity.
    """
    features, scale = moments.features, np.sqrt(covariances.target_diagonal(moments, target))
    affordable = max(int((MOST_NUMBERS / len(moments.weights)) ** 0.5), LEAST_DIRECTIONS)
    count, cells = min(MOST_DIRECTIONS, affordable), moments.by_cell
    if features <= count:
        return np.diag(1 / scale)
    offsets = np.sqrt(cells.weights / cells.weights.sum())[:, None] * (cells.means - moments.mean)
    whitener = cholesky(covariances.shrunk(moments, "cell", SHRINKAGE, target))
    total = covariances.whitened(whitener, moments.covariance("cell") + offsets.T @ offsets)
    _, vectors = scipy.linalg.eigh(total, subset_by_index=(features - count, features - 1))
    directions = solve_lower(whitener, vectors.T, transposed=True)
    return np.linalg.qr((directions * scale).T)[0] / scale[:, None]
