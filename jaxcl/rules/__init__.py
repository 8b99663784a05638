"""Classifiers made from cell statistics, differentiable in the rows and in every weight.

`discriminant`, `mixture`, `ridge` and `transfer` each fit a `Rule` to `stats.Cells`. `logits`
scores rows with it, and `error` is its smooth error. `registry.py` says how to add a rule.

>>> import jax, jax.numpy as jnp
>>> from jaxcl import rules, stats
>>> X = jnp.array([[0.0, 0.2], [0.4, 0.0], [0.1, 0.5], [3.0, 3.3], [3.5, 3.0], [3.1, 3.6]])
>>> y = jnp.array([0, 0, 0, 1, 1, 1])
>>> cells = stats.update(stats.init(tasks=1, classes=2, features=2), X, y, task=0)
>>> rule = rules.mixture(cells)
>>> rules.logits(rule, X).argmax(1).tolist()
[0, 0, 0, 1, 1, 1]
>>> rules.error(rule, cells, jax.random.key(0)).round(3).tolist()
[0.0]
"""

from jaxcl.rules._discriminant import discriminant
from jaxcl.rules._mixture import mixture
from jaxcl.rules._ridge import ridge
from jaxcl.rules._transfer import transfer
from jaxcl.rules.errors import error
from jaxcl.rules.fitted import Rule, Status, logits

__all__ = ["Rule", "Status", "discriminant", "error", "logits", "mixture", "ridge", "transfer"]
