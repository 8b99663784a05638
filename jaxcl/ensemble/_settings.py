"""The default committee, and its numbers."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcl._core.containers import container
from jaxcl.ensemble._committee import Averaged, Committee, Unsigned
from jaxcl.ensemble._learner import SHARPNESS, Learner
from jaxcl.ensemble._smooth import Logistic, Regression
from jaxcl.ensemble._tableau import Tableau

Numbers = ArrayLike | tuple[float, ...]


def _count(numbers: Numbers) -> int:
    return len(numbers) if isinstance(numbers, tuple | list) else jnp.size(numbers)


@container
class Settings:
    """The default committee's numbers. All are traced, so they can be swept and learned.

    Args:
        margins: One for each `Tableau`.
        prior_shares: One for each `Tableau`, in [0, 1).
        least_averaging_rate: Of the tableaus' `Averaged` weights.
        rates: One for each `Logistic` member.
        slope: Of the loss that those descend.
        signed_rates: With `signed=True`, one for each `Regression` member. By default they are a
            ladder from too slow to too fast, so that one is near the best for any user.
        signed_prior_shares: One for each of those. By default the ladder starts from nothing, and
            one slow member from the prior.
        trust: How fast the `Committee` moves to the members with less log loss.
        memory: What each row leaves of the past: by default about 500 rows' worth.
        sharpness: A score times this is a log-odds.
    """

    margins: Numbers = (0.5, 0.3)
    prior_shares: Numbers = (0.5, 0.0)
    least_averaging_rate: ArrayLike = 0.01
    rates: Numbers = (0.04, 0.01)
    slope: ArrayLike = 4.0
    signed_rates: Numbers = (2.0, 2.0, 8.0, 32.0, 128.0)
    signed_prior_shares: Numbers = (1.0, 0.0, 0.0, 0.0, 0.0)
    trust: ArrayLike = 0.3
    memory: ArrayLike = 0.998
    sharpness: ArrayLike = SHARPNESS

    def committee(
        self,
        signed: bool = False,
        *,
        window: int = 100,
        max_pivots: int | None = None,
        method: str = "primal",
    ) -> Committee:
        """The learner with these numbers. The keywords are its `Tableau`'s."""
        for first, second in [("margins", "prior_shares"), ("signed_rates", "signed_prior_shares")]:
            if _count(getattr(self, first)) != _count(getattr(self, second)):
                raise ValueError(f"the settings must have as many {second} as {first}")
        tableaus = Tableau(self.margins, self.prior_shares, None, window, max_pivots, method)
        members: tuple[Learner, ...] = (
            Averaged(tableaus, self.least_averaging_rate),
            Logistic(self.rates, self.slope, self.memory),
        )
        if signed:
            shared = self.memory, self.sharpness
            free = Regression(self.signed_rates, self.signed_prior_shares, *shared)
            members = (*map(Unsigned, members), free)
        return Committee(members, self.trust, self.memory, self.sharpness)
