"""The kernel rule: ridge regression onto one-hot classes, on random Fourier features."""

from jaxcl._core.arrays import Tensor, matmul
from jaxcl._core.containers import container
from jaxcl.features import FourierMap
from jaxcl.rules import _ridge
from jaxcl.rules.fitted import Linear
from jaxcl.stats.moments import Moments


@container
class Kernel:
    """The kernel rule's scorer: linear scores of a row's Fourier features."""

    features: FourierMap
    linear: Linear

    @property
    def directions(self) -> Tensor:
        """The frequencies that each row is projected onto."""
        return self.features.frequencies.T

    def scores(self, X: Tensor, task: Tensor | None, allowed: Tensor) -> Tensor:
        """Score rows (rows, classes). The task makes no difference."""
        return self.linear.scores(self.features(X), task, allowed)


def fit(
    moments: Moments, features: FourierMap, centre: Tensor, gain: Tensor, penalty: Tensor
) -> Kernel:
    """Fit ridge to the moments of `(features(row) - centre) * gain`, with a penalty for each."""
    linear = _ridge.fit(moments, penalty, "identity")
    directions = linear.directions * gain
    offsets = linear.offsets - matmul(directions, centre.astype(directions.dtype))
    return Kernel(features, Linear(directions, offsets))


def describe(penalties: tuple[float, ...]) -> str:
    """Put the settings into words."""
    listed = ", ".join(f"{each:g}" for each in penalties)
    return f"kernel, penalties {listed} for the columns and each block of features"
