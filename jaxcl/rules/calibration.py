"""How good some held-out scores are, and the temperature that makes them probabilities."""

import jax
import jax.numpy as jnp
from jax import Array, lax

RIVALS = 8  # The other classes add next to nothing to a row's probabilities.
LOG_TEMPERATURES = (-6.0, 16.0)
BISECTIONS = 12
WIDEST_LEAD = 1e9


@jax.jit
def judge(scores: Array, label: Array, rows: Array) -> tuple[Array, Array]:
    """The temperature that minimises the log loss, and the Brier score at it.

    Args:
        scores: (outcomes, classes), with -inf for a class that is ruled out.
        label: (outcomes,) the true classes.
        rows: How many real rows they stand for. Each label is doubted by one part in that many,
            so that a few rows, all right, do not teach certainty.
    """
    own = jnp.arange(scores.shape[1]) == label[:, None]
    leads = scores - jnp.where(own, scores, -jnp.inf).max(1, keepdims=True)
    leads = jnp.where(
        own | jnp.isneginf(scores), -WIDEST_LEAD, jnp.clip(leads, -WIDEST_LEAD, WIDEST_LEAD)
    )
    leads = lax.top_k(leads, min(RIVALS, scores.shape[1] - 1))[0].T
    contested = jnp.abs(leads[0]) < WIDEST_LEAD
    logits = jnp.pad(leads, ((1, 0), (0, 0)))

    def probabilities(log_temperature: Array) -> Array:
        return jax.nn.softmax(logits * jnp.exp(-log_temperature), axis=0)

    def bisect(_: int, bounds: tuple[Array, ...]) -> tuple[Array, ...]:
        middle = (bounds[0] + bounds[1]) / 2
        slopes = (probabilities(middle) * logits).sum(0) - leads[0] / (rows + 2)
        too_sure = jnp.where(contested, slopes, 0).sum() > 0
        return jnp.where(too_sure, middle, bounds[0]), jnp.where(too_sure, bounds[1], middle)

    _, found = lax.fori_loop(0, BISECTIONS, bisect, tuple(jnp.array(LOG_TEMPERATURES, leads.dtype)))
    squares = (probabilities(found).at[0].add(-1) ** 2).sum(0)
    brier = jnp.where(contested, squares, 0).sum() / jnp.maximum(contested.sum(), 1)
    return jnp.where(contested.any(), jnp.exp(found), 1), brier
