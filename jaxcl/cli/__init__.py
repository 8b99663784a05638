"""The `jaxcl` command.

- `commands/` has a file for each command: its options, its help and its steps.
- `adapters/` has a file for each estimator, which tells the commands what that estimator can do.
- `models` opens and saves model files. `learning` and `asking` take a table through a model.
- `scoring/` counts the results for `evaluate`. `findings` and `page` show results.

Help must be quick, so a command imports JAX, NumPy and pandas only once it runs.
"""

from jaxcl.cli._app import main

__all__ = ["main"]
