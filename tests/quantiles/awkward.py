"""Series that are hard on a learner, all of one shape so that they share a compiled program."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

STEPS, FORECASTS = 480, 4


def ordinary(seed=0):
    """Forecasts that are 99% correlated, and errors that come in runs."""
    random = np.random.default_rng(seed)
    truth = 50 + 5 * lfilter([1], [1, -0.9], random.normal(size=STEPS))
    X = truth[:, None] + random.normal(size=(STEPS, FORECASTS)) * [0.5, 1, 1, 2]
    return X, truth + 1 + lfilter([1], [1, -0.6], random.normal(size=STEPS))


def from_the_past(y):
    """Forecast by three earlier outcomes and by the last twelve's mean."""
    past = sliding_window_view(np.r_[np.full(12, y[0]), y[:-1]], 12)
    return np.c_[past[:, [-1, -2, -7]], past.mean(1)], y


def awkward():
    random, (X, y), step = np.random.default_rng(1), ordinary(), np.arange(STEPS)
    spikes, middle = np.where(step % 97 == 96, 100, 1), (step >= 150) & (step < 400)
    return {
        "constant forecasts": (np.full_like(X, 0.1), y),
        "all constant": (np.full_like(X, 0.1), np.full_like(y, 0.1)),
        "duplicates": (X[:, [0, 0, 0, 1]], y),
        "nearly equal": (X[:, :1] * (1 + 2e-7 * random.normal(size=X.shape)), y),
        "nearly equal, then apart": (X[:, :1] + X * np.where(step < 300, 1e-6, 0.1)[:, None], y),
        "a perfect forecast": (X, X[:, 1]),
        "a run of zeros": from_the_past(y * ~middle),
        "zeros at first": from_the_past(y * (step > 300)),
        "rare sales": from_the_past(random.poisson(0.2, STEPS) * 3.0),
        "spikes": from_the_past(y * spikes),
        "spikes in a forecast": (X * np.c_[spikes, np.ones((STEPS, 3))], y),
        "a forecast is missing": (np.where(np.c_[middle, np.zeros((STEPS, 3))], np.nan, X), y),
        "all are missing": (np.where(middle[:, None], np.nan, X), y),
        "growth": from_the_past(y * 1.03**step),
    }
