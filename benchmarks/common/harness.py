"""Arguments, timing, memory and tables."""

import argparse
import os
import platform
import resource
import sys
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from jaxcl import sharding


def run(main, *, quick, one_core=False, **defaults):
    """Call `main(arguments)` with an option for each default, on all cores or on one.

    `quick` holds the defaults that `--quick` changes, so that a run takes a few minutes at most.
    """
    parser = argparse.ArgumentParser(description=sys.modules[main.__module__].__doc__)
    parser.add_argument("--data", help="the data folder; by default JAXCL_DATA")
    parser.add_argument("--out", type=Path, default=Path("results"), help="where figures go")
    for name, value in defaults.items():
        is_list, flag = isinstance(value, list), f"--{name.replace('_', '-')}"
        kind = {"nargs": "+", "choices": value} if is_list else {"type": type(value)}
        parser.add_argument(flag, default=value, help=f"default: {value}", **kind)
    parser.add_argument("--quick", action="store_true", help=f"a small run: {quick or 'the same'}")
    if parser.parse_args().quick:
        parser.set_defaults(**quick)
    arguments = parser.parse_args()
    if one_core and len(cores := os.sched_getaffinity(0)) > 1:
        # Libraries size their thread pools as they load, so start again on one core.
        os.sched_setaffinity(0, {min(cores)})
        os.execv(sys.executable, sys.orig_argv)
    sharding.use_all_cores()
    print(
        f"jax {jax.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}, "
        f"{platform.machine()}"
    )
    try:
        main(arguments)
    except FileNotFoundError as error:
        parser.exit(1, f"{error}\n")


def seconds(function, *arguments):
    """The time of one call, to the end of its computation, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def compiled(function, *arguments):
    """A call of the compiled function on these arguments, and the seconds that compiling took."""
    took, program = seconds(lambda: jax.jit(function).lower(*arguments).compile())
    return lambda: program(*arguments), took


def race(contenders, rounds=3):
    """Each contender's least time. They take turns, so that a noisy spell hits all alike."""
    times = [{name: seconds(call)[0] for name, call in contenders.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in contenders}


def peak_gib():
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def percent(values, digits=1):
    """The mean of some fractions in percent, and their standard deviation if there are several."""
    values = 100 * np.atleast_1d(values)
    spread = f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{spread}"


def table(title, *columns):
    """Start a Markdown table, and return the function that prints a row of it."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row


def panels(count, **options):
    """A row of axes."""
    figure = Figure(figsize=(4.4 * count, 3.5), layout="constrained")
    return figure.subplots(1, count, squeeze=False, **options)[0]


def save(ax, folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    ax.figure.savefig(folder / f"{name}.png", dpi=100)
    print(f"\nwrote {folder / name}.png")
