"""`jaxcl demo`. Its five experiments are in `jaxcl.cli.experiments`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    figure: Annotated[Path, Option(help="The picture to write.")] = Path("jaxcl-demo.png"),
) -> None:
    """Run five short experiments, and draw their results.

    They show a stream of linear programs, new classes, task weights, 2,000 users and a drifting
    stream. Nothing is downloaded.

    Example: jaxcl demo --figure demo.png
    """
    if not figure.parent.is_dir():
        raise ValueError(f"the folder {figure.parent} does not exist")
    # The experiments mostly compile, side by side, and BLAS's idle threads would spin on the cores
    # that they need. Both variables are read when their library is imported.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from jaxcl.cli import experiments

    experiments.run(figure)
