"""IST's speed on one core: against other solvers, by method, with the gate, and by size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import harness, highs
from benchmarks.common.users import MARGIN, streams
from jaxcl import ist
from jaxcl._core.batching import fused
from jaxcl.evaluation import baselines

SIZES = ((20, 100), (50, 200), (187, 100))
USERS, STEPS = 4, 600  # timed steps, all on a full window


def warm(agreement, window, **options):
    """A compiled call on the rows after the first window, and its seconds of compiling."""
    method = options.pop("method", "primal")
    state = jax.vmap(lambda _: ist.init(agreement.shape[-1], window, method=method))(
        jnp.arange(len(agreement))
    )
    rows = agreement[:, window:]

    def simulate(state, rows, valid):
        return ist.simulate(rows, margin=MARGIN, valid=valid, state=state, **options)

    compiling, program = harness.seconds(
        lambda: jax.jit(simulate).lower(state, rows, np.ones(STEPS, bool)).compile()
    )
    state = program(state, agreement[:, :STEPS], np.arange(STEPS) < window).state
    return functools.partial(program, state, rows, np.ones(STEPS, bool)), compiling


def rank_one(experts, window, count):
    """A call that makes `count` rank-one updates of a tableau, and nothing else."""

    def program(edges, ratios, direction):
        return jax.lax.fori_loop(
            0, count, lambda i, edges: edges - (ratios * i)[:, None] * direction, edges
        )

    shapes = (experts, window + 4), experts, window + 4
    return harness.compiled(functools.partial(fused, program, window), *map(jnp.ones, shapes))[0]


def against_highs():
    row = harness.table(
        "µs for an update; ratios to HiGHS in all / to its solver's own clock",
        *(
            "experts, window",
            "best HiGHS",
            "in all / own clock",
            "exact",
            "ratio",
            "4 pivots",
            "ratio",
            "mean pivots",
            "rank-one floor",
            "Hedge",
        ),
    )
    for experts, window in SIZES:
        agreement = streams(USERS, window + STEPS, experts)
        (exact, _), (budgeted, _) = (
            warm(agreement, window),
            warm(agreement, window, max_pivots=4),
        )
        pivots, rows = exact().pivots, np.asarray(agreement)
        calls = {
            "exact": exact,
            "budgeted": budgeted,
            "floor": rank_one(experts, window, int(pivots.sum())),
        }
        calls["hedge"] = harness.compiled(baselines.hedge, agreement[:, window:], 0.9)[0]
        trials = {
            name: highs.slide(*each, rows[0, : window + 150], window, MARGIN)[1]
            for name, each in highs.VARIANTS.items()
        }
        best, ours, theirs = min(trials, key=trials.get), [], []
        for user in range(USERS):  # in turns, so that both meet the same noise
            objective, *times = highs.slide(*highs.VARIANTS[best], rows[user], window, MARGIN)
            np.testing.assert_allclose(exact().objective[user], objective, rtol=1e-3, atol=1e-3)
            theirs.append(times)
            ours.append([harness.seconds(call)[0] / pivots.size for call in calls.values()])
        (exact, budgeted, floor, hedge), peer = 1e6 * np.mean(ours, 0), 1e6 * np.mean(theirs, 0)
        cells = [
            text
            for time in (exact, budgeted)
            for text in (f"{time:.1f}", "{:.0f}x / {:.0f}x".format(*peer / time))
        ]
        row(
            f"{experts}, {window}",
            best,
            "{:.0f} / {:.0f}".format(*peer),
            *cells,
            f"{pivots.mean():.1f}",
            f"{floor:.1f}",
            f"{hedge:.2f}",
        )


def methods():
    row = harness.table("Exact updates at 20 experts, window 100", "method", "µs", "mean pivots")
    agreement = streams(USERS, 100 + STEPS)
    calls = {
        name: warm(agreement, 100, method=name)[0]
        for name in ("primal", "primal-greatest", "dual", "published")
    }
    for name, took in harness.race(calls).items():
        row(name, f"{1e6 * took / USERS / STEPS:.1f}", f"{calls[name]().pivots.mean():.1f}")


def other_solvers():
    """Neither has a warm start for a changed row, so each solves whole windows, under `vmap`."""
    import linrax
    import mpax

    experts, window, users = 20, 100, 8
    windows = np.asarray(streams(users, window), float)
    best = np.array([highs.optimum(rows, MARGIN) for rows in windows])
    cost = np.r_[np.zeros(experts), np.ones(window)]
    total = np.r_[np.ones(experts), np.zeros(window)][None]

    def with_linrax(rows):
        # On the exact ties of these rows it does not end, so its margins are perturbed.
        margins = MARGIN + np.random.default_rng(0).uniform(0, 1e-4, window)
        bounds = -jnp.hstack([rows, jnp.eye(window)]), -jnp.array(margins)
        step, _ = linrax.linprog(jnp.array(cost), *bounds, jnp.array(total), jnp.ones(1))
        return step.x[:experts]

    def with_mpax(rows):
        bounds = jnp.hstack([rows, jnp.eye(window)]), jnp.full(window, MARGIN)
        program = mpax.create_lp(
            cost,
            total,
            jnp.ones(1),
            *bounds,
            jnp.zeros(len(cost)),
            jnp.full(len(cost), jnp.inf),
            use_sparse_matrix=False,
        )
        solver = mpax.r2HPDHG(eps_abs=1e-4, eps_rel=1e-4, iteration_limit=20_000)
        return solver.optimize(program).primal_solution[:experts]

    row = harness.table(
        "One window from nothing, 20 experts, window 100, float64",
        "solver",
        "µs",
        "worst objective error",
        "compile, s",
    )
    with jax.enable_x64():
        for name, solve in {"linrax": with_linrax, "MPAX": with_mpax}.items():
            call, compiling = harness.compiled(jax.vmap(solve), windows)
            took, weights = harness.seconds(call)
            losses = np.maximum(MARGIN - np.einsum("unm,um->un", windows, weights), 0).sum(1)
            row(
                name,
                f"{1e6 * took / users:,.0f}",
                f"{np.abs(losses - best).max():.0e}",
                f"{compiling:.0f}",
            )


def gate():
    """The streams are built batch by batch, so that each trigger has just three unfitted rows."""
    users, batches, random = 64, 200, np.random.default_rng(0)
    pool = np.asarray(streams(users, 2000))
    start, calls = ist.init(20, gate=ist.Gate(10, 2), offline=pool[0]), {}
    simulate = functools.partial(ist.simulate, margin=MARGIN, max_pivots=4)
    for share in (0.05, 1.0):
        triggers = random.random((users, batches)).argsort(1) < share * batches
        rows = np.ones((users, batches, 10, 20), np.int8)  # Any weights fit a row of ones.
        run = simulate(rows[:, 0], state=start)
        for batch in range(batches):
            weights, mean_losses = np.asarray(run.weights), np.asarray(run.objective) / 100
            for user in np.flatnonzero(triggers[:, batch]):
                unfitted = MARGIN - pool[user] @ weights[user] > mean_losses[user] + 0.01
                rows[user, batch, :3] = random.choice(pool[user, unfitted], 3)
            run = simulate(rows[:, batch], state=run.state)
        calls[share] = functools.partial(
            simulate, jnp.array(rows).reshape(users, -1, 20), state=start
        )
        added = (np.asarray(calls[share]().state.entered) - 100).mean() / (share * batches)
        print(f"\n{share:.0%} of batches trigger, with {added:.2f} rows added at each.")
    times = harness.race(calls, 5)
    print(f"The first run costs {times[0.05] / times[1.0]:.2f} of the second.")


def linearity():
    shapes = {
        "16 users, 1,000 steps": (16, 1000),
        "ten times the users": (160, 1000),
        "ten times the steps": (16, 10_000),
    }
    times = harness.race(
        {name: harness.compiled(ist.simulate, streams(*shape))[0] for name, shape in shapes.items()}
    )
    row = harness.table("Time by size, exact", "size", "µs for an update")
    for name, took in times.items():
        row(name, f"{1e6 * took / np.prod(shapes[name]):.1f}")


PARTS = {part.__name__: part for part in (against_highs, methods, gate, linearity, other_solvers)}


def main(arguments):
    for part in arguments.parts:
        PARTS[part]()


if __name__ == "__main__":
    harness.run(main, quick={"parts": list(PARTS)[:1]}, one_core=True, parts=list(PARTS))
