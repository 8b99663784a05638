"""Every rule, by name. The estimator, its search and the conformance suite all read this table.

A rule's module has a public function of the rule's name, which fits it to `Cells`, and:

- `fit(moments, **settings)`, which gives a `Scorer` from NumPy or JAX arrays alike;
- `candidates(moments, shrinkage)`, the settings that the estimator chooses among, the safest first.
"""

from types import ModuleType

from jaxcl.rules import _discriminant, _mixture, _ridge, _transfer
from jaxcl.rules._shared import shrunk as shrunk
from jaxcl.rules._shared import target_diagonal as target_diagonal
from jaxcl.rules._transfer import SMALL_TASK as SMALL_TASK
from jaxcl.rules._transfer import tasks_differ as tasks_differ

FAMILIES: dict[str, ModuleType] = {
    "discriminant": _discriminant,
    "mixture": _mixture,
    "transfer": _transfer,
    "ridge": _ridge,
}
