"""The objective after long streams, against HiGHS solving each last window from nothing."""

import jax
import numpy as np

from benchmarks.common import awkward, harness, highs
from jaxcl import ist, sharding

PIECE = 2000  # steps; the objective is checked after each piece


def main(arguments):
    row = harness.table(
        "Worst over all users and checks; the users share out 16 awkward kinds of stream",
        *(
            "method",
            "precision",
            "experts, window",
            "users",
            "steps",
            "objective's error",
            "sum's error",
            "least weight",
            "flagged",
        ),
    )
    long, short = (arguments.users, arguments.steps), (32, min(arguments.steps, 2 * PIECE))
    for method, dtype, experts, window, (users, steps) in [
        ("primal", np.float32, 20, 100, long),
        ("primal", np.float64, 20, 100, long),
        ("primal", np.float32, 187, 100, short),
        ("published", np.float32, 20, 100, short),
    ]:
        margins = np.array([0.0, 0.3, 0.5, 0.3], dtype)[np.arange(users) // 16 % 4]
        random, worst = np.random.default_rng(0), np.zeros(3)
        with jax.enable_x64(dtype == np.float64):
            state = ist.init(experts, window, method=method, dtype=dtype)
            for _ in range(steps // PIECE):
                kinds = [
                    each
                    for _ in range(-(-users // 16))
                    for each in awkward.streams(random, PIECE, experts).values()
                ]
                agreement = np.array(kinds[:users], dtype)
                run = ist.simulate(
                    agreement,
                    margin=margins[:, None],
                    state=state,
                    history=False,
                    mesh=sharding.mesh(),
                )
                state = jax.device_get(run.state)
                for rows, margin, weights in zip(
                    agreement[:, -window:], margins, np.asarray(run.weights), strict=True
                ):
                    best = highs.optimum(rows, margin)
                    error = abs(awkward.loss(rows, margin, weights) - best) / (
                        max(1, best) if dtype == np.float32 else 1
                    )
                    worst = np.maximum(
                        worst, [error, abs(weights.sum(dtype=float) - 1), -weights.min()]
                    )
        figures = f"{worst[0]:.1e}", f"{worst[1]:.1e}", abs(worst[2]), np.count_nonzero(run.status)
        row(method, dtype.__name__, f"{experts}, {window}", users, f"{steps:,}", *figures)


if __name__ == "__main__":
    harness.run(main, quick={"users": 16, "steps": 4000}, users=64, steps=100_000)
