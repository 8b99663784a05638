"""The streams that speed is measured on."""

import jax
import numpy as np

from jaxcl.evaluation import simulations

MARGIN = 0.3


def streams(users, steps, experts=20, seed=0):
    """Independent experts' agreements. Many must be weaker, or the loss would be 0."""
    accuracies = np.random.default_rng(seed).uniform(
        *((0.45, 0.62) if experts > 100 else (0.5, 0.8)), (users, experts)
    )
    keys = jax.random.split(jax.random.key(seed), users)
    return jax.lax.map(
        lambda user: simulations.agreements(*user, steps),
        (keys, accuracies),
        batch_size=min(users, 64),
    )
