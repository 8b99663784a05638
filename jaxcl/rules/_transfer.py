"""The transfer rule, for a known task that has few rows of its own."""

from typing import Any

from jax.typing import ArrayLike

from jaxcl._core import empirical
from jaxcl._core.arrays import Tensor, cholesky, divide, eigh, matmul, namespace, solve_lower
from jaxcl._core.containers import container
from jaxcl.rules import _discriminant, covariances
from jaxcl.rules.fitted import Rule, from_cells, log_priors
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments


@container
class Transfer:
    """The transfer rule's scorer.

    It works in coordinates in which the covariance within cells is the identity, and B, the
    covariance of tasks' offsets from the class means, is diagonal.
    """

    basis: Tensor  # (features, features): a row's coordinates are `basis @ row`
    between: Tensor  # (features,) the diagonal of B
    class_means: Tensor  # (classes, features)
    class_shares: Tensor  # (classes,) of the weight
    codes: Tensor  # (cells,) `task * classes + class`, rising
    cell_means: Tensor  # (cells, features), not yet in those coordinates
    cell_weights: Tensor  # (cells,)
    cell_counts: Tensor  # (cells,)

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """Score rows (rows, classes). An unknown task is treated as a new one with no rows yet."""
        xp, classes = namespace(task, self.codes), len(self.class_shares)
        # With a task for each row, all that follows has a leading axis of rows.
        wanted = xp.asarray(-1 if task is None else task)[..., None] * classes + xp.arange(classes)
        cell = xp.minimum(xp.searchsorted(self.codes, wanted), len(self.codes) - 1)
        found = self.codes[cell] == wanted
        counts, weights = found * self.cell_counts[cell], found * self.cell_weights[cell]
        if cell.size < len(self.codes):  # Change the coordinates of whichever means are fewer.
            own_means = matmul(self.cell_means[cell], self.basis.T)
        else:
            own_means = matmul(self.cell_means, self.basis.T)[cell]
        means, uncertainty = self._posterior(own_means - self.class_means, counts[..., None])

        rows = divide(weights, weights.sum(-1, keepdims=True)) * counts.sum(-1, keepdims=True)
        learned = (self.class_shares > 0).astype(X.dtype).sum()
        priors = log_priors(rows + empirical.SMALL_TASK * learned * self.class_shares)
        precisions, Z = 1 / (1 + uncertainty), matmul(X, self.basis.T)
        Z = Z[:, None] if wanted.ndim == 2 else Z
        varying = matmul(Z, (precisions * means).mT) - matmul(Z**2, precisions.mT) / 2
        constant = priors - (precisions * means**2 + xp.log1p(uncertainty)).sum(-1) / 2
        return varying.reshape(X.shape[0], classes) + constant

    def _posterior(self, offsets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of a task's class means, given its cells' offsets."""
        share = empirical.COMMON_SHARE
        common, own = share * self.between, (1 - share) * self.between
        evidence = counts / (1 + counts * own)
        common_variance = common / (1 + common * evidence.sum(-2, keepdims=True))
        shift, trust = common_variance * (evidence * offsets).sum(-2, keepdims=True), own * evidence
        means = self.class_means + shift + trust * (offsets - shift)
        return means, (1 - trust) * own + (1 - trust) ** 2 * common_variance


def transfer(
    cells: Cells,
    shrinkage: ArrayLike = 0.1,
    *,
    task_weights: ArrayLike | None = None,
    target: str = "identity",
) -> Rule:
    """Fit class means that move toward a known task's own, as far as its rows warrant.

    A task's offsets from the class means are random effects, with a covariance B estimated over all
    tasks. With P the shrunk covariance within cells and n a cell's rows, the class mean moves
    toward the cell's by

        B (B + P / n)^-1,

    and the uncertainty that remains widens the Gaussian. Pass the task to `logits`.

    Args:
        cells: The statistics, in any covariance form.
        shrinkage: How far P moves toward a diagonal, in [0, 1]. The default is 0.1.
        task_weights: A weight for each task (tasks,), by default 1. They weight what tasks share.
            Unless it is zero, a task's weight does not change what its own rows say about it.
        target: The diagonal that P moves toward: a multiple of the `"identity"` (the default), or
            of each column's `"variance"`.

    Returns:
        A `Rule`, to pass to `logits`.

    Example:
        >>> from jaxcl import rules, stats
        >>> X = [[0.0], [0.2], [2.0], [2.2], [2.0], [2.2], [4.0], [4.2]]  # Task 1 is shifted by 2.
        >>> y, task = [0, 0, 1, 1] * 2, [0] * 4 + [1] * 4
        >>> cells = stats.update(stats.init(tasks=2, classes=2, features=1), X, y, task)
        >>> rules.logits(rules.transfer(cells), [[2.1], [2.1]], task=[0, 1]).argmax(1).tolist()
        [1, 0]
    """
    return from_cells(fit, cells, task_weights, {"shrinkage": shrinkage}, target=target)


def fit(moments: Moments, shrinkage: Tensor, target: str) -> Transfer:
    """Diagonalise both covariances at once, so that adapting to a task needs no solve."""
    xp, classes, cells = namespace(moments.means), moments.by_class, moments.by_cell
    observed, noise, divisor = covariances.between_tasks(moments)
    between = (observed - noise) * (covariances.tasks_differ(moments) * divide(1, divisor))
    whitener = cholesky(covariances.shrunk(moments, "cell", shrinkage, target))
    variances, vectors = eigh(covariances.whitened(whitener, between))
    variances, isotropic = xp.maximum(variances, 0), empirical.ISOTROPIC_SHARE
    basis = solve_lower(whitener, vectors.T, transposed=True)
    return Transfer(
        basis=basis,
        between=(1 - isotropic) * variances + isotropic * variances.mean(),
        class_means=matmul(classes.means, basis.T),
        class_shares=divide(classes.weights, classes.weights.sum()),
        codes=moments.codes,
        cell_means=cells.means,
        cell_weights=cells.weights,
        cell_counts=cells.counts,
    )


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """List the discriminant's well-shrunk candidates. The others magnify a small cell's noise."""
    every = _discriminant.candidates(moments, shrinkage)
    return [each for each in every if shrinkage is not None or each["shrinkage"] >= 0.1]


def describe(shrinkage: float, target: str) -> str:
    """Put the settings into words."""
    return f"transfer, shrinkage {shrinkage:g} toward {covariances.TARGETS[target]}"
