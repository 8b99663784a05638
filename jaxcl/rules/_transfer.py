"""The transfer rule, for a known task with few rows."""

from typing import Any

from jax.typing import ArrayLike

from jaxcl._core.arrays import (
    Tensor,
    cholesky,
    diagonal,
    divide,
    eigh,
    matmul,
    namespace,
    solve_lower,
)
from jaxcl._core.checks import check_choice
from jaxcl._core.containers import container
from jaxcl.rules import _discriminant
from jaxcl.rules._shared import TARGETS, log_priors, shrunk
from jaxcl.rules.fitted import Rule, from_cells
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments

# A few tasks span a few directions, and a new task's offsets have others too.
ISOTROPIC_SHARE = 0.9
COMMON_SHARE = 0.5  # of B: the part of a task's offset that all its classes have in common
SMALL_TASK = 20  # rows for each class, at which a task's own class frequencies count for half
TASKS_DIFFER = 1.5  # times the scatter between tasks that sampling alone would give


@container
class Transfer:
    """Means in coordinates in which the covariance within cells is the identity, and B diagonal."""

    basis: Tensor  # (features, features): a row's coordinates are `basis @ row`
    between: Tensor  # (features,) the diagonal of B
    class_means: Tensor  # (classes, features)
    class_shares: Tensor  # (classes,) of the weight
    codes: Tensor  # (cells,) `task * classes + class`, rising
    cell_means: Tensor  # (cells, features), not yet in those coordinates
    cell_weights: Tensor  # (cells,)
    cell_counts: Tensor  # (cells,)

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """(rows, classes). An unknown task is a new one, with no rows yet."""
        xp, classes = namespace(X), len(self.class_shares)
        # With a task for each row, all that follows has a leading axis of rows.
        wanted = xp.asarray(-1 if task is None else task)[..., None] * classes + xp.arange(classes)
        cell = xp.minimum(xp.searchsorted(self.codes, wanted), len(self.codes) - 1)
        found = self.codes[cell] == wanted
        counts, weights = found * self.cell_counts[cell], found * self.cell_weights[cell]
        if cell.size < len(self.codes):  # The product is taken of whichever are fewer.
            own_means = matmul(self.cell_means[cell], self.basis.T)
        else:
            own_means = matmul(self.cell_means, self.basis.T)[cell]
        means, uncertainty = self._posterior(own_means - self.class_means, counts[..., None])

        rows = divide(weights, weights.sum(-1, keepdims=True)) * counts.sum(-1, keepdims=True)
        learned = (self.class_shares > 0).astype(X.dtype).sum()
        priors = log_priors(rows + SMALL_TASK * learned * self.class_shares)
        precisions, Z = 1 / (1 + uncertainty), matmul(X, self.basis.T)
        Z = Z[:, None] if wanted.ndim == 2 else Z
        varying = matmul(Z, (precisions * means).mT) - matmul(Z**2, precisions.mT) / 2
        constant = priors - (precisions * means**2 + xp.log1p(uncertainty)).sum(-1) / 2
        return varying.reshape(len(X), classes) + constant

    def _posterior(self, offsets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of a task's class means, given its cells' offsets and rows."""
        common, own = COMMON_SHARE * self.between, (1 - COMMON_SHARE) * self.between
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
    """Class means moved toward a known task's own, as far as its rows warrant.

    A task's offsets from the class means are random effects, with a covariance B estimated over all
    tasks. With P the shrunk covariance within cells and n a cell's rows, the class mean moves
    toward the cell's by

        B (B + P / n)^-1,

    and what stays uncertain about it widens the Gaussian. Pass the task to `logits`.

    Args:
        cells: The statistics, in any covariance form.
        shrinkage: As in `discriminant`.
        task_weights: As in `discriminant`. They weight what tasks share; unless it is zero, a
            task's weight does not change how much its own rows say about it.
        target: As in `discriminant`.
    """
    check_choice("target", target, TARGETS)
    return from_cells(fit, cells, task_weights, {"shrinkage": shrinkage}, target=target)


def _between_tasks(moments: Moments) -> tuple[Tensor, Tensor, Tensor]:
    """The scatter of cells' means about their classes', its part that is noise, and a divisor."""
    cells, classes = moments.by_cell.typical.sum(), moments.by_class.typical.sum()
    weight, within = moments.weights.sum(), moments.scatter("cell")
    noise = within * divide(cells - classes, weight - cells)
    return moments.scatter("class") - within, noise, weight * divide(cells - classes, cells)


def tasks_differ(moments: Moments) -> Tensor:
    """Whether the tasks' means differ by more than sampling would make them."""
    observed, noise, _ = _between_tasks(moments)
    units = divide(1, moments.variances)
    shared = (moments.by_cell.weights > 0).sum() > (moments.by_class.weights > 0).sum()
    return shared & ((units * (diagonal(observed) - TASKS_DIFFER * diagonal(noise))).sum() > 0)


def fit(moments: Moments, shrinkage: Tensor, target: str) -> Transfer:
    """Diagonalise both covariances at once, so that any number of rows is a rescaling."""
    xp, classes, cells = namespace(moments.means), moments.by_class, moments.by_cell
    observed, noise, divisor = _between_tasks(moments)
    between = (observed - noise) * (tasks_differ(moments) * divide(1, divisor))
    whitener = cholesky(shrunk(moments, "cell", shrinkage, target))
    variances, vectors = eigh(solve_lower(whitener, solve_lower(whitener, between).T))
    variances = xp.maximum(variances, 0)
    basis = solve_lower(whitener, vectors.T, transposed=True)
    return Transfer(
        basis=basis,
        between=(1 - ISOTROPIC_SHARE) * variances + ISOTROPIC_SHARE * variances.mean(),
        class_means=matmul(classes.means, basis.T),
        class_shares=divide(classes.weights, classes.weights.sum()),
        codes=moments.codes,
        cell_means=cells.means,
        cell_weights=cells.weights,
        cell_counts=cells.counts,
    )


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """The discriminant's, but for the least shrunk: a few rows' mean is noisy along those."""
    every = _discriminant.candidates(moments, shrinkage)
    return [each for each in every if shrinkage is not None or each["shrinkage"] >= 0.1]
