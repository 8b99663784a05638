"""Experts that learn continually, each from one camera; and each user's own weights over them."""

import numpy as np
from sklearn.datasets import load_digits

import jaxcl

X, y = load_digits(n_class=4, return_X_y=True)
random, cameras, classes = np.random.default_rng(0), 5, range(4)
views = X + random.normal(0, 3, (cameras, *X.shape))
train, adapt, test = np.array_split(random.permutation(len(y)), 3)

experts = [jaxcl.ContinualClassifier("discriminant", shrinkage=0.5) for _ in views]
for task in range(2):
    rows = train[y[train] // 2 == task]
    for expert, view in zip(experts, views, strict=True):
        expert.partial_fit(view[rows], y[rows], task=task)

# For each user only one camera points the right way.
user = random.integers(0, cameras, len(y))
seen = np.where(
    (np.arange(cameras)[:, None] == user)[..., None], views, random.permutation(views, axis=1)
)
votes = np.stack(
    [expert.predict_proba(view) for expert, view in zip(experts, seen, strict=True)], 1
)

users = jaxcl.PersonalizedEnsemble(vote_classes=list(classes))
users.partial_fit(votes[adapt], y[adapt], user=user[adapt])
shared, personal = users.score(votes[test], y[test]), users.score(votes[test], y[test], user[test])
print(f"equal weights: {shared:.1%}; each user's own: {personal:.1%}")
