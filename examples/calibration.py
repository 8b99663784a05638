"""Learn each expert's bias by gradient descent, through the solver that finds each user's weights.

Four experts add an unknown bias to their logits. The loss is the hinge loss that is left when every
user has their best weights, and `ist.simulate` can be differentiated, so optax can lower it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcl import ist

USERS, ROWS, EXPERTS = 8, 30, 4
random = np.random.default_rng(0)
true_bias = np.array([1.5, 1.0, 2.0, 0.5])
labels = random.choice([-1, 1], (USERS, ROWS, 1))
logits = labels + true_bias + random.normal(size=(USERS, ROWS, EXPERTS))


def loss(bias):
    agreement = labels * jnp.tanh(logits - bias)  # Near 1 where an expert is right and sure.
    return ist.simulate(agreement, window=ROWS, margin=0.5, history=False).objective.mean()


loss_and_gradient = jax.jit(jax.value_and_grad(loss))
optimizer = optax.adam(0.1)
bias, losses = jnp.zeros(EXPERTS), []
state = optimizer.init(bias)
for _ in range(60):
    value, gradient = loss_and_gradient(bias)
    updates, state = optimizer.update(gradient, state)
    bias = optax.apply_updates(bias, updates)
    losses.append(value)
print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
print(f"learned biases: {bias.round(1)}; true biases: {true_bias}")
