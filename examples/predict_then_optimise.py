"""Train a predictor for the decisions that it leads to, through a linear program's solution.

A bakery predicts the demand for three products, and a linear program plans what to bake with one
oven. Least squares predicts the mean demand, and knows nothing of prices, waste or the oven. The
gradient of the profit that was really made passes through the plan, so optax can do better.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcl import lp

DAYS, OVEN_HOURS = 400, 60
prices, costs, hours = np.array([[9.0, 3.0, 5.0], [1.0, 2.2, 3.5], [1.0, 0.5, 1.0]])
random = np.random.default_rng(0)
effects = np.r_[[[20, 30, 20]], random.normal(0, 3, (3, 3))]


def draw_days():
    X = np.c_[np.ones(DAYS), random.uniform(-1.5, 1.5, (DAYS, 3))]  # the weather, and so on
    return X, X @ effects * random.lognormal(0, 0.5, (DAYS, 3))


def plan(demand):
    """Pay for what is baked, lose the price of any demand that is not met, and fit in the oven."""
    rows = lp.Rows(
        a=np.r_[np.eye(3), [hours]],
        b=jnp.append(demand, OVEN_HOURS),
        below=np.r_[prices, 0],
        above=np.r_[0, 0, 0, np.inf],
    )
    return lp.solve(lp.Program(costs, rows, lower=0)).x


@jax.jit
@jax.value_and_grad
def loss(coefficients, X, demand):
    baked = jax.vmap(plan)(X @ coefficients)
    return (baked @ costs - jnp.minimum(baked, demand) @ prices).mean()


train, test = draw_days(), draw_days()
coefficients = least_squares = np.linalg.lstsq(*train)[0].astype(np.float32)
optimizer = optax.adam(0.3)
state = optimizer.init(coefficients)
for _ in range(100):
    updates, state = optimizer.update(loss(coefficients, *train)[1], state)
    coefficients = optax.apply_updates(coefficients, updates)
before, after = (-float(loss(each, *test)[0]) for each in (least_squares, coefficients))
print(f"daily profit on new days: {before:.1f} by least squares, {after:.1f} trained for profit")
