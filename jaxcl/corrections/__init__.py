"""Personalise any shipped model from a person's corrections, as pure JAX functions.

For each person, a kernel regression learns the shipped model's errors. With P its probabilities and
Y the one-hot labels of the rows i that are kept,

    corrected(x) = P(x) + sum of w_i (Y_i - P_i),    w = (K + noise)^-1 k(x),

where the setting `takeover` moves each P_i some of the way to P(x).

Far from every kept row this is the shipped model. While that model is mostly right for a person, a
class that they have not yet shown keeps much of its probability. A class that they add has P = 0.

`simulate` runs many people from start to end. `init`, `step` and `predict` run one person.
`learn_settings` finds the kernel's settings by gradient, from offline people.
`jaxcl.PersonalizedClassifier` is the same learner for tables and named people.
"""

from jaxcl.corrections._functions import init, predict, simulate, step
from jaxcl.corrections._settings import Settings
from jaxcl.corrections._stream import Run, State, Status
from jaxcl.corrections._training import learn_settings

__all__ = [
    "Run",
    "Settings",
    "State",
    "Status",
    "init",
    "learn_settings",
    "predict",
    "simulate",
    "step",
]
