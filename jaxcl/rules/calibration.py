"""How good some held-out scores are, and the temperature that makes them probabilities."""

import jax
import jax.numpy as jnp
from jax import Array, lax

RIVALS = 8  # The other classes add next to nothing to a row's probabilities.
LOG_TEMPERATURES = (-6.0, 16.0)
BISECTIONS = 14
WORST_LEAD = 1e9


@jax.jit
def leads(scores: Array, label: Array) -> Array:
    """(..., rows, rivals): by how much each row's strongest rivals outscore its own class."""
    own = jnp.arange(scores.shape[-1]) == label[:, None]
    gaps = scores - jnp.where(own, scores, -jnp.inf).max(-1, keepdims=True)
    gaps = jnp.where(own | jnp.isneginf(scores), -WORST_LEAD, jnp.clip(gaps, -WORST_LEAD, WORST_LEAD))
    return lax.top_k(gaps, min(RIVALS, scores.shape[-1]))[0]


@jax.jit
def judge(leads: Array, weights: Array, rows: Array) -> tuple[Array, Array]:
    """The temperature that minimises the log loss, and the Brier score at it.

    Args:
        leads: (stand-ins, rivals).
        weights: (stand-ins,); zero for padding.
        rows: How many real rows they stand for. Each label is doubted by one part in that many,
            so that a few rows, all right, do not teach certainty.
    """
    weights = weights * (leads[:, 0] < WORST_LEAD) * (leads[:, 0] > -WORST_LEAD)
    logits = jnp.pad(leads, ((0, 0), (1, 0)))
    target = jnp.zeros(logits.shape[1], logits.dtype).at[0].set(1)
    doubt = 1 / (rows + 2)
    aim = doubt * leads[:, 0]

    def probabilities(log_temperature: Array) -> Array:
        return jax.nn.softmax(logits * jnp.exp(-log_temperature))

    def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        expected = (probabilities(middle) * logits).sum(1)
        too_sure = (weights * (expected - aim)).sum() > 0
        return jnp.where(too_sure, middle, bounds[0]), jnp.where(too_sure, bounds[1], middle)

    _, found = lax.fori_loop(0, BISECTIONS, bisect, tuple(jnp.array(LOG_TEMPERATURES, leads.dtype)))
    squares = ((probabilities(found) - target) ** 2).sum(1)
    judged = weights.sum() > 0
    return jnp.where(judged, jnp.exp(found), 1), (weights * squares).sum() / jnp.where(judged, weights.sum(), 1)
