"""The `jaxcl` command.

- `commands/` has a file for each command: its options, its help and its steps.
- `adapters/` has a file for each estimator, which tells the commands what that estimator can do.
- `models` opens and saves model files, and `feeding` takes a table through a model.
- `scoring` counts and words the results of `evaluate`, and `backtest` does so for quantiles.
- `findings` shows the results of `report` and `evaluate`.
- `experiments` holds what `demo` runs.

Help must be quick, so a command imports JAX, NumPy and pandas only once it runs.
"""

from jaxcl.cli._app import main

__all__ = ["main"]
