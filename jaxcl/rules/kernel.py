"""The kernel rule: ridge regression onto one-hot classes, on random Fourier features."""

from dataclasses import replace

from jaxcl._core.arrays import Tensor, matmul
from jaxcl._core.containers import container
from jaxcl.features import FourierMap
from jaxcl.rules import _ridge
from jaxcl.rules._shared import Linear
from jaxcl.stats.moments import Moments


@container
class Kernel:
    """Linear scores of a row's features."""

    features: FourierMap
    linear: Linear

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """(rows, classes), whatever the task."""
        return self.linear.scores(self.features(X), task, allowed)


def fit(
    features: FourierMap, moments: Moments, centre: Tensor, gain: Tensor, penalty: Tensor
) -> Kernel:
    """From the moments of `(features(row) - centre) * gain`, with a penalty for each feature."""
    linear = _ridge.fit(moments, penalty, "identity")
    directions = linear.directions * gain
    offsets = linear.offsets - matmul(directions, centre.astype(directions.dtype))
    return Kernel(features, replace(linear, directions=directions, offsets=offsets))
