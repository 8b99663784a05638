"""How often quantiles hold their outcomes, and how often they should."""

from jaxcl._core.arrays import Tensor


def covered(quantiles: Tensor, y: Tensor) -> Tensor:
    """Return whether each outcome lies within its quantiles or, if there is one, at or below it."""
    return (y <= quantiles.max(1)) & ((y >= quantiles.min(1)) | (quantiles.shape[1] == 1))


def nominal_coverage(levels: tuple[float, ...]) -> float:
    """Return the share of outcomes that should be `covered` by quantiles of these levels."""
    return round(max(levels) - min(levels) or levels[0], 12)
