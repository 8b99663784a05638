"""Choose task weights that lower the worst task's error.

Two large tasks are nearly alike, and a small one is unrelated to them. With equal weights the
classifier suits the large tasks, and the small one pays for it.
"""

import numpy as np

from jaxcl import oscl

TASKS, CLASSES, FEATURES = 3, 3, 12
axes = 2 * np.eye(FEATURES)  # In the first and the last task, each class has an axis of its own.
means = np.stack([axes[:3], axes[:3] + 0.3 * axes[3:6], axes[-3:]])  # (tasks, classes, features)
covariances = np.tile(np.eye(FEATURES), (TASKS, CLASSES, 1, 1))
counts = np.array([[500] * CLASSES, [500] * CLASSES, [40] * CLASSES])
problem = oscl.population(means, covariances, counts)

equal = oscl.task_errors(problem, oscl.optimize(problem, task_weights=np.ones(TASKS)))
tuned = oscl.tune_weights(problem, "worst")
print("errors with equal weights:", equal.round(3))
print(f"errors with the weights {tuned.task_weights.round(2)}:", tuned.errors.round(3))
