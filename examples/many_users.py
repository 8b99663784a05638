"""Thousands of users, each with different experts broken, in one compiled program."""

import jax

from jaxcl import ist, sharding
from jaxcl.evaluation import baselines, mistakes, simulations

sharding.use_all_cores()
agreement = simulations.shifted_users(
    jax.random.key(0), users=2000, steps=100, broken=0.4
).agreement

run = ist.simulate(agreement, window=50, max_pivots=4, mesh=sharding.mesh())
scores = {"equal weights": baselines.fixed(agreement), "IST": run.scores}
errors = {name: mistakes(each)[:, 50:].mean() for name, each in scores.items()}
for name, error in errors.items():
    print(f"{name}: {error:.1%} error after 50 rows")
print(ist.Status(int(run.status.max())).message)
