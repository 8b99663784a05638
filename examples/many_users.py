"""Adapt a thousand users' weights in one compiled program, on all of this machine's cores.

Each user has different experts broken, so equal weights serve none of them well.
"""

import jax

from jaxcl import ist, sharding
from jaxcl.evaluation import baselines, mistakes, simulations

sharding.use_all_cores()  # This must come before JAX computes anything.
users = simulations.shifted_users(jax.random.key(0), users=1000, steps=100, broken=0.4)

run = ist.simulate(users.agreement, window=50, max_pivots=4, mesh=sharding.mesh())
scores = {"equal weights": baselines.fixed(users.agreement), "IST": run.scores}
errors = {name: mistakes(each)[:, 50:].mean() for name, each in scores.items()}
for name, error in errors.items():
    print(f"{name}: {error:.1%} error after the first 50 rows")
print(ist.Status(int(run.status.max())).message)
