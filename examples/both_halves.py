"""Use two estimators together: experts that keep learning, and each user's own weights over them.

Five cameras see the same digits, and each has an expert that learns two classes at a time. Once
shipped, only one of each user's cameras points at the digit. The ensemble finds out which.
"""

import numpy as np
from sklearn.datasets import load_digits

import jaxcl

CAMERAS, CLASSES = 5, 4
random = np.random.default_rng(0)
X, y = load_digits(n_class=CLASSES, return_X_y=True)
views = X + random.normal(0, 3, (CAMERAS, *X.shape))  # (cameras, rows, pixels)
train, adapt, test = np.array_split(random.permutation(len(y)), 3)

experts = [jaxcl.ContinualClassifier("discriminant", shrinkage=0.5) for _ in views]
for task in range(2):
    rows = train[y[train] // 2 == task]
    for expert, view in zip(experts, views, strict=True):
        expert.partial_fit(view[rows], y[rows], task=task)

# User u's camera u sees the right digit. Their other cameras see some other row.
user = random.integers(0, CAMERAS, len(y))
points_at_the_digit = np.arange(CAMERAS)[:, None] == user
seen = np.where(points_at_the_digit[..., None], views, random.permutation(views, axis=1))
probabilities = [expert.predict_proba(view) for expert, view in zip(experts, seen, strict=True)]
votes = np.stack(probabilities, axis=1)  # (rows, experts, classes)

users = jaxcl.PersonalizedEnsemble(vote_classes=list(range(CLASSES)))
users.partial_fit(votes[adapt], y[adapt], user=user[adapt])
shared = users.score(votes[test], y[test])
personal = users.score(votes[test], y[test], user=user[test])
print(f"accuracy with equal weights: {shared:.1%}; with each user's own: {personal:.1%}")
