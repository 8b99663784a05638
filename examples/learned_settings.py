"""Learn the ensemble's settings by gradient descent on some users, and test them on others.

The streams are short, and 40% of each user's experts are broken, so settings that learn faster than
the defaults should do better.
"""

import jax
import jax.numpy as jnp
import optax

from jaxcl import ensemble
from jaxcl.evaluation import mistakes, simulations

agreement = simulations.shifted_users(jax.random.key(0), users=48, steps=60, broken=0.4).agreement
y = jax.random.randint(jax.random.key(1), agreement.shape[:2], 0, 2)
votes = jnp.where(agreement > 0, y[..., None], 1 - y[..., None])  # (users, steps, experts)
train, test = (votes[:24], y[:24]), (votes[24:], y[24:])


def loss(logs, votes, y):
    """Return the log loss and the logits. Learning the settings' logs keeps them above zero."""
    settings = ensemble.Settings(**jax.tree.map(jnp.exp, logs))
    logits = ensemble.simulate(votes, y, classes=2, settings=settings).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


gradient_and_logits = jax.jit(jax.grad(loss, has_aux=True))


def error(logs, votes, y):
    _, logits = gradient_and_logits(logs, votes, y)
    return mistakes(logits, y).mean()


defaults = ensemble.Settings()
names = "rates", "slope", "trust", "sharpness"
logs = {name: jnp.log(jnp.array(getattr(defaults, name), "float32")) for name in names}
before = error(logs, *test)

optimizer = optax.adam(0.2)
state = optimizer.init(logs)
for _ in range(15):
    gradient, _ = gradient_and_logits(logs, *train)
    updates, state = optimizer.update(gradient, state)
    logs = optax.apply_updates(logs, updates)

after = error(logs, *test)
learned = {name: jnp.exp(logs[name]).tolist() for name in names}
print(f"error on the test users: {before:.1%} with the defaults, {after:.1%} with these settings")
print(f"to use them: PersonalizedEnsemble(settings={learned})")
