"""Train a small network so that its features suit a linear discriminant.

The network has no last layer. At each step a discriminant is fitted to one batch's features and
tested on another's, and the gradient passes through that fit.
"""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxcl import rules, stats

HIDDEN, FEATURES, BATCH, STEPS = 32, 4, 256, 300
pixels, digits = load_digits(return_X_y=True)
X, X_test, y, y_test = map(jnp.asarray, train_test_split(pixels / 16, digits, random_state=0))


def embed(layers, X):
    return jnp.tanh(X @ layers[0]) @ layers[1]


def logits(layers, X, y, queries):
    """Fit a discriminant to the features of `X`, and apply it to those of `queries`."""
    cells = stats.update(stats.init(1, 10, FEATURES), embed(layers, X), y, task=0)
    return rules.logits(rules.discriminant(cells), embed(layers, queries))


def loss(layers, key):
    fitted, tested = jax.random.choice(key, len(X), (2, BATCH), replace=False)
    answers = logits(layers, X[fitted], y[fitted], X[tested])
    return optax.softmax_cross_entropy_with_integer_labels(answers, y[tested]).mean()


def step(carry, key):
    layers, state = carry
    updates, state = adam.update(jax.grad(loss)(layers, key), state)
    return (optax.apply_updates(layers, updates), state), None


@jax.jit
def accuracy(layers):
    return (logits(layers, X, y, X_test).argmax(1) == y_test).mean()


adam = optax.adam(0.01)
keys = jax.random.split(jax.random.key(0), 2 + STEPS)
start = [
    jax.random.normal(keys[0], (64, HIDDEN)) / 8,
    jax.random.normal(keys[1], (HIDDEN, FEATURES)) / 6,
]
(trained, _), _ = jax.lax.scan(step, (start, adam.init(start)), keys[2:])
before, after = accuracy(start), accuracy(trained)
print(f"accuracy with {FEATURES} features: {before:.1%} untrained, {after:.1%} trained")
