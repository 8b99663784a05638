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


def ballots(agreement, classes):
    """Votes and labels with these agreements. A wrong vote is for any other class."""
    random = np.random.default_rng(0)
    y = random.integers(0, classes, agreement.shape[:2], np.int8)
    offsets = random.integers(1, classes, agreement.shape, np.int8) * (np.asarray(agreement) < 0)
    return (y[..., None] + offsets) % classes, y
