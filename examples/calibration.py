"""Learn each expert's bias by gradient, through every user's optimal weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcl import ist

random = np.random.default_rng(0)
true_bias = np.array([1.5, 1.0, 2.0, 0.5])
labels = random.choice([-1, 1], (8, 30, 1))  # users, rows
logits = labels + true_bias + random.normal(size=(8, 30, 4))


@jax.value_and_grad
def loss(bias):
    agreement = labels * jnp.tanh(logits - bias)
    return ist.simulate(agreement, window=30, margin=0.5, history=False).objective.mean()


bias, optimizer, losses = jnp.zeros(4), optax.adam(0.1), []
state, value_and_gradient = optimizer.init(bias), jax.jit(loss)
for _ in range(60):
    value, gradient = value_and_gradient(bias)
    updates, state = optimizer.update(gradient, state)
    bias = optax.apply_updates(bias, updates)
    losses.append(value)
print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}; biases {bias.round(1)}, truly {true_bias}")
