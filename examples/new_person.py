"""A new person gives one labelled row a class. Each person's scanner has its own smudge."""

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
given = np.isin(np.arange(len(y)), np.unique(y, return_index=True)[1])
before = model.score(X[~given], y[~given], task=0)
after = model.partial_fit(X[given], y[given], task=0).score(X[~given], y[~given], task=0)
print(f"accuracy for the new person: {before:.1%}, then {after:.1%}")
