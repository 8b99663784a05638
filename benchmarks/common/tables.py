"""Data sets that the benchmarks read from the data folder, and where to get them."""

import numpy as np
import pandas as pd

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
        "https://github.com/PolyAI-LDN/task-specific-datasets; and out_of_scope (1000, 384), those "
        "of CLINC150's out-of-scope test rows",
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


def keel(name, folder):
    """X, with a binary column for each category, and y."""
    path = datasets.locate(folder, "keel") / f"{name}.dat"
    if not path.is_file():
        raise FileNotFoundError(
            f"{name} is missing. Put it at {path}, from KEEL's standard classification sets at "
            "https://sci2s.ugr.es/keel/datasets.php."
        )
    table = pd.read_csv(path, header=None, skipinitialspace=True, comment="@")
    return {"X": pd.get_dummies(table.iloc[:, :-1]), "y": table.iloc[:, -1]}


def rows(name, folder):
    """X, y from 0, and the standard test rows if there are any: of `FILES`, "UCI HAR" or KEEL's."""
    if name == "UCI HAR":
        data = vars(datasets.har(folder))
    else:
        data = load(name, folder) if name in FILES else keel(name, folder)
    y = np.unique(data["y"], return_inverse=True)[1]
    return np.asarray(data["X"], np.float32), y, data.get("is_test")


def split(X, y, is_test, seed):
    """Training rows and test rows, shuffled: the standard ones, or else a random 30% to test."""
    order = np.random.default_rng(seed).permutation(len(y))
    is_test = np.arange(len(y)) >= 0.7 * len(y) if is_test is None else is_test[order]
    return X[order[~is_test]], y[order[~is_test]], X[order[is_test]], y[order[is_test]]
