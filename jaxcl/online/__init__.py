"""A classifier for streams whose rule may drift, as pure JAX functions.

Several *members* score every class of a row: Kalman filters that forget at different speeds, a
table of small boxes, a logistic regression, and averages of the latest labels. A small softmax
regression mixes their scores, and a change in its weights marks a drift.

`simulate` runs many streams from start to end. `init` and `step` run one stream, a row or a block
of rows at a time. `jaxcl.OnlineClassifier` is the same learner for tables and named classes.
"""

from jaxcl.online._design import Settings
from jaxcl.online._functions import features, init, logits, scores, simulate, step
from jaxcl.online._functions import grow as grow
from jaxcl.online._stream import Run, State, Status
from jaxcl.online._stream import learn_block as learn_block

__all__ = [
    "Run",
    "Settings",
    "State",
    "Status",
    "features",
    "init",
    "logits",
    "scores",
    "simulate",
    "step",
]
