"""The baseline for quantiles: a forecast plus the quantiles of its latest errors."""

from typing import Any

import numpy as np
import pandas as pd


def plain_quantiles(
    forecast: np.ndarray, y: np.ndarray, codes: np.ndarray, earlier: Any, levels: Any, delay: int
) -> np.ndarray:
    """Return each row's quantiles (rows, levels), from the errors of its series' rows before it.

    Args:
        forecast: One point forecast for each row. The rows are in time order.
        y: The outcomes.
        codes: Each row's series, as a position in `earlier`.
        earlier: The errors (series, window) that each series starts with, with NaN for none.
        levels: The quantiles' levels.
        delay: The number of a series' rows by which each outcome is late.
    """
    codes = np.r_[np.indices(earlier.shape)[0].ravel(), codes]
    known = pd.Series(np.r_[earlier.ravel(), y - forecast]).groupby(codes).shift(1 + delay)
    windows = known.groupby(codes).rolling(earlier.shape[1], min_periods=1)
    found = [windows.quantile(x).droplevel(0).sort_index().iloc[earlier.size :] for x in levels]
    return forecast[:, None] + np.nan_to_num(np.transpose(found))
