"""Find the tasks whose labels are wrong, with the help of a few trusted rows.

Three of nine tasks have every label shifted by one. Gradient descent on the trusted rows' error
lowers the weights of those tasks. It needs only the tasks' statistics, and none of their rows.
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
task = np.arange(len(X)) % TASKS
labels = np.where(np.isin(task, BAD), (y + 1) % 10, y)
cells = stats.update(stats.init(TASKS, 10, 64, covariance="task"), X, labels, task)
trusted = stats.update(stats.init(1, 10, 64), X_rest[:100], y_rest[:100], task=0)


def cost(log_odds):
    """Return the error on the trusted rows, plus a penalty for each weight below one."""
    # Unbounded weights would overfit so few rows.
    weights = jax.nn.sigmoid(log_odds)
    error = rules.error(rules.discriminant(cells, weights), trusted, jax.random.key(0), draws=64)
    return error[0] + 0.005 * (1 - weights).sum()


def step(carry, _):
    log_odds, state = carry
    updates, state = adam.update(jax.grad(cost)(log_odds), state)
    return (log_odds + updates, state), None


def test_error(weights):
    predicted = rules.logits(rules.discriminant(cells, weights), X_rest[100:]).argmax(1)
    return (predicted != y_rest[100:]).mean()


adam = optax.adam(0.3)
start = jnp.zeros(TASKS)
(log_odds, _), _ = jax.lax.scan(step, (start, adam.init(start)), length=STEPS)
weights = jax.nn.sigmoid(log_odds)
suspects = np.flatnonzero(weights < 0.5).tolist()
before, after = test_error(jnp.ones(TASKS)), test_error(weights)
print(f"weights {weights.round(2)}, so the suspects are tasks {suspects}")
print(f"test error: {before:.1%} with equal weights, {after:.1%} with those weights")
