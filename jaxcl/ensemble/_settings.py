"""The default committee, and its numbers."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcl._core.containers import container
from jaxcl.ensemble._committee import Averaged, Committee, Unsigned
from jaxcl.ensemble._learner import SHARPNESS, Learner, Numbers
from jaxcl.ensemble._smooth import Logistic, Regression
from jaxcl.ensemble._tableau import Tableau


@container
class Settings:
    """The numbers of the default committee. All are traced, so they can be swept and learned.

    The committee's members are `Averaged` `Tableau`s and `Logistic` learners. With `signed=True`
    it also has `Regression` members.

    Args:
        margins: The margin of each `Tableau`; (0.5, 0.3) by default.
        prior_shares: The share of each `Tableau`'s weight, in [0, 1), that stays on the prior;
            (0.5, 0) by default.
        least_averaging_rate: The `least_rate` at which the tableaus are averaged; 0.01 by default.
        rates: The step size of each `Logistic` member; (0.04, 0.01) by default.
        slope: The slope of the loss that those members descend; 4 by default.
        signed_rates: The step size of each `Regression` member. The default ones range from too
            slow to too fast, so that one of them is nearly the best for any user.
        signed_prior_shares: The share of the prior at which each `Regression` member starts. By
            default one slow member starts at the prior, and the others at zero.
        trust: How fast the committee moves to the members with less log loss; 0.3 by default.
        memory: The share of the past that is left after each row. The default, 0.998, remembers
            about 500 rows.
        sharpness: The factor that turns a score into a log-odds; 8 by default.

    Example:
        >>> committee = Settings(trust=1.0).committee()
        >>> [type(member).__name__ for member in committee.members]
        ['Averaged', 'Logistic']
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

    def committee(self, signed: bool = False, **options: Any) -> Committee:
        """Build the committee that has these numbers.

        Args:
            signed: Whether it is for a signed ensemble.
            **options: The `window`, `max_pivots` and `method` of its `Tableau`.
        """
        for first, second in [("margins", "prior_shares"), ("signed_rates", "signed_prior_shares")]:
            if _count(getattr(self, first)) != _count(getattr(self, second)):
                raise ValueError(f"the settings must have as many {second} as {first}")
        tableaus = Tableau(self.margins, self.prior_shares, **options)
        logistic = Logistic(self.rates, self.slope, self.memory)
        members: tuple[Learner, ...] = (Averaged(tableaus, self.least_averaging_rate), logistic)
        if signed:
            shared = self.memory, self.sharpness
            free = Regression(self.signed_rates, self.signed_prior_shares, *shared)
            members = (*map(Unsigned, members), free)
        return Committee(members, self.trust, self.memory, self.sharpness)


def _count(numbers: Numbers) -> int:
    return len(numbers) if isinstance(numbers, tuple | list) else jnp.size(numbers)
