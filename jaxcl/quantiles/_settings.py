"""The settings of the quantile learner. `python -m benchmarks.quantiles_settings` sweeps each."""

from jaxcl._core.checks import number, one_of, whole
from jaxcl._core.containers import Number, container, setting


@container
class Settings:
    """The settings of the quantile learner. The defaults need no tuning, and none has a unit.

    All but `window` are traced by JAX, so they can be swept with `vmap`. With an integer `window`,
    only `short_memory`, `memory` and `outlier` are used, and only for missing forecasts.

    Args:
        window: An integer gives exact quantile regression on that many latest rows, with an
            intercept. The default, `"auto"`, mixes such a regression with a location-scale model.
        short_memory: The rows that the running means of outcomes and errors remember. Default 5.
        memory: The rows that the errors' scale and the quick regression for the centre remember.
            Default 20.
        long_memory: The rows that the slow regression for the centre, the regression for the width
            and the members' losses remember. Default 200.
        centre_penalty: The ridge penalty that keeps the centre near the mean forecast. Default 5.
        width_penalty: The ridge penalty that keeps the width near the errors' scale. Default 60.
        outlier: An error counts as at most this many times the errors' scale, unless there has
            lately been a larger one. Default 6.
        sharpness: How strongly the mixture prefers the member with less pinball loss. With 0 the
            shares are fixed. Default 16.
        calibration: How quickly each level is moved towards its promised coverage: about this share
            of the way at each row. Default 0.004.

    Example:
        >>> Settings(window=56).memory
        20.0
    """

    window: int | str = setting("auto", one_of("auto") | whole(1), is_static=True)
    short_memory: Number = setting(5.0, number("[1, 1e6]"))
    memory: Number = setting(20.0, number("[1, 1e6]"))
    long_memory: Number = setting(200.0, number("[1, 1e6]"))
    centre_penalty: Number = setting(5.0, number("[0.01, 1e9]"))
    width_penalty: Number = setting(60.0, number("[0.01, 1e9]"))
    outlier: Number = setting(6.0, number("[1, 1000]"))
    sharpness: Number = setting(16.0, number("[0, 1000]"))
    calibration: Number = setting(0.004, number("[0, 1]"))
