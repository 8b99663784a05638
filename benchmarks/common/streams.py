"""Streams for the online classifier: recorded ones, synthetic drift, and shuffled tables."""

import numpy as np
import pandas as pd
from river.datasets import synth

from benchmarks.common import tables
from jaxcl import datasets

# For each recorded stream, the repository on GitHub that has it.
RECORDED = {
    "elec2": "scikit-multiflow/streaming-datasets",
    "outdoor": "vlosing/driftDatasets",
    "gas_partial": "miltongneto/Gas-Sensor-Array-Drift",
    "chess": "ogozuacik/concept-drift-datasets-scikit-multiflow",
    "occupancy": "LuisM78/Occupancy-detection-data",
    "keystroke": "vlosing/driftDatasets",
    "luxembourg": "ogozuacik/concept-drift-datasets-scikit-multiflow",
}
CONCEPTS = {
    "SEA": lambda number, seed: synth.SEA(number, noise=0.1, seed=seed),
    "Agrawal": lambda number, seed: synth.Agrawal(number, seed=seed, perturbation=0.05),
    "sine": lambda number, seed: synth.Sine(number, seed=seed),
}
MOVING = {
    "hyperplane": lambda seed: synth.Hyperplane(seed, 10, 10, mag_change=0.001),
    "RBF": lambda seed: synth.RandomRBFDrift(seed, seed, 5, change_speed=0.001),
}
SYNTHETIC = [*(f"{name}, {how}" for name in CONCEPTS for how in ("abrupt", "gradual")), *MOVING]
ROWS, GRADUAL_ROWS = 20_000, 2000


def taken(generator, rows):
    X, y = zip(*generator.take(rows), strict=True)
    return pd.DataFrame(X).to_numpy(float), np.array(y, int)


def switching(name, how, seed):
    """Four concepts of equal length. A gradual change draws ever more rows from the next one."""
    X, y = zip(*(taken(CONCEPTS[name](each, seed + each), ROWS) for each in range(4)), strict=True)
    rows = np.arange(ROWS)
    blur = np.random.default_rng(seed).uniform(-0.5, 0.5, ROWS) * GRADUAL_ROWS * (how == "gradual")
    concept = np.clip((rows + blur) * 4 // ROWS, 0, 3).astype(int)
    return np.array(X)[concept, rows], np.array(y)[concept, rows]


def stream(name, folder, seed=0):
    """X, and y from 0, in time order."""
    if name in MOVING:
        return taken(MOVING[name](seed), ROWS)
    if name in SYNTHETIC:
        return switching(*name.split(", "), seed)
    if name not in RECORDED:
        return tables.rows(name, folder)[:2]
    path = datasets.locate(folder, "streams") / f"{name}.npz"
    if not path.is_file():
        raise FileNotFoundError(
            f"{name} is missing. Make {path} with numpy.savez: X, and y from 0, in the order "
            f"that https://github.com/{RECORDED[name]} has them."
        )
    with np.load(path) as arrays:
        return arrays["X"], arrays["y"].astype(int)


def shuffled(name, folder, seed=0):
    """A table's rows in a random order, so that nothing drifts."""
    X, y, _ = tables.rows(name, folder)
    order = np.random.default_rng(seed).permutation(len(y))
    return X[order], y[order]
