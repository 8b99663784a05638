"""Every rule, by name. The estimator, its search and the conformance suite all read this table.

A rule's module, `_name.py`, has a public function of that name, which fits it to `Cells`, and:

- `fit(moments, **settings)`, which gives a `Scorer` from NumPy or JAX arrays alike;
- `candidates(moments, shrinkage)`, the settings that the estimator chooses among, the safest first.
"""

import importlib

from jaxcl.rules._ridge import normal_equations as normal_equations
from jaxcl.rules._shared import shrunk as shrunk
from jaxcl.rules._shared import target_diagonal as target_diagonal
from jaxcl.rules._transfer import SMALL_TASK as SMALL_TASK
from jaxcl.rules._transfer import tasks_differ as tasks_differ

NAMES = ("discriminant", "mixture", "transfer", "ridge")
FAMILIES = {name: importlib.import_module(f"jaxcl.rules._{name}") for name in NAMES}
