"""What the commands need to know about each estimator.

To serve a new estimator, subclass `Adapter` in a file of its own and list it here. No command asks
a model for its class.
"""

from jaxcl.cli.adapters.base import Adapter
from jaxcl.cli.adapters.continual import ContinualAdapter
from jaxcl.cli.adapters.ensemble import EnsembleAdapter
from jaxcl.cli.adapters.online import OnlineAdapter
from jaxcl.cli.adapters.personalized import PersonalizedAdapter
from jaxcl.cli.adapters.quantile import QuantileAdapter

__all__ = ["ADAPTERS", "Adapter"]

# By the estimator's name. A new model is of the first kind that takes all the user's options.
ADAPTERS = {
    each.kind: each
    for each in (
        ContinualAdapter,
        OnlineAdapter,
        EnsembleAdapter,
        QuantileAdapter,
        PersonalizedAdapter,
    )
}
