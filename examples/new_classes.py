"""Learn digits two classes at a time, ask the model what error to expect, and forget a task."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxcl

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

model = jaxcl.ContinualClassifier()
for first in range(0, 10, 2):
    rows = y // 2 == first // 2
    model.partial_fit(X[rows], y[rows], task=f"{first} and {first + 1}")

accuracy = model.score(X_test, y_test)
print(f"forecast: {model.forecast()}; error on test rows: {1 - accuracy:.1%}")
print("classes left after forgetting:", model.forget("8 and 9").classes_)
