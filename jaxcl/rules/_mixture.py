"""The mixture: a Gaussian for each *component*, whose densities are summed by class.

A component is a whole class, or one cell: the rows of one class in one task.
"""

from numbers import Real
from typing import Any

from jax.typing import ArrayLike

from jaxcl._core import arrays
from jaxcl._core.arrays import Tensor, cholesky, matmul, namespace, solve_lower
from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl.rules.covariances import TARGETS, mean_noise, shrunk
from jaxcl.rules.fitted import ABSENT, Rule, from_cells, log_priors
from jaxcl.stats import Cells
from jaxcl.stats.moments import Moments

SHRINKAGES = (1.0, 0.9, 0.5, 0.1, 0.01)
BLENDS = (0.0, 0.05, 0.1, 0.2, 0.5, 0.75, 0.9, 0.99)


@container
class Mixture:
    """The mixture's scorer.

    A component's log density at x is `offset + slope * linear . x + sum(gain * along^2)`, where
    `along = directions @ x - centres`. The search scores several blends at once: the axis marked
    `...` then has one entry for each, and they share the other fields.
    """

    offsets: Tensor  # (components, ...)
    slope: Tensor  # (...)
    gains: Tensor  # (components, ..., rank)
    linear: Tensor  # (components, features)
    directions: Tensor  # (components, rank, features)
    centres: Tensor  # (components, rank)
    labels: Tensor | None  # (components,) each cell's class; None if components are classes
    tasks: Tensor | None  # (components,) each cell's task; None if components are classes

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """Score rows (..., rows, classes). A known task uses its own cell of each class it has."""
        (count, rank, features), classes = self.directions.shape, allowed.shape[-1]
        rows = X.shape[0]  # Under export this is a symbol, which `len` refuses.
        along = matmul(self.directions.reshape(-1, features), X.T).reshape(count, rank, rows)
        along -= self.centres[..., None]
        along *= along
        logs = matmul(self.gains.reshape(count, -1, rank), along)  # (components, blends, rows)
        logs += self.slope.reshape(-1, 1) * matmul(self.linear, X.T)[:, None]
        logs += self.offsets.reshape(count, -1, 1)
        xp = namespace(X)
        if self.labels is not None:
            if task is not None:
                logs = xp.where(self.serves(task, classes)[:, None], logs, ABSENT)
            logs = arrays.segment_logsumexp(logs, self.labels, classes)
        return xp.moveaxis(logs, 0, -1).reshape(*self.slope.shape, rows, classes)

    def serves(self, task: Tensor, classes: int) -> Tensor:
        """Mark the cells (components, rows or 1) of a task, and of the classes that it lacks."""
        assert self.labels is not None
        assert self.tasks is not None
        learned = self.offsets.reshape(len(self.labels), -1)[:, :1] > ABSENT / 2
        own = learned & (self.tasks[:, None] == namespace(task).atleast_1d(task))
        taught = arrays.segment_sum(own.astype(self.offsets.dtype), self.labels, classes)
        return own | (taught[self.labels] == 0)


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
    """Fit Gaussians whose covariances lie between the pooled one and their own.

    With P the discriminant's shrunk covariance, a component whose own covariance is C gets

        (1 - blend) * P + blend * C.

    A class's logit is the log of its components' densities, summed with their weights. Blend 0 is
    the discriminant, and blend 1 is scikit-learn's `QuadraticDiscriminantAnalysis()`. See Friedman,
    "Regularized Discriminant Analysis", 1989.

    Args:
        cells: The statistics, made with `covariance="cell"`.
        task_weights: A weight for each task (tasks,), which multiplies the weights of its rows. By
            default all are 1. A cell's own mean and covariance do not depend on them.
        shrinkage: How far P moves toward a diagonal, in [0, 1]. The default is 0.1.
        blend: The share of a component's own covariance, in [0, 1]. With a `rank` it must be below
            1. The default is 0.5.
        components: Fit a Gaussian to each `"class"` over all tasks (the default), or to each
            `"cell"`.
        rank: Keep only this many leading directions of each C; by default all are kept. That is
            quicker to score and, with many features, more accurate. As in probabilistic PCA, each
            direction then counts only for its variance above the last direction's.
        target: The diagonal that P moves toward: a multiple of the `"identity"` (the default), or
            of each column's `"variance"`.

    Returns:
        A `Rule`, to pass to `logits`.

    Example:
        >>> from jaxcl import rules, stats
        >>> X, y = [[-0.1], [0.1], [-3.0], [3.0]], [0, 0, 1, 1]  # one mean, two spreads
        >>> cells = stats.update(stats.init(tasks=1, classes=2, features=1), X, y, task=0)
        >>> rules.logits(rules.mixture(cells), [[0.0], [5.0]]).argmax(1).tolist()
        [0, 1]
    """
    check_choice("components", components, ("class", "cell"))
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
    moments: Moments, shrinkage: Tensor, blend: Tensor, components: str, rank: Any, target: str
) -> Mixture:
    """Fit each component's Gaussian. With a `rank`, `blend` may hold several blends at once."""
    pooled, pooling = shrunk(moments, "class", shrinkage, target), moments.pooling(components)
    blend = namespace(pooled).asarray(blend, pooled.dtype)
    if rank is None:
        terms = _whole(pooled, moments.covariances(components), pooling.means, blend)
    else:
        terms = _low_rank(pooled, moments.factors(components, rank), pooling.means, blend)
    by_component = (-1, *[1] * blend.ndim)
    terms["offsets"] += log_priors(pooling.weights).reshape(by_component)
    if moments.evened:
        # A component's own covariance is no help in the directions that its rows do not span.
        unspanned = 1 - (pooling.counts / moments.features).clip(0, 1).reshape(by_component)
        noise = mean_noise(moments, pooling, cholesky(pooled)).reshape(by_component)
        terms["offsets"] += noise / (1 - blend * unspanned)
    tasks, labels = divmod(moments.codes, moments.classes) if components == "cell" else (None, None)
    centres = matmul(terms["directions"], pooling.means[..., None])[..., 0]
    return Mixture(**terms, centres=centres, labels=labels, tasks=tasks)


def _whole(pooled: Tensor, own: Tensor, means: Tensor, blend: Tensor) -> dict[str, Tensor]:
    """Whiten each component by the Cholesky factor of its blended covariance."""
    xp, factors = namespace(pooled), cholesky((1 - blend) * pooled + blend * own)
    return {
        "offsets": -xp.log(arrays.diagonal(factors)).sum(1),
        "slope": xp.zeros_like(blend),
        "gains": xp.full(means.shape, -0.5, means.dtype),
        "linear": xp.zeros_like(means),
        "directions": arrays.invert_lower(factors),
    }


def _low_rank(pooled: Tensor, factors: Tensor, means: Tensor, blend: Tensor) -> dict[str, Tensor]:
    """Whiten by the pooled covariance, and invert each low-rank update by Woodbury's identity.

    A whitened row's squared length is the same for all components, so it is left out.
    """
    xp, (count, rank, features) = namespace(pooled), factors.shape
    whitener = cholesky(pooled)
    factors, means = solve_lower(whitener, factors), solve_lower(whitener, means)
    variances, vectors = arrays.eigh(matmul(factors, factors.mT))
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
    """List shrinkages and blends. The search adds the target, the components and the rank."""
    shrinkages = SHRINKAGES if shrinkage is None else (shrinkage,)
    return [{"shrinkage": each, "blend": blend} for each in shrinkages for blend in BLENDS]


def describe(shrinkage: float, blend: float, components: str, target: str, **_: Any) -> str:
    """Put the settings into words."""
    kind = f"mixture, a Gaussian for each {components}"
    return f"{kind}, blend {blend:g}, shrinkage {shrinkage:g} toward {TARGETS[target]}"
