"""Data sets that the benchmarks read from NPZ files, and how to make those."""

import numpy as np

from jaxcl import datasets

# For each: its folder, its file, and what that holds.
FILES = {
    "USPS": (
        "usps",
        "usps.npz",
        "X (9298, 256), y and is_test, from zip.train and zip.test at "
        "https://hastie.su.domains/ElemStatLearn/data.html",
    ),
    "WISDM": (
        "wisdm",
        "wisdm.npz",
        "X (5418, 43) with gaps as 0, y from 0, and subject, from the transformed ARFF file of "
        "Activity Prediction v1.1 at https://www.cis.fordham.edu/wisdm/dataset.php",
    ),
    "Banking77": (
        "text",
        "banking77_minilm.npz",
        "X (13083, 384), y and is_test: all-MiniLM-L6-v2 embeddings of the messages at "
        "https://github.com/PolyAI-LDN/task-specific-datasets",
    ),
}


def load(name, folder):
    """A data set's arrays by name."""
    place, file, contents = FILES[name]
    path = datasets.locate(folder, place) / file
    if not path.is_file():
        raise FileNotFoundError(f"{name} is missing. Make {path} with numpy.savez: {contents}.")
    with np.load(path) as arrays:
        return dict(arrays)
