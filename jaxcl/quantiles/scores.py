"""Score quantiles: by their loss, and by how often they hold their outcomes."""

from jaxcl._core.arrays import Tensor, namespace


def pinball(quantiles: Tensor, y: Tensor, levels: Tensor) -> Tensor:
    """Return each quantile's pinball loss, which the true quantile makes least on average.

    Twice its mean over evenly spaced levels approximates the CRPS. NumPy arrays give a NumPy array.

    Args:
        quantiles: The predictions (..., levels).
        y: The outcomes (...).
        levels: The levels (levels,).

    Returns:
        The losses (..., levels), in the unit of the outcomes.

    Example:
        >>> pinball([8.0, 10.0, 12.0], 11.0, [0.25, 0.5, 0.75])
        array([0.75, 0.5 , 0.25])
    """
    xp = namespace(quantiles, y, levels)
    miss = xp.asarray(y)[..., None] - xp.asarray(quantiles)
    return miss * (xp.broadcast_to(xp.asarray(levels), miss.shape) - (miss < 0))


def covered(quantiles: Tensor, y: Tensor) -> Tensor:
    """Return whether each outcome lies within its quantiles or, if there is one, at or below it."""
    return (y <= quantiles.max(1)) & ((y >= quantiles.min(1)) | (quantiles.shape[1] == 1))


def nominal_coverage(levels: tuple[float, ...]) -> float:
    """Return the share of outcomes that should be `covered` by quantiles of these levels."""
    return round(max(levels) - min(levels) or levels[0], 12)
