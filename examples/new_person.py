"""Adapt to a new person from one labelled row of each class.

Twelve people scan digits, and each one's scanner adds its own smudge. Each person is a task. The
model learns from eleven of them, and then meets person 0.
"""

import numpy as np
from sklearn.datasets import load_digits

import jaxcl

X, y = load_digits(return_X_y=True)
random = np.random.default_rng(0)
person = random.integers(0, 12, len(y))
X = X + random.normal(0, 6, (12, 64))[person]

known = person > 0
model = jaxcl.ContinualClassifier(task_classes="all", unknown_task="shared")
model.fit(X[known], y[known], task=person[known])

X, y = X[~known], y[~known]
_, first_of_each_class = np.unique(y, return_index=True)
given = np.isin(np.arange(len(y)), first_of_each_class)
before = model.score(X[~given], y[~given], task=0)
after = model.partial_fit(X[given], y[given], task=0).score(X[~given], y[~given], task=0)
print(f"accuracy for the new person: {before:.1%} before those rows, {after:.1%} after")
