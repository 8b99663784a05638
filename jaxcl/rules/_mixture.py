"""The mixture: a Gaussian for each *component*, a class or a cell, summed by class."""

from numbers import Real
from typing import Any

from jax.typing import ArrayLike

from jaxcl._core.arrays import (
    Tensor,
    cholesky,
    diagonal,
    eigh,
    invert_lower,
    matmul,
    namespace,
    segment_logsumexp,
    segment_sum,
    solve_lower,
)
from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl.rules._shared import TARGETS, log_priors, mean_noise, shrunk
from jaxcl.rules.fitted import ABSENT, Rule, from_cells
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments

COMPONENTS = ("class", "cell")
SHRINKAGES = (1.0, 0.9, 0.5, 0.1, 0.01)
BLENDS = (0.0, 0.05, 0.1, 0.2, 0.5, 0.75, 0.9, 0.99)


@container
class Mixture:
    """A component's log density is `offset + slope * linear . x + sum(gain * along^2)`.

    Here `along = directions @ x - centres`. Leading axes of `offsets`, `slope` and `gains` hold
    several blends, which share all the rest.
    """

    offsets: Tensor  # (components, ...)
    slope: Tensor  # (...)
    gains: Tensor  # (components, ..., rank)
    linear: Tensor  # (components, features)
    directions: Tensor  # (components, rank, features)
    centres: Tensor  # (components, rank)
    labels: Tensor | None  # (components,) each cell's class; None if components are classes
    tasks: Tensor | None  # (components,) likewise each cell's task

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """(..., rows, classes). Told the task, a class that it has keeps to that task's cell."""
        xp, (count, rank, features) = namespace(X), self.directions.shape
        along = matmul(self.directions.reshape(-1, features), X.T).reshape(count, rank, len(X))
        along -= self.centres[..., None]
        along *= along
        logs = matmul(self.gains.reshape(count, -1, rank), along)  # (components, blends, rows)
        logs += self.slope.reshape(-1, 1) * matmul(self.linear, X.T)[:, None]
        logs += self.offsets.reshape(count, -1, 1)
        classes = allowed.shape[-1]
        if self.labels is not None and self.tasks is not None:
            if task is not None:
                learned = self.offsets.reshape(count, -1)[:, :1] > ABSENT / 2
                own = learned & (self.tasks[:, None] == xp.atleast_1d(task))
                taught = segment_sum(own.astype(X.dtype), self.labels, classes)[self.labels] > 0
                logs = xp.where((own | ~taught)[:, None], logs, ABSENT)
            logs = segment_logsumexp(logs, self.labels, classes)
        return xp.moveaxis(logs, 0, -1).reshape(*self.slope.shape, len(X), classes)


def mixture(
    cells: Cells,
    task_weights: ArrayLike | None = None,
    shrinkage: ArrayLike = 0.1,
    blend: ArrayLike = 0.5,
    *,
    components: str = "class",
    rank: int | None = None,
    target: str = "identity",
) -> Rule:
    """Gaussians whose covariances lie between the pooled one and their own.

    With P the discriminant's shrunk covariance, a component whose own covariance is C gets

        (1 - blend) * P + blend * C.

    A class's logit is the log of its components' densities, summed with their weights. Blend 0 is
    the discriminant, and blend 1 is scikit-learn's `QuadraticDiscriminantAnalysis()`. See Friedman,
    "Regularized Discriminant Analysis", 1989.

    Args:
        cells: The statistics, with a covariance for each cell.
        task_weights: As in `discriminant`. They move a cell's Gaussian only through its prior.
        shrinkage: As in `discriminant`.
        blend: In [0, 1], and below 1 with a `rank`.
        components: A Gaussian for each `"class"`, over all tasks, or for each `"cell"`.
        rank: Keep only this many leading directions of each C, which is quicker to score and, with
            many features, more accurate. As in probabilistic PCA, each then counts only for its
            variance above the last one's.
        target: As in `discriminant`.
    """
    check_choice("components", components, COMPONENTS)
    check_choice("target", target, TARGETS)
    if cells.scatter.shape[:2] != cells.counts.shape:
        raise ValueError("a mixture needs cells made with covariance='cell'")
    if rank is not None:
        check_count("rank", rank)
        if isinstance(blend, Real) and blend == 1:
            raise ValueError("blend must be below 1 with a rank")
        rank = min(rank, cells.means.shape[-1])
    numbers = {"shrinkage": shrinkage, "blend": blend}
    choices = {"components": components, "rank": rank, "target": target}
    return from_cells(fit, cells, task_weights, numbers, **choices)


def fit(
    moments: Moments,
    shrinkage: Tensor,
    blend: Tensor,
    components: str,
    rank: int | None,
    target: str,
) -> Mixture:
    """With a `rank`, `blend` may be a vector of blends to score at once."""
    pooled, pooling = shrunk(moments, "class", shrinkage, target), moments.pooling(components)
    blend = namespace(pooled).asarray(blend, pooled.dtype)
    if rank is None:
        terms = _whole(pooled, moments.covariances(components), pooling.means, blend)
    else:
        terms = _low_rank(pooled, moments.factors(components, rank), pooling.means, blend)
    terms["offsets"] += log_priors(pooling.weights).reshape(-1, *[1] * blend.ndim)
    if moments.evened:
        # A component's own covariance is no help in the directions that its rows do not span.
        unspanned = 1 - (pooling.counts / moments.features).clip(0, 1).reshape(
            -1, *[1] * blend.ndim
        )
        noise = mean_noise(moments, pooling, cholesky(pooled)).reshape(unspanned.shape)
        terms["offsets"] += noise / (1 - blend * unspanned)
    tasks, labels = divmod(moments.codes, moments.classes) if components == "cell" else (None, None)
    centres = matmul(terms["directions"], pooling.means[..., None])[..., 0]
    return Mixture(**terms, centres=centres, labels=labels, tasks=tasks)


def _whole(pooled: Tensor, own: Tensor, means: Tensor, blend: Tensor) -> dict[str, Tensor]:
    """Each component whitens by the Cholesky factor of its blended covariance."""
    xp, factors = namespace(pooled), cholesky((1 - blend) * pooled + blend * own)
    return {
        "offsets": -xp.log(diagonal(factors)).sum(1),
        "slope": xp.zeros_like(blend),
        "gains": xp.full(means.shape, -0.5, means.dtype),
        "linear": xp.zeros_like(means),
        "directions": invert_lower(factors),
    }


def _low_rank(pooled: Tensor, factors: Tensor, means: Tensor, blend: Tensor) -> dict[str, Tensor]:
    """Woodbury's identity, after whitening by the pooled covariance.

    A row's own squared length is then the same for all components, and is left out.
    """
    xp, (count, rank, features) = namespace(pooled), factors.shape
    whitener = cholesky(pooled)
    factors, means = solve_lower(whitener, factors), solve_lower(whitener, means)
    variances, vectors = eigh(matmul(factors, factors.mT))
    variances = xp.maximum(variances, 0)
    kept = xp.ones_like(variances)  # the share of each direction's variance that counts
    if rank < features:
        rounding = xp.finfo(variances.dtype).eps * variances[:, -1:] + 1e-12
        kept -= variances[:, :1] / (variances + rounding)

    slope, odds = 1 / (1 - blend.reshape(-1, 1)), (blend / (1 - blend)).reshape(-1, 1)
    widening = odds * (kept * variances)[:, None]  # (components, blends, rank)
    offsets = -(slope.T * (means**2).sum(1, keepdims=True) + xp.log1p(widening).sum(-1)) / 2
    gains = slope * odds * kept[:, None] / (1 + widening) / 2
    return {
        "offsets": offsets.reshape(count, *blend.shape),
        "slope": slope.reshape(blend.shape),
        "gains": gains.reshape(count, *blend.shape, rank),
        "linear": solve_lower(whitener, means, transposed=True),
        "directions": solve_lower(whitener, matmul(vectors.mT, factors), transposed=True),
    }


def candidates(moments: Moments, shrinkage: float | None) -> list[dict[str, Any]]:
    """Shrinkages and blends. The search adds the target, the components and the rank."""
    shrinkages = SHRINKAGES if shrinkage is None else (shrinkage,)
    return [{"shrinkage": each, "blend": blend} for each in shrinkages for blend in BLENDS]
