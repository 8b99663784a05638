"""Find the tasks whose labels are wrong with a few trusted rows, and check the weights on others.

Three of nine tasks have every label shifted by one. Gradient descent on the trusted rows' error
lowers the weights of those tasks. It needs only the tasks' statistics, and none of their rows.

A descent lowers the error on its own rows even if no task is bad. So the weights are taken only if
they also win, by more than the noise, on rows that it did not see.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxcl import rules, stats

TASKS, BAD, STEPS = 9, [1, 4, 5], 30
X, X_rest, y, y_rest = train_test_split(*load_digits(return_X_y=True), random_state=0)
task, equal = np.arange(len(X)) % TASKS, jnp.ones(TASKS)
seen, unseen, test = np.split(np.arange(len(y_rest)), [100, 200])
trusted = stats.update(stats.init(1, 10, 64), X_rest[seen], y_rest[seen], task=0)
adam = optax.adam(0.3)


def cost(log_odds, cells):
    """Return the error on the trusted rows, plus a penalty for each weight below one."""
    # Unbounded weights would overfit so few rows.
    weights = jax.nn.sigmoid(log_odds)
    error = rules.error(rules.discriminant(cells, weights), trusted, jax.random.key(0), draws=64)
    return error[0] + 0.005 * (1 - weights).sum()


@jax.jit
def descend(cells):
    def step(carry, _):
        log_odds, state = carry
        updates, state = adam.update(jax.grad(cost)(log_odds, cells), state)
        return (log_odds + updates, state), None

    (log_odds, _), _ = jax.lax.scan(step, (0 * equal, adam.init(equal)), length=STEPS)
    return jax.nn.sigmoid(log_odds)


def mistakes(cells, weights):
    predicted = rules.logits(rules.discriminant(cells, weights), X_rest).argmax(1)
    return np.asarray(predicted != y_rest, float)


def tune(labels):
    """Return the weights to use, and the test errors with equal weights and with those."""
    cells = stats.update(stats.init(TASKS, 10, 64, covariance="task"), X, labels, task)
    weights = descend(cells)
    before, after = mistakes(cells, equal), mistakes(cells, weights)
    # Both rules answer the same rows, so the noise is that of the differences, row by row.
    gains = (before - after)[unseen]
    noise = gains.std(ddof=1) / len(gains) ** 0.5
    taken = gains.mean() > 2 * noise
    print(f"gain on unseen rows: {gains.mean():.1%} ± {noise:.1%}; weights taken: {taken}")
    weights, after = (weights, after) if taken else (equal, before)
    return weights, before[test].mean(), after[test].mean()


weights, before, after = tune(np.where(np.isin(task, BAD), (y + 1) % 10, y))
suspects = np.flatnonzero(weights < 0.5).tolist()
print(f"weights {weights.round(2)}, so the suspects are tasks {suspects}")
print(f"test error: {before:.1%} with equal weights, {after:.1%} with those weights")
print("And if all labels are right:")
clean_weights, _, _ = tune(y)
