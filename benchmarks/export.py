"""Files that learn, fed their own state in onnxruntime on one core, beside their estimators."""

import tempfile
import time

import numpy as np
import onnxruntime
from scipy.special import softmax

import jaxcl
from benchmarks.common import harness

FEATURES, CLASSES, OFFLINE, COMPARED, DRIFT_EVERY = 64, 10, 500, 2000, 700


def stream(rows):
    """Rows whose classes drift, the answers of a model that does not, and their labels."""
    random = np.random.default_rng(0)
    y, means = random.integers(CLASSES, size=rows), 0.4 * random.normal(size=(CLASSES, FEATURES))
    drifts = 0.4 * random.normal(size=(rows // DRIFT_EVERY + 1, *means.shape))
    X = means[y] + drifts[np.arange(rows) // DRIFT_EVERY, y] + random.normal(size=(rows, FEATURES))
    return np.float32(X), np.float32(softmax(X @ means.T - (means**2).sum(1) / 2, 1)), y


def in_the_file(model, y, **rows):
    """Return each row's label and seconds, and the last state."""
    with tempfile.TemporaryDirectory() as folder:
        jaxcl.export(model, f"{folder}/step.onnx", learn=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(f"{folder}/step.onnx", options)
    state, learn = np.zeros(session.get_inputs()[-1].shape, np.float32), np.array([True])
    labels, seconds = np.zeros_like(y), np.zeros(len(y))
    for at in range(len(y)):
        row = {name: each[at : at + 1] for name, each in {"y": y, **rows}.items()}
        start = time.perf_counter()
        [labels[at]], _, state = session.run(None, {**row, "learn": learn, "state": state})
        seconds[at] = time.perf_counter() - start
    return labels, seconds, state


def in_python(model, y, **rows):
    """Return the label and the seconds of each of the last rows. The others are one batch."""
    y, first = np.where(y < 0, None, y) if (y < 0).any() else y, len(y) - COMPARED
    model.partial_fit(y=y[:first], **{name: each[:first] for name, each in rows.items()})
    labels, seconds = [], []
    for at in range(first, len(y)):
        row, start = {name: each[at : at + 1] for name, each in rows.items()}, time.perf_counter()
        labels.append(model.predict(**row)[0])
        model.partial_fit(y=y[at : at + 1], **row)
        seconds.append(time.perf_counter() - start)
    return np.array(labels), seconds


def main(arguments):
    X, shipped, y = stream(OFFLINE + arguments.rows)
    offline, (X, shipped, y) = (X[:OFFLINE], y[:OFFLINE]), (x[OFFLINE:] for x in (X, shipped, y))
    said = np.where(np.arange(len(y)) % 2, y, -1)  # Every other answer is let pass.
    classes, both = list(range(CLASSES)), {"X": X, "shipped": shipped}
    cases = {
        "OnlineClassifier": (jaxcl.OnlineClassifier().fit(*offline), y, {"X": X}),
        "PersonalizedClassifier": (
            jaxcl.PersonalizedClassifier(classes).fit(offline[0]),
            said,
            both,
        ),
        "the same, never fitted": (
            jaxcl.PersonalizedClassifier(classes).partial_fit(X[:1], [0], shipped[:1], "other"),
            said,
            both,
        ),
    }
    row = harness.table(
        f"The last {COMPARED:,} of {arguments.rows:,} rows; pairs are the file / Python",
        *("estimator", "same label, %", "right, %", "state, KiB", "finite", "median ms a row"),
    )
    for name, (model, told, rows) in cases.items():
        labels, seconds, state = in_the_file(model, told, **rows)
        pair = (labels[-COMPARED:], seconds), in_python(model, told, **rows)
        right = " / ".join(harness.percent((own == y[-COMPARED:]).mean()) for own, _ in pair)
        times = " / ".join(f"{1000 * np.median(own):.2f}" for _, own in pair)
        same = harness.percent((pair[0][0] == pair[1][0]).mean(), 2)
        row(name, same, right, state.nbytes // 1024, np.isfinite(state).all(), times)


if __name__ == "__main__":
    harness.run(main, quick={"rows": COMPARED}, one_core=True, rows=100_000)
