"""Fill codes: numbers such as -9999, which instruments and old programs write in place of a gap.

The same numbers can be real, as a price of 9999 is. So a value is a gap only if it `is_code` and
also `is_far` from its column's other values. Both tests work on NumPy's and JAX's arrays.

>>> values = np.array([-9999.0, 9999.0, 5000.0])
>>> (is_code(values) & is_far(values, mean=3000.0, span=2000.0)).tolist()
[True, False, False]
"""

import numpy as np

from jaxcl._core.arrays import Tensor, namespace
from jaxcl._core.containers import LARGEST

# Each size is a code with either sign: runs of nines, and the ends of 16-bit integers.
_SIZES = [*(10**digits - 1 for digits in range(3, 10)), 999.9, 9999.9, 32767, 32768, 65535]
SIZES = np.union1d(_SIZES, np.array(_SIZES, np.float32))  # They may have come as float32.
SMALLEST, SIZE_SET = float(SIZES[0]), frozenset(SIZES.tolist())
NETCDF = (9.9e36, 1e37)  # netCDF's code, 9.96921e36, lies between these however it was printed.

# How many spans from the mean a code must lie. For a Gaussian column these are 20 and 5 standard
# deviations. A positive code needs more, since prices end in nines and have long upper tails.
SPANS_IF_POSITIVE, SPANS_IF_NEGATIVE = 10, 2.5
LEAST_SPAN = 1 / 16  # as a share of the mean: 999 is not far from 1013, however steady that is
FEWEST_VALUES = 10  # to judge a positive code by


def is_netcdf(values: Tensor) -> Tensor:
    """Mark netCDF's code. It is too large to be learned as a number, so it is always a gap."""
    return (values > NETCDF[0]) & (values < NETCDF[1])


def is_code(values: Tensor) -> Tensor:
    """Mark the values that are fill codes, whether or not they stand for gaps."""
    return namespace(values).isin(abs(values), SIZES) | is_netcdf(values)


def is_far(values: Tensor, mean: Tensor, span: Tensor) -> Tensor:
    """Mark the values that lie far outside their column's other values.

    Args:
        values: The values to judge. The other arguments are broadcast against them.
        mean: The mean of the column's values that are neither codes nor gaps.
        span: Their span, `sqrt(4 + skew^2)` standard deviations.
    """
    xp = namespace(values, mean, span)
    spans = xp.where(values > 0, SPANS_IF_POSITIVE, SPANS_IF_NEGATIVE)
    return abs(values - mean) > spans * xp.maximum(span, LEAST_SPAN * abs(mean))


def are_gaps(codes: Tensor, mean: np.ndarray, span: np.ndarray, count: np.ndarray) -> Tensor:
    """Mark the codes that stand for gaps: do as `is_far`, given the `count` of other values."""
    # A few values cannot show that a positive code is no price.
    if_positive = np.where(count > FEWEST_VALUES - 0.5, span, LARGEST**0.5)
    return is_far(codes, mean, np.where(codes > 0, if_positive, span))
