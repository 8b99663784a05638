"""The proxy: a smooth, cheap function from task weights to each judged task's error.

Whatever the rule, its proxy is a discriminant in a few directions, which needs only sums over each
task's rows. Compiling its gradient would take ten times as long as all the rest of tuning, so the
gradient is written out. As from `jax.vjp`, a function returns its result and a function `back`,
which takes a cost's slopes in that result, and returns the slopes in the arguments.
"""

from collections.abc import Callable

import numpy as np
import scipy

from jaxcl._core import empirical
from jaxcl._core.arrays import add_diagonal, cholesky, divide, segment_sum, solve_lower
from jaxcl.rules import covariances
from jaxcl.selection.choice import Settings
from jaxcl.selection.held_out import HeldOut, Splits, evenly
from jaxcl.stats.moments import Moments, Ragged

MOST_DIRECTIONS, LEAST_DIRECTIONS = 64, 8
MOST_NUMBERS = 2**23  # in all the reduced scatters
SHRINKAGE = 0.1  # for a rule that has none, and of the covariance that directions are ranked by
LEAST_ROWS, ROWS_A_TASK = 400, 32  # drawn from each share
TINY = 1e-9

Traced = tuple[np.ndarray, Callable]  # a result, and its `back`


class Proxy:
    """Sums over the learned rows, and the rows to judge by. Both are dealt into *shares* by fold.

    If the judged rows are another model's, all learned rows are in one share. Every row ends in a
    one, so a class's last sum is its weight.

    Attributes:
        sums: (tasks, shares, classes + directions, directions). First comes the sum of each class's
            rows, and then the sum of all rows' outer products.
        sizes: Each task's part of all the weight (tasks,).
    """

    def __init__(self, rule: Settings, splits: Splits, rows: HeldOut, share: np.ndarray) -> None:
        """Take the `share` of each judged part. The splits must have no task weights."""
        judged, moments, self.apart = splits.judged.natural, splits.trained.whole, splits.apart
        self.classes, self.tasks = moments.classes, judged.tasks
        # A class that the judged rows lack could only cost them mistakes, and would be driven out.
        moments = moments.weighted(np.isin(moments.label, judged.label))
        basis = _leading_directions(moments, rule.keywords.get("target", "identity"))
        self.sums = _sums(moments, basis, 0 * moments.task if self.apart else share)
        self.sizes = self.sums[:, :, -1, -1].sum(1)
        self.shrinkage = rule.keywords.get("shrinkage", 1 if rule.rule == "spca" else SHRINKAGE)
        self.level = (moments.covariance("class") @ basis * basis).sum(0).mean() + TINY

        count, share = max(ROWS_A_TASK * judged.tasks, LEAST_ROWS), share[rows.part]
        drawn = np.array([evenly(rows.weight * (share == x), count) for x in np.unique(share)])
        part = rows.part[drawn]
        self.X, self.task = np.c_[rows.X @ basis, np.ones(len(share))][drawn], judged.task[part]
        self.truth = judged.label[part, None] == np.arange(self.classes)
        allowed = np.tile(moments.by_class.weights > 0, (len(share), 1))
        for _, own, own_classes in splits.by_task(rows.part) if splits.known else ():
            allowed[own] &= own_classes
        self.rivals = allowed[drawn] & ~self.truth

    def errors(self, weights: np.ndarray, seen: np.ndarray, squared: bool) -> Traced:
        """Return the errors (judged tasks,) on the shares that are `seen`, which take turns.

        With `squared`, they are ridge's squared errors, which show the tasks that harm any rule.
        Every row counts in them, and they see labels that blur a boundary without moving it.
        """
        turns = np.eye(1) if self.apart else np.eye(len(self.X))[seen]
        if len(turns) > 1:  # Each turn learns the other shares, scaled up to the size of all.
            turns = (turns.sum(0) - turns) * len(self.X) / (len(seen) - 1)
        scaled = weights / (total := weights @ self.sizes + TINY)
        pooled = np.tensordot(turns, np.tensordot(scaled, self.sums, 1), 1)
        fit = self._ridge if squared else self._discriminant
        directions, fit_back = fit(*np.split(pooled, [self.classes], 1))
        X, task = self.X[seen], self.task[seen].ravel()
        scored = X @ directions, self.truth[seen]
        losses, loss_back = _squared(*scored) if squared else _mistakes(*scored, self.rivals[seen])
        rows = np.bincount(task, None, self.tasks).clip(1)

        def back(slopes: np.ndarray) -> np.ndarray:
            slopes = X.mT @ loss_back((slopes / rows)[task].reshape(losses.shape))
            slopes = np.hstack(fit_back(slopes.sum(0, keepdims=True) if self.apart else slopes))
            slopes = np.tensordot(self.sums, np.tensordot(turns.T, slopes, 1), 3)
            return (slopes - slopes @ scaled * self.sizes) / total

        return np.bincount(task, losses.ravel(), self.tasks) / rows, back

    def _discriminant(self, sums: np.ndarray, squares: np.ndarray) -> Traced:
        """Return each turn's directions (turns, directions, classes), with the offsets last."""
        totals, rest = sums[..., -1:] + TINY, 1 - self.shrinkage
        means = sums / totals
        shrunk = add_diagonal(rest * (squares - means.mT @ sums), self.shrinkage * self.level)
        shrunk[:, -1, -1] = 1
        slants = np.linalg.solve(shrunk, means.mT)
        directions = slants.copy()
        directions[:, -1] += np.log(totals[..., 0]) - (means.mT * slants).sum(1) / 2

        def back(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            in_offsets = slopes[:, -1:]
            solved = np.linalg.solve(shrunk, slopes - in_offsets * means.mT / 2)
            in_squares = -rest * solved @ slants.mT
            in_means = (solved - in_offsets * slants / 2).mT - sums @ in_squares.mT
            in_sums = in_means / totals - means @ in_squares
            in_sums[..., -1] += (in_offsets[:, 0] - (in_means * means).sum(-1)) / totals[..., 0]
            return in_sums, in_squares

        return directions, back

    def _ridge(self, sums: np.ndarray, squares: np.ndarray) -> Traced:
        inverse = np.linalg.inv(add_diagonal(squares, empirical.PROXY_PENALTY * self.level))
        directions = inverse @ sums.mT
        return directions, lambda slopes: (slopes.mT @ inverse, -inverse @ slopes @ directions.mT)


def _squared(scores: np.ndarray, truth: np.ndarray) -> Traced:
    misses = scores - truth
    return (misses**2).sum(-1), lambda slopes: 2 * slopes[..., None] * misses


def _mistakes(scores: np.ndarray, truth: np.ndarray, rivals: np.ndarray) -> Traced:
    """Say how nearly wrong each row is, as `rules.errors.smooth_mistakes` does in JAX."""
    best = np.where(rivals, scores, -np.inf).argmax(-1)[..., None] == np.arange(truth.shape[-1])
    signs = (1.0 * truth - best) * rivals.any(-1, keepdims=True)
    margins = np.einsum("...c,...c->...", signs, scores)
    spread, smoothing = margins.std() + TINY, empirical.PROXY_SMOOTHING
    wrong = rivals.any(-1) * scipy.special.expit(-margins / spread / smoothing)

    def back(slopes: np.ndarray) -> np.ndarray:
        slopes = -slopes * wrong * (1 - wrong) / spread / smoothing
        slopes -= (margins - margins.mean()) * (slopes * margins).mean() / spread**2
        return slopes[..., None] * signs

    return wrong, back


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
