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
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxcl._core import empirical
from jaxcl._core.checks import check_count
from jaxcl._core.meshes import any_mesh
from jaxcl._core.operations import matmul
from jaxcl.corrections import _kernel as kernel
from jaxcl.corrections._functions import checked_people, checked_settings
from jaxcl.corrections._settings import Settings
from jaxcl.corrections._stream import cleaned

EARLY, LATE = 64, 32  # the most rows of each kind in an episode
# The ways of teaching: the chance that a right answer is labelled, that a mistake is corrected,
# that a label is wrong, and that any other row is let pass and not left out.
HABITS = ((1, 1, 0, 0), (1, 1, 0.1, 0), (0, 1, 0, 0), (0, 0.3, 0, 1))
ROUNDS = 3  # episodes of each habit in a step
# Each setting that is learned, and the greatest factor by which it may change. Noise is held close,
# so that a correction takes effect even if the offline people needed none.
REACH = {
    "relevance": 10.0,
    "shipped_relevance": 10.0,
    "noise": 3.0,
    "pass_noise": 10.0,
    "pass_bias": 3.0,
    "caution": 10.0,
    "sharpness": 5.0,
    "softness": 5.0,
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

    Args:
        X: The features (users, rows, features) of some offline people, each in time order.
        shipped: The probabilities (users, rows, classes) of a model that was not trained on that
            person. Otherwise its errors look too small.
        y: The true classes (users, rows). A row with -1 is not used.
        settings: The settings to start from. If they have no `scales`, those of `X` are taken.
        valid: (users, rows), false for padding. By default all is valid.
        steps: The number of the optimiser's steps. With 0, only the scales are set.
        optimizer: An optax optimiser. The default is Adam, with a rate that falls from 0.1 to 0.
        seed: It chooses the episodes.

    Returns:
        The settings, as arrays. `budget`, `new_classes` and `memory` are not learned.
    """
    check_count("steps", steps, least=0)
    X, shipped, y, valid = checked_people(X, shipped, y, valid)
    settings = checked_settings(settings, X.shape[2], X.dtype)
    return _learned(settings, (X, shipped.astype(X.dtype), y, valid), seed, steps, optimizer)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _learned(start: Settings, people: Any, seed: Array, steps: int, optimizer: Any) -> Settings:
    import optax

    from jaxcl._core.descent import descend

    X, shipped, sound = jax.vmap(jax.vmap(cleaned))(*people[:2])
    y, valid = people[2], people[3] & sound
    if start.scales is None:
        start = kernel.scaled_to(start, X.reshape(-1, X.shape[2]), valid.ravel())
    if steps == 0:
        return start
    width = shipped.shape[2] + start.new_classes
    y = jnp.where(valid & (y < width), y, -1)
    progress = jax.vmap(_progress, (0, None))(y, width)
    sizes, habits = (y >= 0).sum(1), jnp.array(HABITS * ROUNDS, X.dtype)
    # `widths` moves every column's relevance at once, which the penalty on each one would resist.
    zeros = {name: 0 * getattr(start, name) for name in REACH} | {"widths": 0 * start.noise}
    origin, unravel = ravel_pytree(zeros)

    def settings_at(point: Array) -> Settings:
        moves = unravel(point)
        moves["relevance"] += moves["widths"]
        factors = {x: far ** jnp.tanh(moves[x] / jnp.log(far)) for x, far in REACH.items()}
        return replace(start, **{x: getattr(start, x) * factors[x] for x in REACH})

    def cost(point: Array, number: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), number), len(habits) + 1)
        chosen = jax.random.categorical(
            keys[0], jnp.log(sizes.clip(1e-9, EARLY)), shape=(len(habits),)
        )
        episode = functools.partial(_episode, settings_at(point), (X, shipped, y, progress))
        losses = jax.vmap(episode)(chosen, habits, keys[1:])
        penalty = empirical.SETTINGS_PULL * (point**2).sum() / (sizes > 1).sum().clip(1)
        return losses.mean() + penalty, number + 1

    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.1, steps))
    return settings_at(descend(cost, origin, optimizer, steps + 1, jnp.int32(0))[0][-1])


def _progress(y: Array, width: int) -> Array:
    """Return how far each of a person's rows is through the rows of its class, from 0 to 1."""
    members = y[:, None] == jnp.arange(width)
    return (members * (members.cumsum(0) - 0.5) / members.sum(0).clip(1)).sum(1)


def _episode(settings: Settings, people: Any, person: Array, habit: Array, key: Array) -> Array:
    """Return the squared error on a person's late rows, after their early ones."""
    X, shipped, y, progress = people
    width = shipped.shape[2] + settings.new_classes
    y, progress = y[person], progress[person]
    chance, flip, slip, turn = jax.random.uniform(key, (4, len(y)), X.dtype)
    is_early = (progress < 0.5) ^ (turn[0] < 0.5)  # Half the episodes run backwards in time.
    answers = shipped[person].argmax(1)
    labelled = flip < jnp.where(answers == y, habit[0], habit[1])
    slips = (y + 1 + (slip * 1e4).astype(int) % max(shipped.shape[2] - 1, 1)) % shipped.shape[2]
    labels = jnp.where(labelled, jnp.where(slip < habit[2], slips, y), answers)

    def some(wanted: Array, most: int) -> tuple[Array, Array]:
        rows = jax.lax.top_k(chance + (wanted & (y >= 0)), min(most, len(y)))[1]
        return rows, (wanted & (y >= 0))[rows]

    (early, used), (late, judged) = (
        some(is_early & (labelled | (habit[3] > 0)), EARLY),
        some(~is_early, LATE),
    )
    labels = jnp.where(used, labels[early], -1)
    rows = kernel.Rows(
        X[person, early],
        shipped[person, early] * used[:, None],
        labels,
        ~labelled[early],
        0 * chance[early],
    )
    asked = kernel.points(settings, X[person, late], shipped[person, late])
    alike = kernel.similarities(asked, kernel.points(settings, rows.X, rows.shipped)) * used
    solved = jnp.linalg.solve(kernel.covariance(settings, rows), kernel.errors(rows, width))
    known = (jnp.arange(width) < shipped.shape[2]) | (labels[:, None] == jnp.arange(width)).any(0)
    answer = functools.partial(kernel.probabilities, settings, rows, known)
    found = jax.vmap(answer)(shipped[person, late], matmul(alike, solved), alike.max(1))
    truth = y[late, None] == jnp.arange(width)
    losses = ((found - truth) ** 2).sum(1) - LOGW * jnp.log((found * truth).sum(1) + 1e-4)
    return (losses * judged).sum() / judged.sum().clip(1)


LOGW = 0.1
