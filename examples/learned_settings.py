"""Learn the committee's numbers by gradient on some users, and judge them on others."""

import functools

import jax
import jax.numpy as jnp
import optax

from jaxcl import ensemble
from jaxcl.evaluation import mistakes, simulations

# Short streams, on which 40% of each user's experts are broken: a faster learner should pay.
agreement = simulations.shifted_users(jax.random.key(0), users=48, steps=60, broken=0.4).agreement
y = jax.random.randint(jax.random.key(1), agreement.shape[:2], 0, 2)
votes = jnp.where(agreement > 0, y[..., None], 1 - y[..., None])
seen, kept_aside = (votes[:24], y[:24]), (votes[24:], y[24:])


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def loss(logs, votes, y):
    settings = ensemble.Settings(**jax.tree.map(jnp.exp, logs))  # Logs keep them above zero.
    logits = ensemble.simulate(votes, y, classes=2, settings=settings).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


def error(logs, votes, y):
    (_, logits), _ = loss(logs, votes, y)
    return mistakes(logits, y).mean()


names = "rates", "slope", "trust", "sharpness"
logs = {name: jnp.log(jnp.array(getattr(ensemble.Settings(), name), "float32")) for name in names}
before, optimizer = error(logs, *kept_aside), optax.adam(0.1)
state = optimizer.init(logs)
for _ in range(30):
    _, gradient = loss(logs, *seen)
    updates, state = optimizer.update(gradient, state)
    logs = optax.apply_updates(logs, updates)
after, learned = error(logs, *kept_aside), jax.tree.map(jnp.exp, logs)
print(f"Error on the users kept aside: {before:.1%} before, {after:.1%} after")
print(
    f"To serve them: PersonalizedEnsemble(settings={jax.tree.map(lambda x: x.tolist(), learned)})"
)
