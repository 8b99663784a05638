"""The OSCL paper's network, trained on Fashion-MNIST, for its 800 convolutional features."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.common.image_streams import images

CONVOLUTIONS = (((5, 5, 1, 32), 1), ((3, 3, 32, 32), 0))  # kernel, padding
DENSE = ((800, 600), (600, 120), (120, 10))
DROPOUT, BATCH = 0.25, 100


def _trunk(layers, X, norms=None):
    """The features, and the batch norms' moments: this batch's, unless `norms` are given."""
    X, moments = X[..., None], []
    for number, ((kernel, gain, shift), (_, padding)) in enumerate(
        zip(layers, CONVOLUTIONS, strict=True)
    ):
        X = lax.conv_general_dilated(
            X, kernel, (1, 1), [(padding, padding)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        mean, variance = norms[number] if norms else (X.mean((0, 1, 2)), X.var((0, 1, 2)))
        moments.append((mean, variance))
        X, half = (
            jax.nn.relu((X - mean) * lax.rsqrt(variance + 1e-5) * gain + shift),
            X.shape[1] // 2,
        )
        X = X[:, : 2 * half, : 2 * half].reshape(len(X), half, 2, half, 2, -1).max((2, 4))
    return X.reshape(len(X), -1), moments


def _logits(parameters, X, key=None):
    X, _ = _trunk(parameters[0], X)
    for number, (weights, bias) in enumerate(parameters[1]):
        X = X @ weights + bias
        if number == 0 and key is not None:
            X *= jax.random.bernoulli(key, 1 - DROPOUT, X.shape) / (1 - DROPOUT)
    return X


@functools.cache
def features(folder, epochs):
    """Train the network with Adam, and return the function from images to its features."""
    X, y, X_test, y_test = images("fashion_mnist", folder)
    keys, draw = iter(jax.random.split(jax.random.key(0), 5)), jax.nn.initializers.lecun_normal()
    parameters = (
        [
            (draw(next(keys), shape), jnp.ones(shape[-1]), jnp.zeros(shape[-1]))
            for shape, _ in CONVOLUTIONS
        ],
        [(draw(next(keys), shape), jnp.zeros(shape[-1])) for shape in DENSE],
    )
    random = np.random.default_rng(0)
    batches = np.concatenate([random.permutation(len(X)) for _ in range(epochs)]).reshape(-1, BATCH)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, len(batches)))

    @jax.jit
    def step(parameters, state, X, y, number):
        def loss(parameters):
            logits = _logits(parameters, X, jax.random.key(number))
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, state = optimizer.update(jax.grad(loss)(parameters), state)
        return optax.apply_updates(parameters, updates), state

    state = optimizer.init(parameters)
    for number, rows in enumerate(batches):
        parameters, state = step(parameters, state, X[rows], y[rows], number)
    accuracy = (jax.jit(_logits)(parameters, X_test[:2000]).argmax(1) == y_test[:2000]).mean()
    print(f"\nThe network is right on {accuracy:.1%} of 2,000 Fashion-MNIST test images.")

    norms = jax.jit(_trunk)(parameters[0], X[:2000])[1]
    describe = jax.jit(lambda X: _trunk(parameters[0], X, norms)[0])
    return lambda X: np.concatenate(
        [describe(X[start : start + 250]) for start in range(0, len(X), 250)]
    )
