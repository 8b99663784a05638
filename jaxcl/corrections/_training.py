"""Learn the settings by gradient, through simulated people.

In an *episode*, one offline person teaches some of their early rows in one of the ways that people
do, and is judged on some late rows. The regression is solved in one go, which is far quicker to
differentiate than a step for each row.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxcl._core import empirical
from jaxcl._core.checks import check_count
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import varying_like
from jaxcl.corrections import _kernel as kernel
from jaxcl.corrections._functions import checked_people, checked_settings
from jaxcl.corrections._settings import Settings

EARLY, LATE = 64, 32  # the most rows of each kind in an episode
QUANTILE_ROWS = 512  # These are enough to tell a column's usual range.
# The ways of teaching: the chance that a right answer is labelled, that a mistake is corrected,
# that a label is wrong, and that any other row is let pass and not left out.
HABITS = ((1, 1, 0, 0),) * 4 + ((0, 1, 0, 0), (0, 0.15, 0, 0), (0, 0.3, 0, 1), (0, 1, 0.1, 1)) * 2
# Each setting that is learned, and its range. Noise stays low, so that a correction takes effect.
RANGES = {
    "relevance": (0.01, 20),
    "shipped_relevance": (0.05, 5),
    "noise": (0.03, 0.2),
    "pass_noise": (0.3, 10),
    "pass_bias": (0.25, 3),
    "takeover": (0.01, 1),
    "caution": (0.1, 10),
    "sharpness": (0.1, 5),
    "softness": (0.02, 1),
}


@any_mesh
def learn_settings(
    X: ArrayLike,
    shipped: ArrayLike,
    y: ArrayLike,
    settings: Settings | None = None,
    valid: ArrayLike | None = None,
    *,
    steps: int = 100,
    optimizer: Any = None,
    seed: ArrayLike = 0,
) -> Settings:
    """Learn the settings under which people like these gain most from their early rows.

    The fewer the people, the nearer the result stays to the settings that it starts from.

    Args:
        X: The features (users, rows, features) of some offline people, each in time order.
        shipped: The probabilities (users, rows, classes) of a model that was not trained on that
            person. Otherwise its errors look too small.
        y: The true classes (users, rows). A row with -1 is used only for the scales.
        settings: The settings to start from. If they have no `scales`, those of `X` are taken.
        valid: (users, rows), false for padding. By default all is valid.
        steps: The number of the optimiser's steps. With 0, only the scales are set.
        optimizer: An optax optimiser. The default is Adam, with a rate that falls from 0.1 to 0.
        seed: It chooses the episodes.

    Returns:
        The settings, as arrays. `budget`, `new_classes` and `memory` are not learned.

    Example:
        >>> X, shipped = jnp.array([[[1.0, 100.0], [3.0, 500.0]]]), jnp.full((1, 2, 2), 0.5)
        >>> learn_settings(X, shipped, [[0, 1]], steps=0).scales.tolist()
        [1.0, 200.0]
    """
    check_count("steps", steps, least=0)
    X, shipped, y, valid = checked_people(X, shipped, y, valid)
    settings = checked_settings(settings, X.shape[2], X.dtype)
    return _learned(settings, (X, shipped.astype(X.dtype), y, valid), seed, steps, optimizer)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _learned(start: Settings, people: Any, seed: Array, steps: int, optimizer: Any) -> Settings:
    import optax

    from jaxcl._core.descent import descend

    X, shipped, sound = jax.vmap(jax.vmap(kernel.cleaned))(*people[:2])
    y, valid, width = people[2], people[3] & sound, shipped.shape[2] + start.new_classes
    if start.scales is None:
        rows = X.reshape(-1, X.shape[2])
        start = kernel.scaled_to(start, _without_outliers(rows, valid.ravel()), valid.ravel())
    if steps == 0:
        return start
    y = jnp.where(valid & (y < width), y, -1)
    people = X, shipped, y, jax.vmap(_in_first_half, (0, None))(y, width)
    sizes = (y >= 0).sum(1)
    # `width` moves every column's relevance at once, which the penalty on each would resist.
    zeros = {name: 0 * getattr(start, name) for name in RANGES} | {"width": 0 * start.noise}
    origin, unravel = ravel_pytree(zeros)

    def settings_at(point: Array) -> Settings:
        moves, moved = unravel(point), {}
        moves["relevance"] += moves["width"]
        for name, (low, high) in RANGES.items():
            old = getattr(start, name)
            bounds = jnp.minimum(old, low), jnp.maximum(old, high)
            moved[name] = (old * jnp.exp(moves[name])).clip(*bounds)
        return replace(start, **moved)

    def cost(point: Array, number: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), number), len(HABITS) + 1)
        chosen = jax.random.choice(keys[0], len(y), [len(HABITS)], p=sizes.clip(max=EARLY + LATE))
        episode = functools.partial(_episode, settings_at(point), people)
        losses = jax.vmap(episode)(chosen, jnp.array(HABITS, X.dtype), keys[1:])
        pull = empirical.SETTINGS_PULL / (sizes / (EARLY + LATE)).clip(max=1).sum().clip(1)
        return losses.mean() + pull * (point**2).sum(), number + 1

    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.1, steps))
    points = descend(cost, varying_like(origin, X), optimizer, steps + 1, jnp.int32(0))[0]
    return settings_at(points[-1])


def _without_outliers(X: Array, used: Array) -> Array:
    """Pull in the values that lie far outside their column, so that they do not set its scale."""
    ranks = (jnp.arange(QUANTILE_ROWS) + 0.5) * used.sum() / QUANTILE_ROWS
    low, high = jnp.quantile(X[used.cumsum().searchsorted(ranks)], jnp.array([0.1, 0.9]), 0)
    margin = jnp.where(high > low, 3 * (high - low), jnp.inf)
    return X.clip((low - margin)[None], (high + margin)[None])


def _in_first_half(y: Array, width: int) -> Array:
    """Mark the first half of each class among a person's rows."""
    members = y[:, None] == jnp.arange(width)[None]
    return (members & (2 * members.cumsum(0) <= members.sum(0, keepdims=True) + 1)).any(1)


def _episode(settings: Settings, people: Any, person: Array, habit: Array, key: Array) -> Array:
    """Return the loss on a person's late rows, after their early ones."""
    X, shipped, y, is_early = people
    y, answers, classes = y[person], shipped[person].argmax(1), shipped.shape[2]
    order, notice, slip, other = jax.random.uniform(key, (4, len(y)), X.dtype)
    is_early = is_early[person] ^ (other[0] < 0.5)  # Half of the episodes run backwards in time.
    confirms, corrects, slips, lets_pass = habit
    labelled = notice < jnp.where(answers == y, confirms, corrects)
    wrong = (y + 1 + (other * (classes - 1)).astype(y.dtype)) % classes
    labels = jnp.where(labelled, jnp.where(slip < slips, wrong, y), answers)

    def some(wanted: Array, most: int) -> tuple[Array, Array]:
        rows = lax.top_k(order + (wanted & (y >= 0)), min(most, len(y)))[1]
        return rows, (wanted & (y >= 0))[rows]

    early, used = some(is_early & (labelled | (lets_pass > 0)), EARLY)
    late, judged = some(~is_early, LATE)
    labels, ages = jnp.where(used, labels[early], -1), 0 * order[early]
    rows = kernel.Rows(X[person, early], shipped[person, early], labels, ~labelled[early], ages)
    asked = kernel.points(settings, X[person, late], shipped[person, late])
    alike = kernel.similarities(kernel.points(settings, rows.X, rows.shipped), asked)
    alike *= used[:, None]
    factor = jax.scipy.linalg.cho_factor(kernel.covariance(settings, rows))
    weights = jax.scipy.linalg.cho_solve(factor, alike)
    columns = jnp.arange(classes + settings.new_classes)
    known = (columns < classes) | jnp.isin(columns, labels)
    answer = functools.partial(kernel.probabilities, settings, rows, known)
    found = jax.vmap(answer)(shipped[person, late], weights.T, alike.max(0))
    truth = y[late, None] == columns[None]
    errors = ((found - truth) ** 2).sum(1)
    harm = (errors - ((shipped[person, late] - truth[:, :classes]) ** 2).sum(1)).clip(0)
    surprise = -jnp.log((found * truth).sum(1) + 1e-4)
    losses = errors + empirical.COST_OF_HARM * harm + empirical.COST_OF_SURPRISE * surprise
    return (losses * judged).sum() / judged.sum().clip(1)
