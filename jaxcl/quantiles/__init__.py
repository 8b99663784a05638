"""Quantiles of an outcome from point forecasts of it, as pure JAX functions.

With an integer window this is exact rolling quantile regression, on the simplex of `jaxcl.lp`. The
default mixes that regression with a model of the errors' centre and width, and corrects the
mixture's coverage as it goes.

`simulate` runs many series from start to end. `init`, `step` and `predict` run one series.
`jaxcl.QuantileEnsemble` is the same learner for tables and named series.
"""

from jaxcl.quantiles._functions import init, predict, simulate, step
from jaxcl.quantiles._settings import Settings
from jaxcl.quantiles._stream import Run, State, Status
from jaxcl.quantiles.scores import pinball

__all__ = ["Run", "Settings", "State", "Status", "init", "pinball", "predict", "simulate", "step"]
