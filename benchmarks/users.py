"""Many users on every device, beside hot-started HiGHS. It runs unchanged on a GPU or TPU."""

import functools
import importlib.util

import jax

from benchmarks.common import harness
from benchmarks.common.users import MARGIN, streams
from jaxcl import ist, sharding

WINDOW, PIVOTS = 100, 4


def main(arguments):
    agreement = streams(arguments.users, arguments.steps)
    row = harness.table(
        f"{arguments.steps:,} steps, 20 experts, window {WINDOW}",
        "solver",
        "users",
        "updates a second",
        "compile, s",
    )

    def rate(name, agreement, mesh):
        simulate = functools.partial(
            ist.simulate, window=WINDOW, margin=MARGIN, max_pivots=PIVOTS, mesh=mesh
        )
        call, compiling = harness.compiled(simulate, agreement)
        took, run = harness.seconds(call)
        if run.status.any():
            raise RuntimeError(ist.Status(int(run.status.max())).message)
        row(name, f"{len(agreement):,}", f"{run.scores.size / took:,.0f}", f"{compiling:.1f}")
        return run.scores.size / took

    every = rate(f"{PIVOTS} pivots, {jax.device_count()} devices", agreement, sharding.mesh())
    if jax.device_count() > 1:
        one = rate(f"{PIVOTS} pivots, one device", agreement[: max(arguments.users // 5, 1)], None)
    if importlib.util.find_spec("highspy"):
        from benchmarks.common import highs

        peer = 1 / min(
            highs.slide(*each, agreement[0], WINDOW, MARGIN)[1] for each in highs.VARIANTS.values()
        )
        row("HiGHS, exact, one core", 1, f"{peer:,.0f}", "")
        print(f"\nAll devices against HiGHS on one core: {every / peer:.0f}x.")
    if jax.device_count() > 1:
        print(f"All devices against one: {every / one:.2f}x.")
    print(f"Peak host memory: {harness.peak_gib():.2f} GiB.")


if __name__ == "__main__":
    harness.run(main, quick={"users": 1000}, users=10_000, steps=1000)
